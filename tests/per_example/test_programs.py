"""Small functions, one for each thing that is recognised or must not be."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import optax_clip as oc
from tests.per_example.oracle import (
    can_broadcast_transpose,
    check,
    never_formed,
    normal,
)

N = 24


@jax.custom_vjp
def doubles_its_gradient(w):
    return w


doubles_its_gradient.defvjp(lambda w: (w, None), lambda _, g: (2 * g,))


def repeat(step, x, xs=None):
    return lax.scan(lambda x, w: (jnp.tanh(step(x, w)), None), x, xs, length=2)[0]


def heads(w, x):
    return jnp.einsum("thd,hdk->thk", x.reshape(-1, 2, N // 2), w).reshape(len(x), -1)


def tied(w, x, i):
    return jnp.tanh(x * w[i]) @ w.T


# From a weight, tokens `x` and their indices to new tokens; and the weight's shape.
FACTORED = {
    "product": (lambda w, x, i: x @ w, (N, N)),
    "transposed": (lambda w, x, i: (w @ x.T).T, (N, N)),
    "vector": (lambda w, x, i: x + w @ x[0], (N, N)),
    "flat": (lambda w, x, i: x @ w.reshape(N, N), (N * N,)),
    "three_axes": (
        lambda w, x, i: jnp.einsum("td,hdk->tkh", x, w).reshape(x.shape),
        (4, N, 6),
    ),
    "heads": (lambda w, x, i: heads(w, x)[:, :N], (2, N // 2, N)),
    "jit": (lambda w, x, i: jax.jit(jnp.matmul)(x, w), (N, N)),
    "remat": (lambda w, x, i: jax.checkpoint(lambda w: jnp.sin(x @ w))(w), (N, N)),
    "twice": (lambda w, x, i: jnp.tanh(x @ w) @ w.T, (N, N)),
    "unused": (lambda w, x, i: x @ lax.stop_gradient(w), (N, N)),
    "index": (lambda w, x, i: x * w[i], (N, N)),
    "one_index": (lambda w, x, i: x * w[i[0]], (N, N)),
    "mapped_index": (lambda w, x, i: x * jax.vmap(lambda j: w[j])(i), (N, N)),
    "columns": (lambda w, x, i: x * w[:, i].T, (N, N)),
    "clipped_index": (lambda w, x, i: x * jnp.take(w, i, 0, mode="clip"), (N, N)),
    "filled_index": (lambda w, x, i: x * jnp.take(w, i, 0, fill_value=1), (N, N)),
    "tied": (tied, (N, N)),
    "padding_row": (lambda w, x, i: x * w.at[3].set(0)[i], (N, N)),
    "tied_padding_row": (lambda w, x, i: tied(w.at[-1].set(0), x, i), (N, N)),
    "recurrent": (lambda w, x, i: repeat(lambda x, _: x @ w, x), (N, N)),
    "stack": (lambda w, x, i: repeat(jnp.matmul, x, w), (2, N, N)),
    "stack_of_tables": (lambda w, x, i: repeat(lambda x, w: x * w[i], x, w), (2, N, N)),
    "nested_scans": (
        lambda w, x, i: repeat(lambda x, w: repeat(lambda x, _: x @ w, x), x, w),
        (2, N, N),
    ),
}
FORMED = {
    "bias": (lambda w, x, i: x + w, (N,)),
    "decayed": (lambda w, x, i: x @ w + jnp.mean(w**2), (N, N)),
    "custom_vjp": (lambda w, x, i: x @ doubles_its_gradient(w), (N, N)),
    "sliced": (lambda w, x, i: x @ w[1:], (N + 1, N)),
    "broadcast": (lambda w, x, i: x @ jnp.broadcast_to(w, (N, N)), (1, N)),
    "shuffled": (lambda w, x, i: x @ lax.reshape(w, (N, N), (1, 0)), (N * 2, N // 2)),
    "two_layouts": (
        lambda w, x, i: jnp.tanh(x @ w.reshape(N, 2 * N)) @ w,
        (2 * N, N),
    ),
    "part_of_a_row": (lambda w, x, i: x * w[i, 1:], (N, N + 1)),
    "two_indices": (lambda w, x, i: x * w[i, i], (N, N, N)),
    "padding_value": (lambda w, x, i: x * w.at[3, 1].set(0)[i], (N, N)),
    "branch": (
        lambda w, x, i: lax.cond(i[0] > 0, jnp.matmul, lambda x, w: x, x, w),
        (N, N),
    ),
    "carried": (
        lambda w, x, i: lax.scan(lambda w, x: (w.T, x @ w), w, x)[1],
        (N, N),
    ),
}
PROGRAMS = FACTORED | FORMED
# Repeated, negative and out of range.
BATCH = (
    normal(0, x=(4, 2, N))["x"],
    np.array([[3, 3], [-1, N - 1], [N + 5, 0], [-2 * N, 7]], np.int32),
)


def program(*steps):
    """Runs each `(weight's key, step's name)` in turn."""

    def loss(params, example):
        x, indices = example
        for key, name in steps:
            x = jnp.sin(PROGRAMS[name][0](params[key], x, indices) + 1)
        return jnp.sum(x**2)

    shapes = {key: PROGRAMS[name][1] for key, name in steps}
    return loss, {key: w / N**0.5 for key, w in normal(1, **shapes).items()}


@pytest.mark.usefixtures("whatever_it_costs")
def test_which_programs_are_kept_as_factors():
    """This only traces, so it is quick enough to run on every version of JAX."""
    loss, params = program(*((name, name) for name in PROGRAMS))
    assert never_formed(loss, params, BATCH) == {*FACTORED}


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", np.array_split([*PROGRAMS], 5), ids=lambda names: "-".join(names)
)
@pytest.mark.usefixtures("whatever_it_costs")
def test_each_program(names):
    loss, params = program(*((str(name), name) for name in names))
    check(loss, params, BATCH, rtol=1e-4)


@pytest.mark.usefixtures("whatever_it_costs")
def test_the_cross_terms_of_tied_weights_count():
    loss, params = program(("products", "twice"), ("lookup", "tied"))
    check(loss, params, BATCH)


@pytest.mark.slow
def test_an_unsigned_index_beyond_int32_is_clipped_to_the_last_row():
    def loss(table, index):
        return jnp.take(table, index, axis=0, mode="clip").sum()

    table, batch = np.zeros((500, 4), np.float32), np.uint32([2**31 + 5])
    assert never_formed(loss, table, batch)
    grads, _ = oc.clipped_grad(loss, None)(table, batch)
    np.testing.assert_array_equal(grads, np.outer(np.arange(500) == 499, np.ones(4)))


@pytest.mark.skipif(not can_broadcast_transpose(), reason="this JAX refuses it")
def test_a_broadcast_that_transposes():
    @jax.custom_vjp
    def transpose(w):
        return w.T

    def backward(_, g):
        return (lax.broadcast_in_dim(g, (32, 64), (1, 0)),)

    def loss(w, x):
        return jnp.sum(jnp.sin(x @ transpose(w)))

    transpose.defvjp(lambda w: (w.T, None), backward)
    check(loss, *normal(0, w=(32, 64), x=(3, 2, 64)).values())


@pytest.mark.parametrize(
    ("name", "params", "factored"),
    [("copy", {}, True), ("copy", {"twice": True}, False), ("copy2", {}, False)],
)
def test_a_new_name_or_parameter_is_formed(name, params, factored):
    """The primitive stands for JAX's `copy`, as a later version might change it."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x)
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (primitive.bind(g, **params),))

    def loss(w, x):
        return jnp.sum(jnp.sin(x @ identity(w)))

    w, x = normal(0, w=(N, N), x=(2, N)).values()
    assert bool(never_formed(loss, w, x)) == factored


