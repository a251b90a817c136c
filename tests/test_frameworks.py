"""Masks, patterns and training behave alike in Linen, NNX and Equinox."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import CLIPPERS, SKIP

nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
freeze = pytest.importorskip("flax.core").freeze

# The leaves are body/bias, body/kernel, head/bias and head/kernel, in that order.
VALUES = np.array([1.0, 2.0, 3.0, 4.0])


def as_dict(box=lambda value: value):
    leaves = [box(jnp.asarray(np.float32([value]))) for value in VALUES]
    return {
        "body": {"bias": leaves[0], "kernel": leaves[1]},
        "head": {"bias": leaves[2], "kernel": leaves[3]},
    }


class NnxNode(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


def as_nnx():
    layers = as_dict(nnx.Param)
    return NnxNode(**{name: NnxNode(**layer) for name, layer in layers.items()})


class EquinoxLayer(eqx.Module):
    bias: jax.Array
    kernel: jax.Array
    activation: object = jax.nn.relu


class EquinoxNet(eqx.Module):
    body: EquinoxLayer
    head: EquinoxLayer

    def __call__(self, x):
        raise AssertionError("A tree of bools was taken for a function.")


def as_equinox():
    model = EquinoxNet(**{name: EquinoxLayer(**x) for name, x in as_dict().items()})
    return eqx.filter(model, eqx.is_array)


TREES = {
    "dict": as_dict,
    "frozen": lambda: freeze(as_dict()),
    "partitioned": lambda: as_dict(lambda value: nn.Partitioned(value, ("model",))),
    "nnx_state": lambda: nnx.state(as_nnx()),
    "nnx_module": as_nnx,
    "equinox": as_equinox,
}


@pytest.fixture(params=TREES)
def tree(request):
    return TREES[request.param]()


def numbers(tree):
    return np.concatenate(jax.tree.leaves(tree))


def with_leaves(tree, leaves):
    return jax.tree.structure(tree).unflatten(leaves)


def clipped(chosen):
    """`VALUES`, with the chosen ones scaled to a joint norm of 1."""
    return np.where(chosen, VALUES / np.linalg.norm(VALUES * chosen), VALUES)


def assert_clips(tx, tree, chosen):
    updates, _ = tx.update(tree, tx.init(tree), tree)
    assert jax.tree.structure(updates) == jax.tree.structure(tree)
    np.testing.assert_allclose(numbers(updates), clipped(chosen), rtol=1e-6)


@pytest.mark.parametrize(
    ("mask", "chosen"),
    [
        ("head", [0, 0, 1, 1]),
        (["/body/kernel", "h*/kernel"], [0, 1, 0, 1]),
        (re.compile("kernel$"), [0, 1, 0, 1]),
        (oc.select(exclude=["body", "head/bias"]), [0, 0, 0, 1]),
        (oc.select(nnx.PathContains("kernel")), [0, 1, 0, 1]),
        (oc.select("head", exclude=nnx.PathContains("bias")), [0, 0, 0, 1]),
        (oc.select(nnx.Not(nnx.PathContains("body"))), [0, 0, 1, 1]),
        ({"body": False, "head": {"bias": False, "kernel": True}}, [0, 0, 0, 1]),
    ],
)
def test_masks(tree, mask, chosen):
    assert_clips(oc.clip_by_global_norm(1.0, mask=mask), tree, chosen)


def test_masks_shaped_like_the_tree(tree):
    chosen = [False, True, False, True]
    for mask in (with_leaves(tree, chosen), lambda tree: with_leaves(tree, chosen)):
        assert_clips(oc.clip_by_global_norm(1.0, mask=mask), tree, chosen)


def test_boxes_add_nothing_to_a_path(tree):
    with pytest.raises(ValueError, match=r"'value'.*matches no leaf.*'head/kernel'"):
        oc.clip_by_global_norm(1.0, mask="value").init(tree)


def test_select_in_optax_masked(tree):
    tx = optax.masked(oc.clip_by_global_norm(1.0, mask="kernel"), oc.select("head"))
    assert_clips(tx, tree, [0, 0, 0, 1])


def test_select_in_adamw(tree):
    tx = optax.adamw(1.0, weight_decay=0.5, mask=oc.select(exclude="bias"))
    updates, _ = tx.update(optax.tree.zeros_like(tree), tx.init(tree), tree)
    np.testing.assert_allclose(numbers(updates), -0.5 * VALUES * [0, 1, 0, 1])


@pytest.mark.parametrize(
    "clip",
    [
        oc.clip_by_global_norm(1.0, mask="head"),
        oc.clip_by_global_norm(1.0, mask=oc.select(nnx.PathContains("head"))),
        oc.clip_by_global_norm(1.0, mask={"body": False, "head": True}),
        optax.masked(oc.clip_by_global_norm(1.0), oc.select("head")),
    ],
)
def test_nnx_optimizer(clip):
    model = as_nnx()
    optimizer = nnx.Optimizer(model, optax.chain(clip, optax.sgd(1.0)), wrt=nnx.Param)
    optimizer.update(model, nnx.state(as_nnx()))
    expected = VALUES - clipped([0, 0, 1, 1])
    np.testing.assert_allclose(numbers(model), expected, rtol=1e-6)
    assert oc.metrics(optimizer)["clip_by_global_norm/norm"] == 5


def with_lora():
    layers = {
        "body": as_dict(nnx.Param)["body"],
        "head": as_dict(nnx.LoRAParam)["head"],
    }
    return NnxNode(**{name: NnxNode(**layer) for name, layer in layers.items()})


@pytest.mark.parametrize(
    "mask",
    [
        nnx.LoRAParam,
        [nnx.LoRAParam],
        nnx.OfType(nnx.LoRAParam),
        oc.select(nnx.OfType(nnx.LoRAParam)),
        oc.select(exclude=nnx.Not(nnx.LoRAParam)),
        oc.select(nnx.All(nnx.LoRAParam, nnx.PathContains("head"))),
    ],
)
def test_a_mask_by_variable_type(mask):
    model, tx = with_lora(), oc.clip_by_global_norm(1.0, mask=mask)
    assert_clips(tx, nnx.state(model), [0, 0, 1, 1])

    tx = optax.chain(oc.clip_by_global_norm(1.0, mask=mask), optax.sgd(1.0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.state(with_lora()))
    expected = VALUES - clipped([0, 0, 1, 1])
    np.testing.assert_allclose(numbers(model), expected, rtol=1e-6)


def test_every_transformation_takes_a_variable_type_in_a_jitted_optimizer():
    options = {"mask": nnx.LoRAParam, "stats": "leaves"}
    every = [case.build(**options) for case in (CLIPPERS | SKIP).values()]
    every += [oc.watch(mask=nnx.LoRAParam), oc.adagc(stacks={"head": 0}, **options)]
    model = with_lora()
    optimizer = nnx.Optimizer(model, optax.chain(*every), wrt=nnx.Param)

    @jax.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.state(model))
        return oc.metrics(optimizer)

    keys = jax.eval_shape(step, model, optimizer)
    layers = [key.split("/")[2] for key in keys if "/leaf_norm/" in key]
    assert layers == ["head"] * 2 * len(every)


def test_a_function_takes_a_variable_type():
    assert oc.global_norm(nnx.state(with_lora()), mask=nnx.LoRAParam) == 5
    with pytest.raises(ValueError, match="'body/bias' is a bare array"):
        oc.global_norm(as_dict(), mask=nnx.LoRAParam)


# Each framework trains the same two 1-D convolutions, whose units rank cannot tell.
CLIPPING, RATE, STEPS = 0.3, 0.2, 4
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 8, 3)).astype(np.float32)
KERNELS = list(RNG.normal(scale=0.5, size=(2, 3, 3, 3)).astype(np.float32))


def optimizer_for(axis):
    return optax.chain(oc.adaptive_grad_clip(CLIPPING, axis=axis), optax.sgd(RATE))


def error(outputs):
    return jnp.mean((outputs - Y) ** 2)


def train_linen():
    conv = {"features": 3, "kernel_size": 3, "use_bias": False}
    model = nn.Sequential([nn.Conv(**conv), jnp.tanh, nn.Conv(**conv)])
    params = {f"layers_{2 * i}": {"kernel": kernel} for i, kernel in enumerate(KERNELS)}
    tx = optimizer_for(oc.unit_axes(model, X))

    @jax.jit
    def step(params, state):
        grads = jax.grad(lambda p: error(model.apply({"params": p}, X)))(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return jax.tree.leaves(params), state


def train_nnx():
    def conv(kernel):
        options = {"use_bias": False, "kernel_init": lambda *_: jnp.asarray(kernel)}
        return nnx.Conv(3, 3, 3, rngs=nnx.Rngs(0), **options)

    model = nnx.Sequential(conv(KERNELS[0]), jnp.tanh, conv(KERNELS[1]))
    optimizer = nnx.Optimizer(model, optimizer_for(oc.unit_axes(model)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: error(model(X)))(model))

    for _ in range(STEPS):
        step(model, optimizer)
    return jax.tree.leaves(nnx.state(model, nnx.Param)), optimizer


def train_equinox():
    def conv(kernel):
        options = {"padding": "SAME", "use_bias": False, "key": jax.random.key(0)}
        layer = eqx.filter_eval_shape(eqx.nn.Conv1d, 3, 3, 3, **options)
        return eqx.tree_at(lambda layer: layer.weight, layer, jnp.asarray(kernel.T))

    layers = [conv(KERNELS[0]), eqx.nn.Lambda(jax.nn.tanh), conv(KERNELS[1])]
    model, tx = eqx.nn.Sequential(layers), optimizer_for(None)

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda model: error(model(X.T).T))(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    state = tx.init(eqx.filter(model, eqx.is_array))
    for _ in range(STEPS):
        model, state = step(model, state)
    return [model[0].weight.T, model[2].weight.T], state


@pytest.fixture(scope="module")
def trained_by_hand():
    def conv(x, kernel):
        padded = jnp.pad(x, ((1, 1), (0, 0)))
        return sum(padded[i : i + len(x)] @ kernel[i] for i in range(3))

    def norms(kernel):
        return np.sqrt(np.square(kernel).sum(axis=(0, 1)))

    grad = jax.jit(jax.grad(lambda k: error(conv(jnp.tanh(conv(X, k[0])), k[1]))))
    kernels = KERNELS
    for _ in range(STEPS):
        grads = list(map(np.asarray, grad(kernels)))
        ratios = [
            CLIPPING * norms(k) / norms(g) for k, g in zip(kernels, grads, strict=True)
        ]
        kernels = [
            kernel - RATE * np.minimum(ratio, 1) * g
            for kernel, ratio, g in zip(kernels, ratios, grads, strict=True)
        ]
    return kernels, np.mean(np.less(ratios, 1))


@pytest.mark.parametrize("train", [train_linen, train_nnx, train_equinox])
def test_training_with_agc(train, trained_by_hand):
    expected, fraction = trained_by_hand
    kernels, state = train()
    np.testing.assert_allclose(kernels, expected, atol=1e-5)
    assert 0 < fraction < 1
    assert oc.metrics(state)["adaptive_grad_clip/clipped_fraction"] == pytest.approx(
        fraction
    )
