"""Brings each group within its limit, and says what that did."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_clip._arguments import Nonfinite, unlimited
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import Groups, Joint, global_group
from optax_clip._norms._platforms import PerPlatform
from optax_clip._tree._leaves import upcast


class Comparison(NamedTuple):
    """Some groups, each with its norm and its limit."""

    groups: Groups
    norms: ExtendedFloat
    limits: ExtendedFloat
    is_bad: jax.Array
    """Whether the norm is not finite, or the limit is NaN."""
    is_over: jax.Array
    """Whether the norm is over the limit, and the group is not bad."""

    @classmethod
    def of(
        cls, groups: Groups, norms: ExtendedFloat, limits: ExtendedFloat
    ) -> "Comparison":
        is_bad = ~norms.is_finite | jnp.isnan(limits.mantissa)
        return cls(groups, norms, limits, is_bad, (norms > limits) & ~is_bad)

    def clipped_norms(self, nonfinite: Nonfinite) -> ExtendedFloat:
        after = self.limits.where(self.is_over, self.norms)
        return after.where(~self.is_bad, 0 if nonfinite == "zero" else math.nan)

    @jax.jit  # Without it, `jax_debug_nans` would see the NaN that is not selected.
    def factors(self) -> jax.Array:
        """The two factors of `multiply` for each group. A bad one's second is NaN."""
        first, second = clip_factor(self.norms, self.limits, self.is_over).factors()
        return jnp.stack([first, jnp.where(self.is_bad, jnp.nan, second)])


@jax.jit
def _product(limit: jax.Array, is_on: jax.Array, scale: ExtendedFloat) -> ExtendedFloat:
    finite = ExtendedFloat.of(jnp.where(is_on, limit, 1).astype(scale.dtype))
    return (finite * scale).or_unlimited(is_on).where(scale.is_finite, math.nan)


def compare(
    groups: Groups,
    limit: jax.Array,
    *,
    ord: float = 2.0,
    scale: ExtendedFloat | jax.Array | None = None,
    norms: ExtendedFloat | None = None,
) -> Comparison:
    """Compares the norms of `groups` with `limit * scale`, which cannot overflow."""
    norms = groups.measure(ord) if norms is None else norms
    if scale is None:
        limits = ExtendedFloat.of(limit)
    else:
        scale = scale if isinstance(scale, ExtendedFloat) else ExtendedFloat.of(scale)
        limits = _product(limit, limit != unlimited(limit.dtype), scale)
    return Comparison.of(groups, norms, limits.astype(norms.dtype))


def clip_factor(
    norms: ExtendedFloat, limits: ExtendedFloat, is_over: jax.Array
) -> ExtendedFloat:
    """`min(1, limits / norms)`, with a finite derivative everywhere."""
    # A limit of zero always applies, since a norm of zero may be an underflow.
    return limits.where(is_over | (limits.mantissa == 0), 1) / norms.where(is_over, 1)


@PerPlatform
def computed_once(value: jax.Array) -> jax.Array:
    """`value`, which XLA would otherwise compute in each kernel that reads it."""
    return jax.lax.optimization_barrier(value)


@PerPlatform
def for_one_leaf(value: jax.Array, factors: jax.Array) -> jax.Array:
    """`factors`, whose broadcast XLA must not materialise to share between leaves."""
    return factors


@PerPlatform
def to_bfloat16(value: jax.Array) -> jax.Array:
    return value.astype(jnp.bfloat16)


@functools.partial(jax.jit, static_argnames="nonfinite")
def multiply(
    value: jax.Array, factors: Iterable[jax.Array], nonfinite: Nonfinite = "propagate"
) -> jax.Array:
    """`value * factors[0] * factors[1]`, in the dtype of `value`.

    Plain multiplications fuse into the optimizer that follows, and 1 changes no bit.
    """
    first, second = factors
    x = upcast(value, first.dtype)
    if nonfinite == "zero":
        x, second = (jnp.where(jnp.isnan(second), 0, each) for each in (x, second))
    if jnp.iscomplexobj(x):
        scaled = jax.lax.complex(x.real * first * second, x.imag * first * second)
    else:
        scaled = x * first * second
    if value.dtype == jnp.bfloat16:
        return to_bfloat16(scaled.astype(jnp.float32))
    return scaled.astype(value.dtype)


@functools.partial(jax.jit, static_argnames="nonfinite")
def _rescale(comparison: Comparison, nonfinite: Nonfinite) -> list[jax.Array]:
    groups, factors = comparison.groups, comparison.factors()
    if isinstance(groups, Joint):
        pieces: Sequence[Any] = [tuple(computed_once(factors))] * len(groups.leaves)
    else:
        pieces = groups.per_leaf(factors)
    return [
        multiply(leaf.value, piece, nonfinite)
        for leaf, piece in zip(groups.leaves, pieces, strict=True)
    ]


def rescale(
    comparisons: Sequence[Comparison], nonfinite: Nonfinite
) -> dict[int, jax.Array]:
    """The clipped value of each leaf, by its position in the tree."""
    return {
        leaf.position: value
        for each in comparisons
        for leaf, value in zip(
            each.groups.leaves, _rescale(each, nonfinite), strict=True
        )
    }


def kept_share(before: jax.Array, after: jax.Array) -> jax.Array:
    """The norm after clipping over the norm before. A norm of zero loses nothing."""
    return jnp.where(before == 0, 1, after / jnp.where(before == 0, 1, before))


class Summary(NamedTuple):
    """What one step of a clipper did."""

    norm: jax.Array
    clipped_norm: jax.Array
    clipped_fraction: jax.Array
    is_nonfinite: jax.Array

    @classmethod
    def of_nothing(cls) -> "Summary":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()), jnp.bool(False))


@functools.partial(jax.jit, static_argnames=["ord", "nonfinite"])
def summarize(
    comparisons: Sequence[Comparison], ord: float, nonfinite: Nonfinite
) -> Summary:
    """The summary follows from the norms, with no pass over the tree."""
    if not any(each.norms.mantissa.size != 0 for each in comparisons):
        return Summary.of_nothing()
    norms, flags = [], []
    for each in jax.lax.stop_gradient(comparisons):
        over, bad, after = each.is_over, each.is_bad, each.clipped_norms(nonfinite)
        if isinstance(each.groups, Joint):
            share = over.astype(after.dtype)
            return Summary(each.norms.to_float(), after.to_float(), share, bad)
        split = ((), each.groups.mesh_axes) + ((),) * (over.ndim - 1)
        # The leaf's path and spec prevent stacking with norms of another sharding.
        as_leaf = functools.partial(
            dataclasses.replace, each.groups.leaves[0], split=split
        )
        # Without the barrier, XLA would materialise each row of these stacks in floats.
        before, clipped, over, bad = jax.lax.optimization_barrier(
            (each.norms.to_float(), after.to_float(), over, bad)
        )
        norms.append(as_leaf(value=jnp.stack([before, clipped])))
        flags.append(as_leaf(value=jnp.stack([over, bad]).astype(after.dtype)))
    sizes = global_group(norms, start=1)
    before, after_all = sizes.measure(ord).to_float()
    over_count, bad_count = global_group(flags, start=1).total(1.0)
    count = jnp.asarray(sum(leaf.size for leaf in flags) // 2, over_count.dtype)
    return Summary(before, after_all, over_count / jnp.maximum(count, 1), bad_count > 0)
