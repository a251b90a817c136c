"""A limit from a rule that the user writes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests import reference
from tests.clippers.histories import follow
from tests.helpers import array, assert_close, clipped, random_tree, slow

FIRST = {"seen": 0, "last": np.full(3, 2.0)}


def median_of_three(norm, history):
    last = jnp.roll(history["last"], 1).at[0].set(norm)
    return jnp.median(history["last"]), {"seen": history["seen"] + 1, "last": last}


def median_limits(norms):
    earlier, limits = [2.0] * 3, []
    for norm in norms:
        limits.append(np.median(earlier[-3:]))
        earlier += [norm] if 0 < norm < np.inf else []
    return np.array(limits)


def trace():
    norms = np.random.default_rng(0).lognormal(size=(30, 3))
    norms[[4, 20]], norms[7, 0], norms[9, 1], norms[12, 2] = 0, 0, np.nan, np.inf
    return norms


@pytest.mark.parametrize("ord", [None, 1])
def test_the_global_norm_follows_the_rule(ord):
    grads = trace()
    tx = oc.clip_by_rule(median_of_three, FIRST, ord=ord, nonfinite="zero")
    results, metrics, state = follow(tx, grads)
    norms = np.linalg.norm(grads, ord, axis=1)
    limits, is_good = median_limits(norms), np.isfinite(norms)
    np.testing.assert_allclose(metrics["limit"], limits, 1e-5)
    want = reference.shrink(grads[is_good], norms[is_good, None], limits[is_good, None])
    np.testing.assert_allclose(results[is_good], want, 1e-5)
    assert not results[~is_good].any()
    assert state.history["rule"]["seen"] == 26


def test_each_selected_leaf_has_its_own_history():
    norms = trace()
    tx = oc.clip_by_rule(median_of_three, FIRST, per_leaf=True, mask=["1", "2"])
    results, metrics, state = follow(tx, norms)
    want = np.minimum(norms, np.transpose([median_limits(x) for x in norms.T]))
    want[:, 0], want[12, 2] = norms[:, 0], np.nan
    np.testing.assert_allclose(results, want, 1e-5)
    assert state.history["rule"]["seen"].tolist() == [0, 27, 27]
    assert "limit" not in metrics


def test_a_norm_beyond_its_dtype_arrives_as_the_largest_float():
    tx = oc.clip_by_rule(lambda norm, _: (2.0, norm), 0.0)
    results, _, state = follow(tx, [[3e38, 3e38]])
    np.testing.assert_allclose(results, [2**0.5] * 2, 1e-6)
    assert state.history["rule"] == np.finfo("f").max


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize(("limit", "want"), [(None, [3, 4]), (-1, [0, 0])])
def test_a_rule_needs_no_history_and_cannot_flip_a_sign(per_leaf, limit, want):
    tx = oc.clip_by_rule(lambda norm, _: (limit, None), per_leaf=per_leaf)
    assert clipped(tx, array(3, 4)).tolist() == want


def test_a_derivative_passes_through_the_rule():
    tx = oc.clip_by_rule(lambda norm, _: (jnp.sqrt(norm), None))
    assert jax.jit(jax.grad(lambda x: clipped(tx, x)))(16.0) == pytest.approx(1 / 8)


def test_the_first_history_can_be_injected():
    inject = optax.inject_hyperparams(oc.clip_by_rule, static_args="rule")
    assert clipped(inject(lambda norm, limit: (limit, limit), 2.0), array(4)) == 2


@pytest.mark.parametrize("per_leaf", [False, True])
@pytest.mark.parametrize(
    ("rule", "history", "message"),
    [
        (1.0, None, "`rule` must be a function"),
        (lambda norm, _: norm, None, r"must return `\(limit, history\)`"),
        (lambda norm, h: (h, h), np.ones(2), r"history\)\[0\]` must be a scalar"),
        (lambda norm, h: (h, norm), {"a": 1.0}, r"history\)\[0\]` must be a number"),
        (lambda norm, h: (norm, norm), 0, r"like the first, int\[\]; got float\[\]"),
        (lambda norm, h: (norm, norm), None, r"like the first, None; got float\[\]"),
        (lambda norm, h: (norm, norm), np.ones(2), r"like the first, float\[2\]"),
        (lambda norm, h: (norm, h), {"a": "text"}, "`history` must.*'text'"),
    ],
)
def test_a_bad_rule_or_history_is_named(rule, history, message, per_leaf):
    def run():
        tx = oc.clip_by_rule(rule, history, per_leaf=per_leaf)
        return tx.update(1.0, tx.init(1.0))

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(run)


def test_agc_can_take_each_leaf_as_one_unit():
    grads, params = (
        random_tree(i) | {"cube": jnp.ones((2, 3, 4)) / (i + 1)} for i in (0, 1)
    )
    leaves = map(jax.tree.leaves, (grads, params))
    want = reference.adaptive_grad_clip(*leaves, 0.3, axes=lambda _: None)
    tx = oc.adaptive_grad_clip(0.3, axis="leaf")
    assert_close(clipped(tx, grads, params), want)


@pytest.mark.parametrize("how", ["jit", *slow("eager")])
@pytest.mark.parametrize(
    "options", [{}, {"per_leaf": True}, {"stats": False}], ids=["whole", "leaf", "bare"]
)
def test_a_guard_skips_a_step_whose_limit_is_nan(options, how):
    clipper = oc.clip_by_rule(lambda norm, _: (jnp.sqrt(9 - norm), None), **options)
    optimizer = optax.chain(optax.trace(0.0), clipper, optax.trace(0.5))
    tx = oc.skip_bad_steps(optimizer, stats="details")
    update = jax.jit(tx.update) if how == "jit" else tx.update
    good = np.float32([3, 4])
    _, before = update(good, tx.init(good))
    result, after = update(2 * good, before)
    np.testing.assert_array_equal(result, 0)
    jax.tree.map(np.testing.assert_array_equal, after.inner_state, before.inner_state)
    found = oc.metrics(after)
    assert (found["skip_bad_steps/skipped_steps"], found["skip_bad_steps/reason"]) == (
        1,
        7,
    )
    np.testing.assert_allclose(update(good, after)[0], 1.5 * np.array([1.2, 1.6]), 1e-6)


def test_a_limit_of_nan_in_a_micro_step_is_skipped():
    clipper = oc.clip_by_rule(lambda norm, _: (jnp.sqrt(9 - norm), None))
    tx, bad = oc.skip_bad_steps(optax.MultiSteps(clipper, 2)), np.float32([6, 8])
    result, state = jax.jit(tx.update)(bad, tx.init(bad))
    np.testing.assert_array_equal(result, 0)
    assert oc.metrics(state)["skip_bad_steps/skipped_steps"] == 1
