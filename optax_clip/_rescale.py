"""Rescale: brings each group within its limit, and says what that did."""

import functools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from optax_clip import _shards
from optax_clip._groups import Groups, together
from optax_clip._leaves import Leaf, widen
from optax_clip._state import Figures
from optax_clip._wide import Wide

Nonfinite = Literal["propagate", "zero", "raise"]


class Verdict(NamedTuple):
    """Some groups, each with its norm and its limit."""

    groups: Groups
    norms: Wide
    limits: Wide

    @property
    def is_bad(self) -> jax.Array:
        return ~self.norms.is_finite | jnp.isnan(self.limits.mantissa)

    @property
    def is_over(self) -> jax.Array:
        return (self.norms > self.limits) & ~self.is_bad


def clip_factor(norms: Wide, limits: Wide) -> Wide:
    """`min(1, limits / norms)`, with a finite derivative everywhere."""
    over = norms > limits
    factor = limits.where(over, 1) / norms.where(over, 1)
    # A norm may be zero only because its squares underflowed.
    return factor.where(over | (limits.mantissa != 0), 0)


@jax.jit
def multiply(
    value: jax.Array, first: jax.Array, second: jax.Array, drop: jax.Array | None = None
) -> jax.Array:
    """`value` times two factors, in its own dtype; zero where `drop` holds.

    Plain multiplications fuse into the optimizer that follows, and 1 changes no bit.
    """
    wide = widen(value, first.dtype)
    if drop is not None:
        wide = jnp.where(drop, 0, wide)
    if jnp.iscomplexobj(wide):
        scaled = jax.lax.complex(wide.real * first * second, wide.imag * first * second)
    else:
        scaled = wide * first * second
    return scaled.astype(value.dtype)


@functools.partial(jax.jit, static_argnames="nonfinite")
def _rescale(verdict: Verdict, nonfinite: Nonfinite) -> list[jax.Array]:
    groups, bad = verdict.groups, verdict.is_bad
    factor = clip_factor(verdict.norms.where(~bad, 0), verdict.limits.where(~bad, 1))
    if nonfinite == "zero":
        per_group = [*factor.factors(), bad]
    else:
        per_group = [*factor.where(~bad, math.nan).factors()]
    values = (leaf.value for leaf in groups.leaves)
    return list(map(multiply, values, *map(groups.spread, per_group)))


def rescale(verdicts: Sequence[Verdict], nonfinite: Nonfinite) -> dict[int, jax.Array]:
    """The clipped value of each leaf, by its position in the tree."""
    return {
        leaf.position: value
        for verdict in verdicts
        for leaf, value in zip(
            verdict.groups.leaves, _rescale(verdict, nonfinite), strict=True
        )
    }


@functools.partial(jax.jit, static_argnames=["ord", "nonfinite"])
def summarize(verdicts: Sequence[Verdict], ord: float, nonfinite: Nonfinite) -> Figures:
    """The figures of a step. They follow from the norms, with no pass over the tree."""
    if not verdicts:
        return Figures(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), jnp.bool(False))
    norms, flags = [], []
    for verdict in jax.lax.stop_gradient(verdicts):
        over, bad = verdict.is_over, verdict.is_bad
        after = verdict.limits.where(over, verdict.norms)
        after = after.where(~bad, 0 if nonfinite == "zero" else math.nan)
        pair = jnp.stack([verdict.norms.to_float(), after.to_float()]).reshape(
            2, *(over.shape or (1,))
        )
        split = ((), verdict.groups.mesh_axes) + ((),) * (pair.ndim - 2)
        norms.append(Leaf(pair, split))
        flags.append(Leaf(jnp.stack([over, bad]).reshape(pair.shape) * 1.0, split))
    before, after_all = _combine(norms, ord)
    over_count, bad_count = _combine(flags, 1.0)
    group_count = sum(leaf.size for leaf in flags) // 2
    return Figures(before, after_all, over_count / max(group_count, 1), bad_count > 0)


def _combine(pairs: list[Leaf], ord: float) -> jax.Array:
    """The norm of the first rows of `pairs`, and that of the second rows."""
    if [leaf.size for leaf in pairs] == [2] and not _shards.union(pairs[0].split):
        return pairs[0].value.ravel()
    return together(pairs, start=1).norms(ord).to_float()