@pytest.mark.slow
def test_one_example_at_a_time_needs_no_vmap():
    def loss(experts, example):
        return jnp.sum(jnp.sin(lax.ragged_dot(example[0], experts, example[1])))

    experts, x = normal(0, experts=(2, 4, 4), x=(3, 5, 4)).values()
    batch = x, np.int32([[2, 3], [5, 0], [1, 4]])
    check(loss, experts, batch, microbatch_size=1, weights=[1, 0, 2])


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_random_keys_give_what_vmap_gives(impl):
    """Under `vmap`, an `rbg` key gives other numbers than it gives alone."""

    def loss(w, key):
        return w * jax.random.uniform(key)

    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    together, alone = (
        oc.clipped_grad(loss, None, microbatch_size=size)(1.0, keys)[1].losses
        for size in (None, 1)
    )
    np.testing.assert_array_equal(together, jax.vmap(loss, (None, 0))(1.0, keys))
    np.testing.assert_array_equal(alone, [loss(1.0, key) for key in keys])
    assert np.array_equal(together, alone) == (impl != "rbg")


def test_the_choice_follows_the_cost():
    def loss(params, x):
        return jnp.sum(jnp.tanh(x @ params["wide"]) @ params["narrow"])

    params = normal(0, wide=(64, 64), narrow=(64, 2))
    assert never_formed(loss, params, np.ones((1, 4, 64), np.float32)) == {"wide"}
    assert never_formed(loss, params, np.ones((1, 64, 64), np.float32)) == set()


@pytest.mark.slow
def test_temporaries_do_not_grow_as_batch_times_weights():
    def loss(params, tokens):
        x = repeat(jnp.matmul, params["table"][tokens], params["stack"])
        return jax.nn.logsumexp(x @ params["table"].T)

    params = normal(0, table=(512, 256), stack=(2, 256, 256))
    f = jax.jit(oc.clipped_grad(loss, 1.0))
    memory = f.lower(params, np.zeros((64, 2), int)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 6 * sum(x.nbytes for x in params.values())


@pytest.mark.slow
def test_a_padding_row_costs_no_memory_for_each_example():
    def temporaries(prepare):
        f = oc.clipped_grad(lambda w, ids: jnp.sum(jnp.sin(prepare(w)[ids])), 1.0)
        table = jax.ShapeDtypeStruct((50_000, 256), np.float32)
        compiled = jax.jit(f).lower(table, np.zeros((64, 16), int)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(lambda w: w.at[0].set(0)) < 1.1 * temporaries(lambda w: w)


@pytest.mark.slow
def test_micro_batches_bound_the_temporaries():
    def loss(w, x):
        return jnp.sum(jnp.sin(w * x[0]))

    w = np.ones(2**14, np.float32)
    f = jax.jit(oc.clipped_grad(loss, 1.0, microbatch_size=3))
    memory = f.lower(w, np.ones((64, 1), np.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 12 * w.nbytes
