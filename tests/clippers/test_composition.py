"""Clippers inside Optax's wrappers and JAX's transformations, and their metrics."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests import reference
from tests.helpers import (
    CLIPPERS,
    SKIP,
    TRANSFORMATIONS,
    array,
    assert_close,
    clipped,
    each,
    figures,
    random_tree,
    step,
)

GRADS, PARAMS = random_tree(0), random_tree(1)


def expected(case, grads=GRADS, params=PARAMS):
    return case.first_step(jax.tree.leaves(grads), jax.tree.leaves(params))


@each(CLIPPERS | SKIP, quick=["global", "skip"])
def test_inside_all_of_optaxs_wrappers(case):
    build = functools.partial(case.build)
    static = {"window", "rule"} & set(inspect.signature(build.func).parameters)
    inject = optax.inject_hyperparams(build.func, static_args=static)
    tx = inject(*build.args, **build.keywords | {"stats": "leaves", "name": "ours"})
    tx = optax.masked(tx, oc.select(exclude="gain"))
    labels = dict.fromkeys(GRADS, "clip") | {"bias": "keep"}
    tx = optax.partition({"clip": tx, "keep": optax.identity()}, labels)
    tx = optax.apply_if_finite(optax.chain(tx, optax.identity()), 3)
    tx = optax.MultiSteps(tx, 2)

    def body(state, grads):
        return tx.update(grads, state, PARAMS)[::-1]

    micro_batches = jax.tree.map(
        lambda g: np.multiply.outer([2, 0], g, dtype="f"), GRADS
    )
    run = jax.jit(lambda grads: jax.lax.scan(body, tx.init(PARAMS), grads))
    state, updates = jax.device_get(run(micro_batches))
    grads, params = ([tree["conv"], tree["dense"]] for tree in (GRADS, PARAMS))
    conv, dense = case.first_step(grads, params)
    last = jax.tree.map(lambda u: u[1], updates)
    assert_close(last, GRADS | {"conv": conv, "dense": dense})
    metrics = oc.metrics(state)
    assert metrics["ours/norm"] == pytest.approx(reference.global_norm(grads))
    assert metrics["ours/leaf_norm/conv"] == pytest.approx(np.linalg.norm(grads[0]))


@each(CLIPPERS, "global", "agc", "zclip", quick=["global"])
def test_vmap_clips_each_member_alone(case):
    tx, members = (
        case.build(),
        [GRADS, jax.tree.map(lambda g: np.float32(1e30) * np.asarray(g), PARAMS)],
    )
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *members)
    results = jax.jit(jax.vmap(lambda g: clipped(tx, g, PARAMS)))(stacked)
    results = jax.device_get(results)
    for i, grads in enumerate(members):
        assert_close(jax.tree.map(lambda x, i=i: x[i], results), expected(case, grads))


@each(TRANSFORMATIONS)
def test_a_step_changes_no_type_in_the_state(case):
    tx = case.build(stats=True)
    grads = [array(3, 4, dtype=jnp.bfloat16)]
    first = tx.init(grads)
    _, second = jax.eval_shape(tx.update, grads, first, grads)
    # These are the parts of a state by which `jit` looks a trace up.
    before, after = (
        jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), state)
        for state in (first, second)
    )
    assert after == before


@each(TRANSFORMATIONS)
def test_tree_map_params_finds_no_parameters_in_our_state(case):
    tx = optax.chain(case.build(mask="dense", stats="leaves"), optax.trace(0.9))
    state = optax.tree_map_params(
        tx, lambda _: "param", tx.init(PARAMS), transform_non_params=lambda _: None
    )
    trees = 2 if case is TRANSFORMATIONS["accumulate"] else 1  # With the running mean.
    assert jax.tree.leaves(state) == ["param"] * len(PARAMS) * trees


@each(CLIPPERS, "clip", "value", "global", "leaf", "rms", "agc", quick=["global"])
def test_a_constant_limit_needs_no_state(case):
    assert case.build(stats=False).init(PARAMS) == optax.EmptyState()
    for state in (None, optax.EmptyState()):
        result, returned = case.build().update(GRADS, state, PARAMS)
        assert returned is state
        assert_close(result, expected(case))


def test_clipping_inside_multisteps_sees_the_average():
    tx = optax.MultiSteps(oc.clip_by_global_norm(1.0), 2)
    update = jax.jit(tx.update)
    _, state = update(array(10), tx.init(array(0)))
    assert update(array(-2), state)[0] == 1


def test_unscaling_comes_before_clipping():
    tx = optax.chain(optax.scale(1 / 1024), oc.clip_by_global_norm(1.0))
    assert_close(clipped(tx, 1024 * array(0.3, 0.4)), [[0.3, 0.4]])


def test_data_parallel_pmap_keeps_the_device_axis():
    tx = oc.clip_by_global_norm(1.0)

    def update(grads):
        return tx.update(jax.lax.pmean(grads, "d"), tx.init(grads))

    result, state = jax.pmap(update, "d")(array([10], [-2]))
    np.testing.assert_array_equal(result, [[1], [1]])
    np.testing.assert_array_equal(figures(state)["norm"], [4, 4])


class TestMetrics:
    @pytest.mark.parametrize(
        ("tx", "fraction", "limit"),
        [
            (oc.clip(3.5, stats=True), 1 / 5, 3.5),
            (oc.clip_by_value(0.5, 3.5, stats=True), 3 / 5, None),
            (oc.clip_by_global_norm(2.0), 1, 2),
            (oc.clip_by_global_norm(None), 0, np.inf),
            (oc.clip_by_leaf_norm(2.0), 1 / 2, 2),
            (oc.clip_by_block_rms(0.75), 1, 0.75),
            (oc.adaptive_grad_clip(1.0), 1 / 3, None),
        ],
    )
    @pytest.mark.slow
    def test_figures_describe_the_step(self, tx, fraction, limit):
        grads = [array([3, 0], [4, 0]), array(1)]
        result, state = step(tx, grads, [jnp.ones((2, 2)), array(2)])
        want = {
            "norm": 26**0.5,
            "clipped_norm": reference.global_norm(result),
            "clipped_fraction": fraction,
            "clipped_steps": int(fraction > 0),
            "nonfinite_steps": 0,
        }
        assert figures(state) == pytest.approx(
            want | ({"limit": limit} if limit else {})
        )

    def test_norms_follow_ord(self):
        tx = oc.clip_by_leaf_norm(2.0, ord=1, stats="leaves")
        result = figures(step(tx, {"a": array(3, -4), "b": {"c": array(1)}})[1])
        keys = ("norm", "clipped_norm", "leaf_norm/a", "leaf_norm/b/c")
        assert [result[key] for key in keys] == [8, 3, 7, 1]

    def test_counts_run_on(self):
        tx = oc.clip_by_global_norm(1.0, nonfinite="zero")
        trace = array(2, 0.5, np.nan, 3, np.inf)
        state, _ = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), trace)
        result = figures(state)
        assert (result["clipped_steps"], result["nonfinite_steps"]) == (2, 2)
        assert (result["norm"], result["clipped_norm"]) == (np.inf, 0)

    def test_repeats_are_numbered_in_order(self):
        names = {"a": 4.0, "a_2": 3.0, "a_1": 2.0, "a_3": 1.0}
        tx = optax.chain(
            *(
                oc.clip_by_global_norm(c, name=n if c == 2 else "a")
                for n, c in names.items()
            )
        )
        metrics = jax.jit(oc.metrics)(step(tx, array(5))[1])
        assert {name: metrics[f"{name}/limit"] for name in names} == names

    def test_no_figures_is_an_error(self):
        state = optax.chain(oc.clip(1.0), oc.zclip(stats=False)).init(PARAMS)
        with pytest.raises(ValueError, match="no clipping metrics"):
            oc.metrics(state)

    def test_optax_still_finds_its_own_count(self):
        tx = optax.chain(
            *(case.build() for case in TRANSFORMATIONS.values()), optax.adam(1)
        )
        assert optax.tree.get(tx.init(PARAMS), "count") == 0
