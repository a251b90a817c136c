"""What the tests share: every clipper beside its oracle, and ways to run one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from optax_clip._tree._flat import reduced_like
from tests import reference


class Case(NamedTuple):
    build: Callable
    """From options to a transformation."""
    first_step: Callable
    """From lists of gradients and weights to the clipped gradients."""


def _given(name, *args, **kwargs):
    oracle = getattr(reference, name)
    return Case(
        functools.partial(getattr(oc, name), *args, **kwargs),
        lambda grads, weights: oracle(grads, *args, **kwargs),
    )


def _warming_up(factory):
    return Case(factory, lambda grads, _: reference.clip_by_global_norm(grads, 1.0))


def last_norm(norm, last):
    """A rule for `clip_by_rule`: no norm may exceed the one before."""
    return last, norm


CLIPPERS = {
    "clip": _given("clip", 0.5),
    "value": _given("clip_by_value", -0.25, 0.5),
    "global": _given("clip_by_global_norm", 1.0),
    "leaf": _given("clip_by_leaf_norm", 1.0),
    "rms": _given("clip_by_block_rms", 0.5),
    "agc": Case(
        functools.partial(oc.adaptive_grad_clip, 0.5),
        lambda grads, weights: reference.adaptive_grad_clip(grads, weights, 0.5),
    ),
    "auto": Case(
        functools.partial(oc.auto_clip, window=8),
        lambda grads, _: [reference.wide(x) for x in grads],
    ),
    "zclip": _warming_up(oc.zclip),
    "adagc": _warming_up(oc.adagc),
    "rule": _warming_up(functools.partial(oc.clip_by_rule, last_norm, 1.0)),
}
VARIANTS = {
    "global_1": _given("clip_by_global_norm", 1.0, ord=1),
    "global_3": _given("clip_by_global_norm", 1.0, ord=3),
    "global_inf": _given("clip_by_global_norm", 1.0, ord=np.inf),
    "rows": _given("clip_by_leaf_norm", 1.0, axis=-1),
    "columns_3": _given("clip_by_leaf_norm", 1.0, ord=3, axis=0),
    "columns_inf": _given("clip_by_leaf_norm", 1.0, ord=np.inf, axis=0),
    "agc_leaf": Case(
        functools.partial(oc.adaptive_grad_clip, 0.5, axis="leaf"),
        lambda grads, weights: reference.adaptive_grad_clip(
            grads, weights, 0.5, axes=lambda _: None
        ),
    ),
}
SKIP = {
    "skip": Case(
        functools.partial(oc.skip_bad_steps, optax.identity(), window=8),
        CLIPPERS["auto"].first_step,
    )
}


def _warmed(factory, clipped_norms, fills=(0.375, 0.25, 0.3125)):
    """A case whose `init` has already taken a step on a tree of each of `fills`.

    `clipped_norms` is the oracle. It takes all raw norms, of shape (steps, leaves), and
    gives what the last step's become.
    """

    def build(**options):
        tx = factory(**options)

        def init(params):
            def warm_up(state, fill):
                grads = jax.tree.map(lambda p: jnp.full_like(p, fill), params)
                return tx.update(grads, state, params)[1], None

            return jax.lax.scan(warm_up, tx.init(params), jnp.array(fills))[0]

        return optax.GradientTransformationExtraArgs(init, tx.update)

    def first_step(grads, _):
        raw = [reference.norm(x).item() for x in grads]
        earlier = np.outer(fills, [np.sqrt(np.size(x)) for x in grads])
        return list(
            map(reference.shrink, grads, raw, clipped_norms(np.vstack([earlier, raw])))
        )

    return Case(build, first_step)


def _by_global_limit(last_limit):
    def clipped_norms(norms):
        totals = np.hypot.reduce(norms, axis=1)
        with np.errstate(over="ignore"):  # Of the statistics for a next step.
            return norms[-1] / totals[-1] * last_limit(totals)

    return clipped_norms


WARM = {
    "auto_warm": _warmed(
        functools.partial(oc.auto_clip, 50.0, window=3),
        _by_global_limit(lambda x: reference.auto_clip_limits(x, 50, 3)[-1]),
    ),
    "zclip_warm": _warmed(
        functools.partial(oc.zclip, max_norm=None, warmup_steps=3),
        _by_global_limit(
            lambda x: reference.zclip_limits(x, max_norm=np.inf, warmup_steps=3)[-1]
        ),
    ),
    "adagc_warm": _warmed(
        functools.partial(oc.adagc, warmup_steps=2),
        lambda norms: reference.adagc_norms(norms, warmup_steps=2)[-1],
    ),
    "rule_leaves_warm": _warmed(
        functools.partial(oc.clip_by_rule, last_norm, 1.0, per_leaf=True),
        lambda norms: norms[-2],
    ),
    "skip_warm": _warmed(
        functools.partial(oc.skip_bad_steps, optax.identity(), window=4),
        _by_global_limit(lambda x: 0 if reference.skipped(x, window=4)[-1] else x[-1]),
        fills=(1.5, 1.0, 1.25),
    ),
}


def _protected(specs=None, **options):
    clipper = oc.clip_by_global_norm(1.0, specs=specs, **options)
    return oc.protect(optax.identity(), clipper, specs=specs)


def _twice(leaf):
    return leaf if leaf.dtype == jax.dtypes.float0 else reduced_like(leaf, 2 * leaf)


def _accumulating(specs=None, **options):
    """It starts after a micro-batch of zeros, and doubles the mean before clipping."""
    clipper = oc.clip_by_global_norm(1.0, specs=specs, **options)
    double = optax.stateless(lambda tree, _: jax.tree.map(_twice, tree))
    doubled = optax.chain(double, clipper)
    tx = oc.protect(optax.identity(), doubled, accumulate=2, specs=specs)

    def init(params):
        *others, window = tx.init(params)
        return *others, window._replace(mini_step=window.mini_step + 1)

    return optax.GradientTransformationExtraArgs(init, tx.update)


PROTECTED = {
    "protect": Case(_protected, CLIPPERS["global"].first_step),
    "accumulate": Case(_accumulating, CLIPPERS["global"].first_step),
}
TRANSFORMATIONS = CLIPPERS | SKIP | PROTECTED
EVERYTHING = TRANSFORMATIONS | VARIANTS | WARM
# A warm case runs all that its cold twin would, so the slowest tests leave that out.
DISTINCT = {
    name: case for name, case in EVERYTHING.items() if f"{name}_warm" not in WARM
}


def slow(*values):
    """Marks some of the values of a `parametrize` with one argument as `slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def each(cases, *names, quick=None):
    """Parametrizes a test over `cases`, or over those of them that are named.

    If `quick` lists some of the names, the other cases are marked `slow`.
    """
    names = names or list(cases)
    quick = names if quick is None else quick
    assert set(quick) <= set(names)
    params = [
        pytest.param(cases[x], id=x, marks=() if x in quick else pytest.mark.slow)
        for x in names
    ]
    return pytest.mark.parametrize("case", params)


def array(*values, dtype=jnp.float32):
    return jax.device_put(np.array(values).astype(dtype))  # `jnp.asarray` compiles.


def random_tree(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = {"bias": (4,), "conv": (2, 2, 3, 4), "dense": (8, 4), "gain": ()}
    tree = {key: rng.normal(size=shape).astype(dtype) for key, shape in shapes.items()}
    return jax.device_put(tree)


def step(tx, grads, params=None):
    """One jitted update from a fresh state."""
    params = grads if params is None else params
    return jax.jit(lambda g, p: tx.update(g, tx.init(p), p))(grads, params)


def clipped(tx, grads, params=None):
    params = grads if params is None else params
    return jax.jit(lambda g, p: tx.update(g, tx.init(p), p)[0])(grads, params)


def figures(state):
    """The metrics of a state with one clipper, without their prefix."""
    return {k.split("/", 1)[1]: np.asarray(v) for k, v in oc.metrics(state).items()}


def assert_close(actual, expected, rtol=None):
    """Compares each leaf to within a few roundings of its dtype."""
    actual = jax.tree.leaves(actual)
    expected = expected if isinstance(expected, list) else jax.tree.leaves(expected)
    for got, want in zip(actual, expected, strict=True):
        info = jnp.finfo(got.dtype)
        roundings = 8 if info.bits >= 32 else 1
        np.testing.assert_allclose(
            reference.wide(got),
            np.reshape(reference.wide(want), got.shape),
            rtol=rtol or roundings * float(info.eps),
            atol=float(info.tiny),
        )


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert got.tobytes() == want.tobytes()
