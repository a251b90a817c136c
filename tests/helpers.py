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
}
VARIANTS = {
    "global_1": _given("clip_by_global_norm", 1.0, ord=1),
    "global_3": _given("clip_by_global_norm", 1.0, ord=3),
    "global_inf": _given("clip_by_global_norm", 1.0, ord=np.inf),
    "rows": _given("clip_by_leaf_norm", 1.0, axis=-1),
    "columns_3": _given("clip_by_leaf_norm", 1.0, ord=3, axis=0),
    "columns_inf": _given("clip_by_leaf_norm", 1.0, ord=np.inf, axis=0),
}
SKIP = {
    "skip": Case(
        functools.partial(oc.skip_bad_steps, optax.identity(), window=8),
        CLIPPERS["auto"].first_step,
    )
}
TRANSFORMATIONS = CLIPPERS | SKIP
EVERYTHING = TRANSFORMATIONS | VARIANTS


def each(cases, *names):
    """Parametrizes a test over `cases`, or over those of them that are named."""
    names = names or list(cases)
    return pytest.mark.parametrize("case", [cases[n] for n in names], ids=names)


def array(*values, dtype=jnp.float32):
    return jnp.asarray(np.array(values).astype(dtype))


def random_tree(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    shapes = {"bias": (4,), "conv": (2, 2, 3, 4), "dense": (8, 4), "gain": ()}
    return {k: jnp.asarray(rng.normal(size=s).astype(dtype)) for k, s in shapes.items()}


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
