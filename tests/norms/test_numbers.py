"""Values: precision, range, non-finite input and derivatives."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests import reference
from tests.helpers import (
    CLIPPERS,
    EVERYTHING,
    PROTECTED,
    TRANSFORMATIONS,
    WARM,
    array,
    assert_close,
    assert_same_bits,
    clipped,
    each,
    figures,
    random_tree,
    slow,
    step,
)

with_full_compiler = pytest.mark.usefixtures("full_compiler")

f16, bf16, f8, c64 = jnp.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.complex64
HALF = 0.5**0.5


@each(EVERYTHING, quick=[*TRANSFORMATIONS, "global_3", "zclip_warm"])
def test_matches_the_reference_in_each_leafs_own_dtype(case):
    grads, params = random_tree(0), random_tree(1)
    grads |= {"conv": grads["conv"].astype(bf16), "bias": grads["bias"].astype(f8)}
    result = clipped(case.build(), grads, params)
    chex.assert_trees_all_equal_dtypes(result, grads)
    assert_close(result, case.first_step(*map(jax.tree.leaves, (grads, params))))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("clip", (0.5,)),
        ("clip_by_global_norm", (1.0,)),
        ("clip_by_block_rms", (0.8,)),
        ("adaptive_grad_clip", (0.8,)),
        ("adaptive_grad_clip", (0.8, 2.0, -1)),
    ],
)
@pytest.mark.slow
def test_agrees_with_optax_where_optax_is_right(name, args):
    grads, params = random_tree(0), random_tree(1)
    del grads["gain"], params["gain"]
    ours, theirs = (
        clipped(getattr(m, name)(*args), grads, params) for m in (oc, optax)
    )
    chex.assert_trees_all_close(ours, theirs, rtol=2e-6)


@pytest.mark.parametrize(
    "shape", [(), (5,), (1, 5), (4, 5), (2, 3, 4), (2, 1, 3, 2, 4)]
)
@pytest.mark.slow
def test_unitwise_norm_agrees_with_optax(shape):
    x = jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)
    if len(shape) == 5 and optax.__version__ == "0.2.6":
        pytest.skip("this Optax refuses rank 5")
    expected = jax.jit(optax.transforms.unitwise_norm)(x)
    chex.assert_trees_all_close(jax.jit(oc.unitwise_norm)(x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("grads", "limit", "expected"),
    [
        ([array(256, dtype=f16)], 1, [[1]]),
        ([array(3, 4), array(300, dtype=f16)], 1, [[0.00999861, 0.01333148], [1]]),
        ([jnp.full(10_000, 1e-4, f16)], 1e-3, [np.full(10_000, 1e-5)]),
        ([array(32, 32, dtype=f8)], 1, [[HALF, HALF]]),
        ([array(1e20, 1)], 1, [[1, 1e-20]]),
        ([array(3e38, 3e38)], 1, [[HALF, HALF]]),
        ([array(3e38, 3e38)], 1e-30, [[HALF * 1e-30] * 2]),
        ([array(3e38, 3e38)], 3e38, [[HALF * 3e38] * 2]),
        ([array(3e18, 4e18)], 1e-30, [[6e-31, 8e-31]]),
        ([jnp.full(10_000, 3e38)], 1, [np.full(10_000, 0.01)]),
        ([array(3 + 4j, dtype=c64)], 1, [[0.6 + 0.8j]]),
        ([array(3e38 + 3e38j, dtype=c64)], 1, [[HALF + HALF * 1j]]),
        ([array(0, 0)], 0, [[0, 0]]),
        ([array(1e-30, 0)], 0, [[0, 0]]),
        ([array(3, 4, dtype=jnp.int32)], 1, [[0.6, 0.8]]),
    ],
)
@with_full_compiler
def test_global_norm_at_the_edges(grads, limit, expected):
    assert_close(clipped(oc.clip_by_global_norm(limit), grads), expected)


@with_full_compiler
def test_ten_thousand_small_float16_values_are_clipped():
    result = clipped(oc.clip_by_global_norm(1e-3), jnp.full(10_000, 1e-4, f16))
    assert reference.global_norm([result]) == pytest.approx(1e-3, rel=0.01)


def test_a_sum_of_many_huge_squares_does_not_overflow():
    grads = np.full(100_000, 3e38, np.float32)
    result = clipped(oc.clip_by_global_norm(1.0), grads)
    np.testing.assert_allclose(result, 100_000**-0.5, rtol=1e-3)


@pytest.mark.slow
def test_many_bfloat16_leaves_are_summed_in_float32(backend):
    # bfloat16 has no odd number above 256.
    norm = jax.jit(oc.global_norm)([np.ones(1, bf16)] * 259)
    assert norm.dtype == jnp.float32
    assert norm == pytest.approx(259**0.5)


@each(
    EVERYTHING,
    *(
        "clip",
        "global",
        "global_3",
        "global_inf",
        "rms",
        "agc",
        "adagc",
        *WARM,
        *PROTECTED,
    ),
    quick=["global", "agc"],
)
def test_float64_keeps_its_range(case, pytestconfig):
    # A TPU's float64 has the range of float32.
    large = 1e30 if pytestconfig.getoption("--backend") == "tpu" else 1e200
    with jax.enable_x64():
        grads = [array(large, 1, dtype=np.float64), array(0.25, 0.125)]
        weights = [array(large**0.9, 0, dtype=np.float64), array(1, 1)]
        result = clipped(case.build(), grads, weights)
        chex.assert_trees_all_equal_dtypes(result, grads)
        assert_close(result, case.first_step(grads, weights))


@pytest.mark.parametrize(
    ("grads", "limit"),
    [
        (array(3, 4), 5),
        (array(300, 400, dtype=f16), 1000),
        (array(1e20, 1), np.inf),
        (array(3e38, -0.0, 3e38), None),
        (array(complex(-0.0, -2), dtype=c64), 2),
    ],
)
@with_full_compiler
def test_under_the_limit_no_bit_changes(grads, limit):
    factories = oc.clip_by_global_norm, oc.clip_by_block_rms, oc.clip
    results = jax.jit(lambda g: [clipped(f(limit), g) for f in factories])(grads)
    assert_same_bits(results, [grads] * 3)


@with_full_compiler
def test_clip_bounds_a_complex_magnitude():
    grads = array(3 + 4j, 0.1j, 3e38 + 3e38j, complex(-np.inf, 1), dtype=c64)
    np.testing.assert_allclose(
        clipped(oc.clip(1.0), grads), [0.6 + 0.8j, 0.1j, HALF + HALF * 1j, -1], 1e-6
    )


def test_a_bound_beyond_the_dtype_stays_finite():
    assert clipped(oc.clip(1e6), array(np.inf, dtype=f16)) == jnp.finfo(f16).max


@pytest.mark.parametrize(
    ("clipping", "grads", "weights", "expected"),
    [
        (0.01, array(30, 40, dtype=f16), array(300, 400, dtype=f16), [3, 4]),
        (1e-4, array(3e-7, 4e-7), array(0, 0), [6e-8, 8e-8]),
        (0.01, array(30, 40, dtype=bf16), array(300, 400), [3, 4]),
        (0.01, array(3e38, 3e38), array(3e38, 3e38), [3e36, 3e36]),
        (0, array(3, 4), array(3e38, 3e38), [0, 0]),
        (None, array(3, 4), array(0, 0), [3, 4]),
    ],
)
@with_full_compiler
def test_agc_at_the_edges(clipping, grads, weights, expected):
    result = clipped(oc.adaptive_grad_clip(clipping), grads, weights)
    assert result.dtype == grads.dtype
    assert_close(result, [expected])


@pytest.mark.parametrize("ord", [1, 2, 50, np.inf, *slow(1.5, 1e4, 1e12)])
@with_full_compiler
def test_any_order_over_the_whole_range(ord):
    norm = jax.jit(lambda x: oc.global_norm(x, ord=ord))
    for scale in (0, 1e-15, 1, 1e37):
        x = np.float32([3, -4, 1]) * np.float32(scale)
        assert norm(x) == pytest.approx(reference.global_norm([x], ord), 1e-6, 0)
    assert np.isnan(norm(array(np.inf, np.nan, 1)))
    assert np.isposinf(norm(array(-np.inf, 0, 1)))


def test_a_norm_beyond_float32_is_reported_as_inf_but_is_not_nonfinite():
    result = figures(step(oc.clip_by_global_norm(1.0), array(3e38, 3e38))[1])
    assert (result["norm"], result["clipped_norm"]) == (np.inf, 1)
    assert result["nonfinite_steps"] == 0


def test_clip_grad_norm_takes_a_known_norm():
    result, norm = jax.jit(lambda g: oc.clip_grad_norm(g, 1.0, norm=10.0))(array(3, 4))
    assert_close([result, norm], [[0.3, 0.4], 10])


@each(TRANSFORMATIONS, quick=["clip", "global", "agc"])
def test_placeholders_and_empty_leaves_pass_through(case):
    float0 = np.zeros(2, jax.dtypes.float0)
    grads = [None, float0, optax.MaskedNode(), jnp.zeros((0, 3)), array(3, 4)]
    params = [array(1), np.arange(2), optax.MaskedNode(), grads[3], array(1, 1)]
    tx = case.build()
    result, _ = tx.update(grads, tx.init(params), params)
    assert result[0] is None
    assert result[1] is float0
    assert isinstance(result[2], optax.MaskedNode)
    assert_close(result[3:], case.first_step(grads[3:], params[3:]))

    tx = case.build(stats=True)
    result, state = step(tx, {})
    assert result == {}
    assert figures(state)["norm"] == 0


class TestNonfinite:
    @pytest.mark.parametrize("nonfinite", ["propagate", "zero"])
    @each(
        EVERYTHING,
        *("global", "global_inf", "leaf", "rms", "agc", "auto", "adagc"),
        quick=["global", "agc"],
    )
    def test_the_group_is_replaced(self, case, nonfinite):
        tx = case.build(nonfinite=nonfinite)
        update = jax.jit(lambda g, p: tx.update(g, tx.init(p), p))
        good, fill = array(0.1, 0.2), 0 if nonfinite == "zero" else np.nan
        by_leaf = case in [CLIPPERS[name] for name in ("leaf", "rms", "agc")]
        for bad in (np.nan, np.inf):
            result, state = update([array(bad, 1), good], [array(1, 1)] * 2)
            np.testing.assert_array_equal(result[0], [fill] * 2)
            np.testing.assert_array_equal(result[1], good if by_leaf else [fill] * 2)
            assert figures(state)["nonfinite_steps"] == 1

    @each(CLIPPERS, "clip", "value")
    def test_elements_clamp_inf_and_keep_nan(self, case):
        grads = array(np.inf, np.nan, 0.125)
        kept = clipped(case.build(), grads)
        zeroed = clipped(case.build(nonfinite="zero"), grads)
        np.testing.assert_array_equal(kept, [0.5, np.nan, 0.125])
        np.testing.assert_array_equal(zeroed, [0, 0, 0.125])

    def test_a_bad_weight_spoils_only_its_unit(self):
        grads, weights = jnp.full((2, 2), 0.25), array([np.inf, 1], [1, 1])
        result = clipped(oc.adaptive_grad_clip(1.0), grads, weights)
        np.testing.assert_array_equal(result, [[np.nan, 0.25]] * 2)

    @pytest.mark.parametrize("how", ["jit", *slow("eager")])
    def test_raise_names_the_first_bad_leaf(self, how):
        update = oc.adaptive_grad_clip(2.0, nonfinite="raise").update
        update = jax.jit(update) if how == "jit" else update
        good = {"a": array(1), "b": array(2), "c": array(3)}
        bad = good | {"b": array(np.inf), "c": array(np.nan)}
        with pytest.raises(RuntimeError, match="gradient at 'b' is non-finite"):
            jax.block_until_ready(update(bad, None, good))
        with pytest.raises(RuntimeError, match="weight at 'b' is non-finite"):
            jax.block_until_ready(update(good, None, bad))
        assert_same_bits(update(good, None, good)[0], good)

    @each(CLIPPERS, "global", "clip", "agc", quick=["global"])
    def test_raise_leaves_nan_in_sight_if_its_error_is_lost(self, case, monkeypatch):
        monkeypatch.setattr(jax.debug, "callback", lambda *args, **kwargs: None)
        tx = case.build(nonfinite="raise", stats=True)
        result, state = step(tx, array(np.nan, 1), array(1, 1))
        assert np.isnan(result[0])
        assert figures(state)["nonfinite_steps"] == 1


class TestDerivatives:
    @each(EVERYTHING, quick=["global", "agc"])
    def test_are_the_identity_at_zero(self, case):
        tx, zero = case.build(), jnp.zeros(2)
        jacobian = jax.jacrev(lambda g, w: tx.update(g, tx.init(w), w)[0], (0, 1))
        by_grads, by_weights = jax.jit(jacobian)(zero, zero)
        np.testing.assert_array_equal(by_grads, np.eye(2))
        np.testing.assert_array_equal(by_weights, np.zeros((2, 2)))

    @pytest.mark.parametrize(
        "tx",
        [
            oc.clip(4.0),
            oc.clip_by_global_norm(5.0),
            oc.clip_by_global_norm(np.inf),
            *slow(oc.clip_by_block_rms(np.inf), oc.adaptive_grad_clip(np.inf)),
        ],
    )
    def test_are_the_identity_at_the_limit_and_without_one(self, tx):
        jacobian = jax.jit(jax.jacrev(lambda g: tx.update(g, None, g)[0]))
        np.testing.assert_array_equal(jacobian(array(3, 4)), np.eye(2))

    @each(
        EVERYTHING,
        *("global", "global_3", "global_inf", "rms", "agc", "adagc", *WARM, *PROTECTED),
        quick=["global", "agc"],
    )
    def test_match_finite_differences_of_the_reference(self, case):
        tx, point = case.build(), np.array([[3.0, -4.0, 1.0], [0.5, 1.0, -2.0]])
        jacobian = jax.jacrev(lambda x: tx.update(x[0], tx.init(x[1]), x[1])[0])

        def oracle(x):
            return case.first_step([x[0]], [x[1]])[0]

        nudges = 1e-6 * np.eye(6).reshape(6, 2, 3)
        expected = [(oracle(point + d) - oracle(point - d)) / 2e-6 for d in nudges]
        actual = jax.jit(jacobian)(point).reshape(3, 6)
        np.testing.assert_allclose(actual, np.transpose(expected), atol=1e-6)

    @pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
    def test_survive_overflow_and_reach_the_limit(self, mode):
        jacobian = jax.jit(mode(lambda g, c: oc.clip_grad_norm(g, c)[0], (0, 1)))
        by_grads, by_limit = jacobian(array(3e25, 4e25), 1.0)
        expected = np.array([[16, -12], [-12, 9]]) / 125e25
        np.testing.assert_allclose(by_grads, expected, rtol=1e-5)
        np.testing.assert_allclose(by_limit, [0.6, 0.8], rtol=1e-5)


@with_full_compiler
def test_every_bfloat16_is_rounded_as_a_cast_would():
    values = np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16)
    result, _ = jax.jit(lambda x: oc.clip_grad_norm(x, 3.0, norm=4.0))(values)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float32)
        expected = (wide * np.float32(0.75)).astype(jnp.bfloat16).astype(np.float32)
    is_normal = ~(np.abs(wide) < 2.0**-124)
    got = np.asarray(result, np.float32)
    np.testing.assert_array_equal(got[is_normal], expected[is_normal])


@pytest.mark.parametrize("dtype", [jnp.float32, *slow(c64)])
@pytest.mark.parametrize(
    "clip",
    [
        lambda g, size: clipped(oc.clip(0), g),
        lambda g, size: clipped(oc.clip_by_global_norm(0), g),
        lambda g, size: clipped(oc.clip_by_block_rms(0), g),
        lambda g, size: clipped(oc.adaptive_grad_clip(0), g, jnp.full_like(g, size)),
        lambda g, size: oc.clip_grad_norm(g, 0, norm=size)[0],
    ],
)
def test_a_limit_of_zero_gives_zero_at_every_scale(clip, dtype):
    sizes = array(0, 1e-37, 1e-19, 1, 4, 1e19, 3e38)
    grads = np.outer(sizes, [1, -1]).astype(dtype)
    for_all_pairs = jax.vmap(jax.vmap(clip, (None, 0)), (0, None))
    np.testing.assert_array_equal(jax.jit(for_all_pairs)(grads, sizes), 0)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_the_derivative_at_a_limit_of_zero(jacobian):
    slope = jax.jit(jacobian(lambda limit: oc.clip_grad_norm(array(3, 4), limit)[0]))
    assert_close(slope(0.0), [[0.6, 0.8]])


@each(EVERYTHING, quick=["global", "agc", "skip"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_implicit_promotion(case, dtype):
    tx, grads = case.build(stats="leaves"), random_tree(0, dtype)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result, _ = jax.eval_shape(lambda g: tx.update(g, tx.init(g), g), grads)
    chex.assert_trees_all_equal_shapes_and_dtypes(result, grads)
