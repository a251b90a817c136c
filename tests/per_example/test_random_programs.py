"""Random programs against `jax.grad` of one example at a time.

Each weight passes through random steps before it is used, and each step has random
parameters. Some steps are the backward rule of a `custom_vjp`, since JAX's own rules
never give a primitive such parameters.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import optax_clip as oc
from tests.per_example.oracle import Oracle, can_broadcast_transpose, never_formed, norm

pytestmark = pytest.mark.slow

SHAPE = (4, 3, 4)
EXAMPLES = 32


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def order(rng, rank):
    return tuple(map(int, rng.permutation(rank)))


def backward(rule):
    """The identity, with `rule` as its backward pass."""
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (rule(g),))
    return identity


# Each makes a function from an array of `SHAPE` to another.


def transpose(rng):
    axes = pick(rng, (2, 1, 0), order(rng, 3))
    return lambda w: w.transpose(axes).reshape(SHAPE)


def reshape(rng):
    shape, axes = pick(rng, (12, 4), (2, 24), SHAPE), pick(rng, None, order(rng, 3))
    return backward(lambda g: lax.reshape(g, shape, axes).reshape(SHAPE))


def broadcast(rng):
    axes = order(rng, 4)[:3]
    axes = (
        axes if rng.integers(2) and can_broadcast_transpose() else tuple(sorted(axes))
    )
    shape = [
        SHAPE[axes.index(i)] if i in axes else pick(rng, 1, 1, 2) for i in range(4)
    ]
    (new,) = {0, 1, 2, 3} - {*axes}
    remove = jnp.sum if shape[new] > 1 else pick(rng, jnp.sum, jnp.squeeze)
    return backward(
        lambda g: remove(lax.broadcast_in_dim(g, shape, axes), new).reshape(SHAPE)
    )


def unchanged(rng):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "one")
    return backward(
        pick(
            rng,
            jnp.copy,
            lambda g: checkpoint_name(g, "g"),
            lambda g: lax.with_sharding_constraint(g, jax.NamedSharding(mesh, jax.P())),
            lambda g: lax.convert_element_type(g, jnp.complex64).real,
            lambda g: g + jnp.zeros_like(g),
        )
    )


def add(rng):
    return backward(pick(rng, lambda g: g + g, lambda g: g + g.T, lambda g: g + g[:1]))


def erase(rng):
    axis, index = rng.integers(3), pick(rng, 0, 2, -1, 7)
    mode = pick(rng, "drop", "clip")
    zeros = np.zeros([1 if i == axis else n for i, n in enumerate(SHAPE)], "f4")
    return pick(
        rng,
        lambda w: w.at[(slice(None),) * axis + (index,)].set(0, mode=mode),
        backward(lambda g: g.at[(slice(None),) * axis + (index,)].set(1e-3, mode=mode)),
        lambda w: w.at[:, np.int32([2, 0])].set(0, unique_indices=True),
        lambda w: lax.dynamic_update_slice_in_dim(
            w, jnp.zeros(zeros.shape), index, axis
        ),
    )


# Each makes a function of a weight, two tokens and their indices, with a row per token.


def dot(rng):
    axes, count = order(rng, 3), rng.integers(1, 3)
    shared, summed = axes[: count - 1], axes[count - 1 : count + rng.integers(2)]
    shape = [SHAPE[axis] for axis in (*summed, *shared)]
    own = range(1, len(shape) + 1)
    numbers = (own[: len(summed)], summed), (own[len(summed) :], shared)
    precision = pick(rng, None, "highest", "F32_F32_F32")

    def use(w, x, _):
        x = x[:, : np.prod(shape)].reshape(2, *shape)
        y = lax.dot_general(x, w, numbers, precision, jnp.float32)
        return jnp.moveaxis(y, len(shared), 0)

    return use


def as_indices(rng):
    dtype = pick(rng, "int32", "uint32", "int8", "uint8")
    return lambda i: i.astype(dtype)


def gather(rng):
    axis, cast = int(rng.integers(3)), as_indices(rng)
    sizes = [1 if i == axis else n for i, n in enumerate(SHAPE)]
    collapsed = pick(rng, (), (axis,))
    rank = 4 - len(collapsed)
    tokens = int(rng.integers(rank))
    # A start on another axis moves a whole window out of range, unless it is 0.
    starts = pick(rng, (axis,), (axis, (axis + 1) % 3), ((axis + 1) % 3, axis))
    window = tuple(i for i in range(rank) if i != tokens)
    numbers = lax.GatherDimensionNumbers(window, collapsed, starts)
    mode = pick(rng, "clip", "fill", "promise_in_bounds")

    def use(w, _, i):
        i = cast(jnp.stack([i if each == axis else i % 3 // 2 for each in starts], -1))
        rows = lax.gather(w, i, numbers, sizes, mode=mode, fill_value=0)
        return jnp.moveaxis(rows, tokens, 0)

    return use


def dynamic_slice(rng):
    axis, size, cast = rng.integers(3), pick(rng, 1, 1, 2), as_indices(rng)
    return lambda w, _, i: jnp.stack(
        [lax.dynamic_slice_in_dim(w, each, size, axis) for each in cast(i)]
    )


# Each runs `use` within another primitive.


def called(rng, use):
    remat = functools.partial(jax.checkpoint, prevent_cse=pick(rng, True, False))
    return pick(rng, jax.jit, remat)(use)


def scanned(rng, use):
    options = {"reverse": pick(rng, True, False), "unroll": pick(rng, 1, 2)}
    change = pick(rng, None, None, jnp.transpose)

    def scan(w, x, i):
        def step(carry, scale):
            y = use(carry if change else w, scale * x, i)
            return change(carry) if change else carry, scale * y

        return lax.scan(step, w, np.float32([1, 0.5, 2]), **options)[1].sum(0)

    return scan


def stacked(rng, use):
    """Scans the weight itself, each of whose layers is a table and a matrix."""
    reverse = pick(rng, True, False)

    def scan(w, x, i):
        def step(x, layer):
            return jnp.tanh(
                (x @ layer.T) @ layer + jnp.take(layer, i, 0, mode="clip")
            ), None

        return lax.scan(step, x[:, :4], w, reverse=reverse)[0]

    return scan


STEPS = [transpose, reshape, broadcast, unchanged, add, erase]
USES = [dot, gather, dynamic_slice]


def random_use(rng, step):
    steps = [step(rng), *(pick(rng, *STEPS)(rng) for _ in range(rng.random() < 0.3))]
    last = pick(rng, *USES)(rng)

    def use(w, x, i):
        return last(functools.reduce(lambda w, f: f(w), steps, w), x, i)

    return pick(rng, called, scanned, stacked, *[lambda _, use: use] * 4)(rng, use)


def random_program(rng):
    """One weight for each kind of step, of which some are used twice."""
    uses = [
        [random_use(rng, step) for _ in range(pick(rng, 1, 1, 2))] for step in STEPS
    ]

    def loss(params, example):
        x, indices, signs = example
        tokens = (
            jnp.sin(use(w, x, indices) + 1).reshape(2, -1).sum(1)
            for w, own in zip(params, uses, strict=True)
            for use in own
        )
        return signs @ sum(tokens)

    return loss, list(rng.normal(0, 0.3, (len(STEPS), *SHAPE)).astype("f4"))


def random_batch(rng):
    """In the second half the two tokens nearly cancel, which makes norms inexact."""
    x = rng.normal(size=(EXAMPLES, 2, 48)).astype("f4")
    indices = rng.choice([0, 1, 2, 3, 3, -1, -9, 5, 261, 5 - 2**31], (EXAMPLES, 2))
    signs, half = np.ones((EXAMPLES, 2), "f4"), EXAMPLES // 2
    x[half:, 1], indices[half:, 1] = x[half:, 0], indices[half:, 0]
    signs[half:, 1] = np.geomspace(0.3, 0.05, half) - 1
    return x, indices.astype("i4"), signs


@pytest.mark.usefixtures("whatever_it_costs")
@pytest.mark.parametrize("seed", range(6))
def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    (loss, params), batch = random_program(rng), random_batch(rng)
    assert never_formed(loss, params, batch)
    oracle, size = Oracle(loss, params, batch), [None, 1, 5][seed % 3]

    @jax.jit
    def run(batch, limit, weights):
        f = oc.clipped_grad(loss, limit, microbatch_size=size)
        return f(params, batch, weights=weights)

    weights = rng.choice([0, 0.5, 1, 2], EXAMPLES).astype("f4")
    oracle.check(run(batch, oracle.limit, weights), weights=weights, rtol=2e-4)
    for alone in np.eye(EXAMPLES, dtype="f4"):
        assert norm(run(batch, 1e-3, alone)[0]) <= 1e-3 * (1 + 1e-6)
