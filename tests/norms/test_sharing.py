"""A shared measurement gives what each transformation would have measured alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import assert_same_bits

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
@pytest.mark.slow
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


@pytest.mark.parametrize(
    "clipper",
    [
        oc.clip_by_global_norm(1.0),
        pytest.param(oc.adaptive_grad_clip(0.01, axis=0), marks=pytest.mark.slow),
        pytest.param(oc.clip_by_block_rms(0.1), marks=pytest.mark.slow),
    ],
)
def test_a_watcher_changes_no_bit_of_what_follows(backend, clipper):
    shapes = [(300, 257), (3, 70, 33), (40, 7), (40, 7), (40, 7), (7,), (129,)]

    @functools.partial(jax.jit, static_argnums=0)
    def clipped(tx, grads):
        return tx.update(grads, tx.init(grads), grads)[0]

    watched = optax.chain(oc.watch(stacks={"1": 0}), clipper)
    for _ in range(50):
        grads = [np.float32(RNG.normal(0, RNG.lognormal(), x)) for x in shapes]
        assert_same_bits(clipped(watched, grads), clipped(clipper, grads))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_clipper_in_a_guard_gives_the_optimizer_zeros_on_a_skipped_step(depth):
    seen = []
    spy = optax.stateless(lambda x, _: jax.debug.callback(seen.append, x) or x)
    tx = optax.chain(oc.clip_by_global_norm(1.0), spy)
    for _ in range(depth):
        tx = oc.skip_bad_steps(tx, window=2)
    step = jax.jit(lambda grads: tx.update(grads, tx.init(grads)))
    for grads in np.float32([[np.nan, 4], [3, 4]]):
        step(grads)
        jax.effects_barrier()
    np.testing.assert_allclose(seen, [[0, 0], [0.6, 0.8]], rtol=1e-6)


def test_a_clipper_keeps_its_own_specs_inside_a_guard_with_others():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    each_alone = oc.clip_by_global_norm(1.0, specs=jax.P())
    whole = jax.P("d")
    tx = optax.chain(oc.watch(specs=whole), oc.skip_bad_steps(each_alone, specs=whole))

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=whole, out_specs=whole)
    def clipped(grads):
        return tx.update(grads, tx.init(grads))[0]

    np.testing.assert_allclose(clipped(jnp.array([3.0, 4.0])), [1, 1], rtol=1e-6)
