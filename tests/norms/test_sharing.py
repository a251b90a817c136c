"""A shared measurement gives what each transformation would have measured alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from optax_clip._norms._groups import Groups

RNG = np.random.default_rng(0)
SHAPES = {"blocks": (3, 4, 2), "head": (4, 2), "bias": (2,)}
GRADS = {k: jnp.asarray(RNG.normal(size=s), jnp.float32) for k, s in SHAPES.items()}
STACKS = {"blocks": 0}
DOUBLE_HEAD = optax.masked(optax.scale(2.0), oc.select("head"))
CHAINS = {
    "a subset": [oc.watch(), oc.clip_by_global_norm(1.0, mask="head")],
    "a superset": [oc.watch(mask="head"), oc.clip_by_global_norm(1.0)],
    "whole stacks": [oc.watch(stacks=STACKS), oc.clip_by_leaf_norm(1.0)],
    "other layers": [
        oc.watch(stacks={"blocks": 1}),
        oc.clip_by_leaf_norm(1.0, stacks=STACKS),
    ],
    "another norm": [oc.watch(), oc.clip_by_global_norm(1.0, ord=1)],
    "a changed leaf": [oc.watch(), DOUBLE_HEAD, oc.clip_by_global_norm(1.0)],
    "after a clip": [
        oc.clip_by_global_norm(2.0, stats="leaves"),
        oc.clip_by_block_rms(0.1),
    ],
}


@pytest.mark.parametrize("parts", CHAINS.values(), ids=CHAINS)
def test_one_trace_agrees_with_a_trace_for_each(parts):
    states = [part.init(GRADS) for part in parts]
    together = jax.jit(optax.chain(*parts).update)(GRADS, tuple(states), GRADS)[0]
    alone = GRADS
    for part, state in zip(parts, states, strict=True):
        alone = jax.jit(part.update)(alone, state, GRADS)[0]
    for key in GRADS:
        np.testing.assert_allclose(together[key], alone[key], rtol=1e-6)


def test_derivatives_pass_through_a_shared_measurement():
    tx = optax.chain(oc.watch(), oc.skip_bad_steps(oc.clip_by_global_norm(1.0)))
    point = jnp.array([3.0, 4.0])
    jacobian = jax.jit(jax.jacrev(lambda g: tx.update(g, tx.init(g))[0]))
    expected = (np.eye(2) - np.outer(point, point) / 25) / 5
    np.testing.assert_allclose(jacobian(point), expected, rtol=1e-5)
    np.testing.assert_array_equal(jacobian(point * jnp.nan), 0)


def test_no_tracer_outlives_its_trace():
    tx = optax.chain(oc.watch(), oc.skip_bad_steps(oc.zclip()))
    with jax.checking_leaks():
        updates, _ = jax.eval_shape(tx.update, GRADS, tx.init(GRADS))
    assert updates.keys() == GRADS.keys()


def test_jit_tells_the_layouts_of_groups_apart():
    """Or a collision in its cache would give one layout the norms of another."""
    layouts = [Groups, *Groups.__subclasses__()]
    trees = [jax.tree.structure(layout((1.0,), ((0,),))) for layout in layouts]
    assert [trees.count(tree) for tree in trees] == [1] * 4
