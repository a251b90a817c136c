"""The guard does what running the optimizer, and then choosing, would do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import array, assert_same_bits, slow

PARAMS = {"w": np.float32([[1, -2], [3, 0.5], [-1, 2]]), "b": np.float32([0.5, -1])}
IS_BAD = np.array([1, 0, 0, 1, 1, 0, 0, 1, 0], bool)
RATE = optax.linear_schedule(0.1, 0.01, 4)


def naive_guard(optimizer):
    inner = optax.with_extra_args_support(optimizer)

    def update(grads, old, params, **extra_args):
        is_good = jnp.isfinite(optax.tree.norm(grads))
        updates, new = inner.update(grads, old, params, **extra_args)
        zeros = optax.tree.zeros_like(updates)
        return optax.tree.where(is_good, (updates, new), (zeros, old))

    return optax.GradientTransformationExtraArgs(inner.init, update)


def loss(params):
    return sum(jnp.sum(jnp.cosh(x)) for x in jax.tree.leaves(params))


def as_data(tree):
    def data(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(x) if is_key else x

    return jax.tree.map(data, tree)


def train(tx, params=PARAMS):
    """Each step's update, and the optimizer's state before and after it."""

    def step(carry, is_bad):
        params, old = carry
        value, grads = jax.value_and_grad(loss)(params)
        grads["b"] = jnp.where(is_bad, jnp.nan, grads["b"])
        updates, new = tx.update(
            grads, old, params, value=value, grad=grads, value_fn=loss
        )
        states = (x.inner_state if type(x) is oc.SkipState else x for x in (old, new))
        return (optax.apply_updates(params, updates), new), as_data((updates, *states))

    return jax.lax.scan(step, (params, tx.init(params)), IS_BAD)[1]


def shuffling():
    """Its new state holds one array twice, an input as it came, and constants."""

    def init(params):
        w = jnp.asarray(params["w"])
        return w, 2 * w, 3 * w, 4 * w, 5 * w, jnp.float32(1), jnp.array(True)

    def update(grads, state, params):
        total = jax.checkpoint(jax.nn.relu)(state[0] + state[1] + grads["w"])
        new = total, total, state[0], params["w"], np.ones((3, 2), "f"), 7.0
        updates = grads | {"w": -0.01 * (total + state[2] + state[3])}
        return updates, (*new, jnp.array(False))

    return optax.GradientTransformation(init, update)


def accumulating(optimizer):
    return optax.MultiSteps(optimizer, 2).gradient_transformation()


OPTIMIZERS = {
    "adamw": lambda: optax.adamw(RATE, mu_dtype=jnp.bfloat16),
    "nesterov": lambda: optax.sgd(RATE, 0.9, nesterov=True),
    "adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2, momentum=0.9),
    "lion": lambda: optax.lion(0.1),
    "muon": lambda: optax.contrib.muon(0.1),
    "multi_steps": lambda: accumulating(optax.adam(RATE)),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(RATE),
    "lbfgs": lambda: optax.lbfgs(
        memory_size=2, linesearch=optax.scale_by_backtracking_linesearch(2)
    ),
    "random_keys": lambda: optax.noisy_sgd(0.1, key=jax.random.key(0)),
    "shuffling": shuffling,
    "clipped": lambda: optax.chain(oc.zclip(warmup_steps=2), optax.sgd(0.1, 0.9)),
}
QUICK = ["adamw", "shuffling"]


@pytest.mark.parametrize("name", [*QUICK, *slow(*sorted({*OPTIMIZERS} - {*QUICK}))])
def test_the_guard_agrees_with_a_naive_one(name):
    optimizer = OPTIMIZERS[name]()
    txs = oc.skip_bad_steps(optimizer, num_stds=None, window=2), naive_guard(optimizer)
    got, want = jax.device_get(jax.jit(lambda: tuple(map(train, txs)))())
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x.astype(float), y.astype(float), 1e-4, 1e-6)
    assert got[0]["w"].any()
    updates, before, after = jax.tree.map(lambda x: x[IS_BAD], got)
    assert_same_bits(updates, jax.tree.map(np.zeros_like, updates))
    assert_same_bits(after, before)


def test_a_derivative_passes_through_skipped_steps():
    def total(guard, rate):
        tx = guard(optax.sgd(rate, 0.9))
        state, result = tx.init(array(0, 0)), 0
        for grads in (array(1, 2), array(np.nan, 1), array(3, 4)):
            update, state = tx.update(grads, state)
            result += update.sum()
        return result

    guard = functools.partial(oc.skip_bad_steps, window=2)
    slope = jax.jit(jax.grad(functools.partial(total, guard)))(0.1)
    assert slope == pytest.approx(-(3 + 0.9 * 3 + 7))


def test_members_under_vmap_skip_alone():
    tx = oc.skip_bad_steps(optax.trace(0.9), window=2)
    state = tx.init(array(0, 0))._replace(inner_state=optax.TraceState(array(10, 10)))
    update = jax.jit(jax.vmap(tx.update, (0, None)))
    updates, state = update(array([1, 2], [np.inf, 2]), state)
    np.testing.assert_allclose(updates, [[10, 11], [0, 0]])
    np.testing.assert_allclose(state.inner_state.trace, [[10, 11], [10, 10]])


def test_a_callback_in_the_optimizer_runs_once_and_sees_zeros_on_a_skip():
    seen = []

    def note(grads, params):
        jax.debug.callback(lambda x: seen.append(x.item()), grads, ordered=True)
        return grads

    tx = oc.skip_bad_steps(optax.stateless(note), window=2)
    jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), array(1, np.nan, 3))
    jax.effects_barrier()
    assert seen == [1, 0, 3]


@pytest.mark.parametrize("check_updates", [False, True])
def test_a_state_that_holds_a_string_works_eagerly(check_updates):
    inner = optax.GradientTransformation(
        lambda _: ("", 0), lambda g, s, _: (g, (s[0] + "step", s[1] + 1))
    )
    tx = oc.skip_bad_steps(inner, window=2, check_updates=check_updates)
    state = tx.init(0.0)
    for grad in (1.0, np.nan, 1.0):
        _, state = tx.update(grad, state)
    assert state.inner_state == ("stepstep", 2)


def test_checking_the_update_keeps_effects_in_order():
    def through_a_ref(grads, _):
        ref = jax.new_ref(jnp.zeros_like(grads))
        ref[...] = 2 * grads
        return ref[...]

    tx = oc.skip_bad_steps(optax.stateless(through_a_ref), check_updates=True)
    grads = array(1, 3)
    np.testing.assert_array_equal(jax.jit(tx.update)(grads, tx.init(grads))[0], [2, 6])
