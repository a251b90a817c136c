import dataclasses
import math

import jax
import numpy as np
import pytest
from flax import nnx

from examples.nfnet import ARCHITECTURES, Architecture, NFNet
from examples.nfnet import model as model_module
from examples.nfnet.step import params_of
from tests.examples.nfnet_helpers import TINY_MODEL

pytestmark = pytest.mark.usefixtures("shared_compiler")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("F0", 71_489_284),
        ("F1", 132_634_256),
        ("F2", 193_779_228),
        ("F3", 254_924_200),
        ("F4", 316_069_172),
        ("F5", 377_214_144),
        ("F6", 438_359_116),
        ("nf_resnet50", 25_557_048),
    ],
)
@pytest.mark.slow
def test_parameter_counts(name, count, monkeypatch):
    def shape_only(*_, **__):  # Tracing the samplers would take most of the time.
        return lambda key, shape, dtype=float: np.broadcast_to(np.float32(0), shape)

    monkeypatch.setattr(model_module, "_normal", shape_only)
    model = NFNet(ARCHITECTURES[name], rngs=nnx.Rngs(0))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model))) == count


def windows(x, size, stride):
    """SAME padding with NaN: (n, height, width, channels, size, size)."""
    total = max((math.ceil(x.shape[1] / stride) - 1) * stride + size - x.shape[1], 0)
    pad = (total // 2, total - total // 2)
    x = np.pad(x, [(0, 0), pad, pad, (0, 0)], constant_values=np.nan)
    view = np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))
    return view[:, ::stride, ::stride]


def conv(p, x, stride=1):
    w = p["kernel"] - p["kernel"].mean((0, 1, 2))
    w = p["gain"] * w / np.sqrt(np.maximum((w**2).sum((0, 1, 2)), 1e-4))
    patches = np.nan_to_num(windows(x, len(w), stride))
    return np.einsum("nhwcij,ijco->nhwo", patches, w) + p["bias"]


def test_nf_resnet_against_numpy():
    arch = Architecture("nf_resnet", (8,), (2,), (16, 32), (2, 1))
    graph, state = nnx.split(nnx.eval_shape(lambda: NFNet(arch, 5, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    p = jax.tree.map(lambda x: rng.normal(size=x.shape), nnx.to_pure_dict(state))
    p["stem"][0]["kernel"][..., 0] *= 1e-4  # Reaches the floor on the variance.
    images = rng.normal(size=(2, 18, 18, 3))

    def relu(x):
        return 1.7139588594436646 * np.maximum(x, 0)

    x = np.nanmax(windows(conv(p["stem"][0], images, 2), 3, 2), (4, 5))
    for i, (variance, stride) in enumerate([(1, 1), (1.04, 1), (1.08, 2)]):
        block, u = p["blocks"][i], relu(x) / np.sqrt(variance)
        a, b, c = block["convs"].values()
        branch = conv(c, relu(conv(b, relu(conv(a, u)), stride)))
        x = x if i == 1 else conv(block["shortcut"], u, stride)
        x = x + 0.2 * block["skip_gain"] * branch
    expected = relu(x).mean((1, 2)) @ p["head"]["kernel"] + p["head"]["bias"]
    got = jax.jit(lambda p: nnx.merge(graph, p)(images))(p)
    np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_pooling_an_odd_size_ignores_the_padding():
    x = np.random.default_rng(0).normal(size=(1, 5, 5, 2))
    got = jax.jit(model_module._average_pool)(x)
    np.testing.assert_allclose(got, np.nanmean(windows(x, 2, 2), (4, 5)), atol=1e-6)


def test_accelerators_grouped_convolution_is_the_cpus(monkeypatch):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(1, 4, 4, 6)), rng.normal(size=(3, 3, 2, 9))
    results = []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda name=backend: name)
        results.append(jax.jit(lambda: model_module._convolve(x, kernel, 2, 3))())
    np.testing.assert_allclose(*results, atol=1e-5)


def test_initial_values():
    arch = dataclasses.replace(TINY_MODEL, widths=(128,), group_width=64)
    p = jax.device_get(params_of(NFNet(arch, 100, rngs=nnx.Rngs(0))))
    block = p["blocks"][0]
    kernel = block["convs"][1]["kernel"] * np.sqrt(9 * 64)
    assert kernel.std() == pytest.approx(1, rel=0.02)
    assert abs(kernel).max() > 3
    assert not np.array_equal(block["convs"][1]["kernel"], block["convs"][2]["kernel"])
    squeeze = block["se"]["squeeze"]["kernel"] * np.sqrt(128)
    assert squeeze.std() == pytest.approx(0.88, rel=0.03)
    assert abs(squeeze).max() <= 2
    assert p["head"]["kernel"].std() == pytest.approx(0.01, rel=0.02)
    assert block["skip_gain"] == 0


def noisy_outputs(**settings):
    """One image in evaluation and under 2,000 keys, with an identity for a head."""
    arch = dataclasses.replace(TINY_MODEL, **settings)
    graph, state = nnx.split(nnx.eval_shape(lambda: NFNet(arch, 16, rngs=nnx.Rngs(0))))
    rng = np.random.default_rng(0)
    p = jax.tree.map(lambda x: rng.normal(size=x.shape), nnx.to_pure_dict(state))
    p["head"] = {"kernel": np.eye(16), "bias": np.zeros(16)}
    images = np.broadcast_to(rng.normal(size=(2, 2, 3)), (2000, 2, 2, 3))

    @jax.jit
    def run(p, images):
        model = nnx.merge(graph, p)
        return model(images[:1]), model(
            images, jax.random.split(jax.random.key(0), 2000)
        )

    return jax.device_get(run(p, images))


def test_stochastic_depth_ramps_and_does_not_rescale():
    clean, noisy = noisy_outputs(depths=(2,), dropout=0, stochastic_depth=0.5)
    untouched = np.isclose(noisy, clean, atol=1e-4).all(1)
    # Block 0 is never dropped, and block 1 a quarter of the time.
    assert untouched.mean() == pytest.approx(0.75, abs=0.03)
    assert np.ptp(noisy[~untouched], axis=0).max() < 1e-4


def test_dropout_rescales():
    clean, noisy = noisy_outputs(dropout=0.2)
    active = abs(clean[0]) > 1e-2
    ratios = noisy[:, active] / clean[:, active]
    assert (ratios == 0).mean() == pytest.approx(0.2, abs=0.02)
    np.testing.assert_allclose(ratios[ratios != 0], 1.25, rtol=1e-3)


@pytest.mark.parametrize(
    "settings", [{"depths": (1,)}, {"group_width": 100}, {"dropout": 1.0}]
)
def test_bad_architectures_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Architecture(**settings)
