"""Precision, overflow, cancellation, NaN, padding and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_clip as oc
from tests.helpers import slow
from tests.per_example.oracle import Oracle, check, never_formed, norm, normal

PARAMS = {"bias": np.zeros(32, np.float32), "kernel": np.zeros((32, 32), np.float32)}


def linear(params, example):
    """The kernel's gradient is `a.T @ g`, whatever it holds. The bias's is `b`."""
    return jnp.sum(example["a"] @ params["kernel"] * example["g"]) + (
        params["bias"] @ example["b"]
    )


def examples():
    return normal(0, a=(4, 2, 32), g=(4, 2, 32), b=(4, 32))


@functools.partial(jax.jit, static_argnames="nonfinite")
def run(batch, limit, weights, nonfinite="propagate"):
    f = oc.clipped_grad(linear, limit, nonfinite=nonfinite)
    return f(PARAMS, batch, weights=weights)


def only(index):
    return np.eye(4, dtype=np.float32)[index]


ONES = np.ones(4, np.float32)


@pytest.fixture(scope="module")
def ordinary():
    assert never_formed(linear, PARAMS, examples()) == {"kernel"}
    return Oracle(linear, PARAMS, examples())


@pytest.mark.parametrize(
    ("a", "g", "b", "limit"),
    [
        (1e15, 1e15, 1, 1.0),
        (1, 1, 1e30, 1.0),
        (1e25, 1e-25, 1, 1.0),
        (1e17, 1e-21, 0, 1e-5),
        (1e8, 1e8, 1, 1e-25),
        (1, 0, 0, 1.0),
    ],
    ids=["square", "formed", "one_gram", "underflow", "tiny_factor", "zero"],
)
def test_extreme_magnitudes(a, g, b, limit):
    batch = examples()
    for name, scale in {"a": a, "g": g, "b": b}.items():
        batch[name][1::2] *= scale
    oracle = Oracle(linear, PARAMS, batch)
    for weights in (ONES, only(1)):
        oracle.check(run(batch, limit, weights), limit, weights)


def test_a_norm_beyond_the_dtype_is_still_clipped():
    batch = examples()
    batch["b"][0] = 3e38
    grads, info = run(batch, 1.0, only(0))
    np.testing.assert_allclose(grads["bias"], 32**-0.5, 1e-6)
    assert info.norms[0] == np.inf


@pytest.mark.parametrize("gap", [0.3, 0.1, 1e-2, 1e-3, 1e-5, 1e-7, 0])
def test_tokens_that_cancel_never_pass_the_limit(gap):
    batch = examples()
    batch["a"][:, 1] = 1e4 * (gap * batch["a"][:, 1] - batch["a"][:, 0])
    batch["a"][:, 0] *= 1e4
    # Powers of two make the products exact, and so the oracle too.
    batch["g"][:] = 2 ** np.rint(batch["g"][:, :1])
    oracle = Oracle(linear, PARAMS, batch)
    for index in range(4):
        result = run(batch, 0.01, only(index))
        assert norm(result[0]) <= 0.01 * (1 + 1e-6)
        oracle.check(result, 0.01, only(index), rtol=2e-4)


@pytest.mark.parametrize("limit", [0.0, np.inf])
def test_the_ends_of_the_limit(ordinary, limit):
    ordinary.check(run(examples(), limit, ONES), limit)


def test_no_limit_only_measures(ordinary):
    ordinary.check(oc.clipped_grad(linear, None)(PARAMS, examples()), np.inf)


@pytest.mark.parametrize("name", "agb")
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_example(ordinary, name, value):
    batch, others = examples(), 1 - only(2)
    batch[name][2, 0] = value
    grads, info = run(batch, 1.0, ONES)
    assert all(np.isnan(x).all() for x in grads.values())
    assert np.isfinite(info.norms).tolist() == [True, True, False, True]
    ordinary.check(run(batch, 1.0, ONES, "zero"), 1.0, others)
    ordinary.check(run(batch, 1.0, others), 1.0, others)
    ordinary.check(run(batch, 1.0, others, "raise"), 1.0, others)


def test_raising_names_the_leaf():
    batch = examples()
    batch["a"][2, 0, 0] = np.nan
    with pytest.raises(RuntimeError, match="gradient at 'kernel' is non-finite"):
        oc.clipped_grad(linear, 1.0, nonfinite="raise")(PARAMS, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "computed"),
    [(jnp.bfloat16, jnp.bfloat16), (jnp.float32, jnp.float16)],
)
def test_low_precision(stored, computed):
    def loss(params, x):
        kernel, bias = (params[name].astype(computed) for name in ("kernel", "bias"))
        return 1000 * jnp.sum(jnp.sin(x @ kernel + bias), dtype=jnp.float32)

    params = {
        k: v.astype(stored) for k, v in normal(0, kernel=(32, 32), bias=32).items()
    }
    # More examples than a sum in bfloat16 could count.
    batch = np.tile(normal(1, x=(2, 2, 32))["x"] / 8, (300, 1, 1)).astype(computed)
    assert never_formed(loss, params, batch) == {"kernel"}
    check(
        loss, params, batch, microbatch_size=2, rtol=2 * float(jnp.finfo(computed).eps)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "computed"),
    [("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("float16", "float16")],
)
@pytest.mark.usefixtures("full_compiler")
def test_no_example_passes_the_limit_in_16_bits(stored, computed):
    def loss(params, x):
        w, v, x = (each.astype(computed) for each in (*params, x))
        return jnp.sum((jnp.tanh(x @ w) @ v).astype(jnp.float32) ** 2)

    f = jax.jit(oc.clipped_grad(loss, 1.0, dtype=jnp.float32))
    margin = 3e-5 if computed == "bfloat16" else 1e-5  # For tensor cores' errors.
    for seed in range(20):
        *params, x = normal(seed, w=(64, 64), v=(64, 64), x=(2, 1, 64)).values()
        params = [(w / 8).astype(stored) for w in params]
        result = norm(f(params, x, weights=np.float32([1, 0]))[0])
        assert 1 - margin < result < 1 + 1e-6
    assert never_formed(loss, params, x) == {"0", "1"}


@pytest.mark.slow
@pytest.mark.usefixtures("backend")
def test_a_broadcast_gradient_that_overflows():
    f = jax.jit(oc.clipped_grad(lambda w, x: x * w.sum(), 1.0))
    grads, info = f(np.ones((128, 128), np.float32), np.float32([1e25, 1]))
    np.testing.assert_allclose(grads, 2 / 128, 1e-5)
    np.testing.assert_allclose(info.norms, [1.28e27, 128], 1e-5)


@pytest.mark.parametrize(
    "shape", [(32, 32, 32, 32), (32, 32, 32), *slow((2,) * 16, (3, 3, 128, 128))]
)
@pytest.mark.usefixtures("full_compiler")
def test_equal_values_whose_rounding_errors_add_up_stay_within_the_limit(shape):
    f, weights = jax.jit(oc.clipped_grad(jnp.vdot, 1.0)), np.zeros(shape, np.float32)
    values = np.random.default_rng(0).uniform(1, 2, 4)
    for value in [*values, *values * 1e25]:  # The large ones take the slow path.
        grads, _ = f(weights, np.full((1, *shape), value, np.float32))
        assert norm(grads) == pytest.approx(1, 1e-6)


@pytest.mark.usefixtures("full_compiler")
def test_equal_values_on_a_mesh_stay_within_a_few_parts_in_a_million():
    batch = np.full((2, 32, 32, 32, 32), 1.2697867, np.float32)
    f = jax.jit(lambda x: oc.clipped_grad(jnp.vdot, 1.0)(0 * x[0], x)[0])
    g = jax.jit(lambda x: oc.per_example_global_norm_clip(x, 1.0)[0])
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:2], "d")):
        batch = jax.device_put(batch, jax.P("d"))
        assert [norm(f(batch)), norm(g(batch))] == pytest.approx([2, 2], 6e-6)


def test_a_limit_whose_square_underflows():
    batch = examples()
    batch["a"][:], batch["g"][:], batch["b"][:] = 0, 0, 1e-21
    assert norm(run(batch, 1e-25, only(0))[0]) <= 1e-25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(None, jnp.bfloat16([256, 260])), ("float32", np.float32([257, 259]))],
)
def test_the_dtype_of_the_sum(dtype, expected):
    f = jax.jit(oc.clipped_grad(jnp.multiply, 1.0, dtype=dtype))
    w, batch = jnp.zeros((), jnp.bfloat16), jnp.ones(259, jnp.bfloat16)
    sums = [f(w, batch, weights=np.arange(259) < n)[0] for n in (257, 259)]
    np.testing.assert_array_equal(jnp.stack(sums), expected, strict=True)


@pytest.mark.slow
def test_a_wider_dtype_is_summed_wide_and_complex_stays_complex():
    def loss(params, x):
        return params[0] * x + params[1].imag

    params, batch = (np.float32(0), np.complex64(0)), np.float32([2**24, 1])
    with jax.enable_x64():
        grads, _ = oc.clipped_grad(loss, None, dtype=np.float64)(params, batch)
    assert jax.device_get(grads) == (2**24 + 1, -2j)
    assert [x.dtype for x in grads] == [np.float64, np.complex128]


@functools.partial(jax.jit, static_argnames="nonfinite")
def run_parts(batch, limits, nonfinite="propagate"):
    return oc.clipped_grad(linear, limits, nonfinite=nonfinite)(PARAMS, batch)


@pytest.mark.parametrize("scale", [1, 1e30])
@pytest.mark.parametrize("limits", [(5.0, 45.0), (np.inf, 1.0), (0.0, np.inf)])
def test_each_part_is_clipped_by_its_own_norm(limits, scale):
    batch, limits = examples(), dict(zip(PARAMS, limits, strict=True))
    batch["b"][1] *= scale
    grads, info = run_parts(batch, limits)
    kernels = np.einsum("eta,etg->eag", batch["a"], batch["g"], dtype=float)
    for name, each in {"bias": batch["b"].astype(float), "kernel": kernels}.items():
        expected = sum(x * min(1, limits[name] / norm(x)) for x in each)
        np.testing.assert_allclose(info.norms[name], [*map(norm, each)], 1e-5)
        assert norm(np.asarray(grads[name]) - expected) <= 1e-5 * norm(expected)


@pytest.mark.slow
def test_nan_in_one_part_decides_for_the_whole_example():
    batch, limits = examples(), {"bias": 1.0, "kernel": 2.0}
    batch["a"][2], batch["b"][2] = 0, 0
    others, _ = jax.device_get(run_parts(batch, limits))
    batch["a"][2], batch["b"][2] = np.nan, 1
    grads, info = run_parts(batch, limits)
    assert all(np.isnan(x).all() for x in grads.values())
    assert np.isnan(info.norms["kernel"][2])
    np.testing.assert_allclose(info.norms["bias"][2], 32**0.5, 1e-6)
    for name, value in run_parts(batch, limits, "zero")[0].items():
        np.testing.assert_allclose(value, others[name], 1e-5, 1e-7)


@pytest.mark.slow
def test_float64_and_complex():
    def loss(params, x):
        return jnp.sum(abs((x @ params["real"] + 0j) @ params["complex"]) ** 2)

    raw = normal(0, w=(3, 16, 16), x=(3, 16))
    w, x = raw["w"].astype(float), raw["x"].astype(float)
    with jax.enable_x64():
        check(loss, {"real": w[0], "complex": w[1] + 1j * w[2]}, x, rtol=1e-12)


@pytest.mark.slow
def test_derivatives():
    def loss(w, x):
        return jnp.sum(jnp.sin(x @ w))

    def by_hand(w, batch, weights, limit):
        grads = jax.vmap(jax.grad(loss), (None, 0))(w, batch)
        norms = jnp.linalg.norm(grads, axis=(1, 2))
        return jnp.tensordot(weights * jnp.minimum(1, limit / norms), grads, 1)

    def ours(w, batch, weights, limit):
        f = oc.clipped_grad(loss, limit, microbatch_size=1)
        return f(w, batch, weights=weights)[0]

    args = *normal(0, w=(8, 8), x=(3, 8)).values(), np.float32([1, 0, 2]), 4.0
    got, expected = (
        jax.jit(jax.grad(lambda args, f=f: jnp.sum(f(*args) ** 2)))(args)
        for f in (ours, by_hand)
    )
    for a, b in zip(got, expected, strict=True):
        assert norm(a - b) < 1e-5 * norm(b)
