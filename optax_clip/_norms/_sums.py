"""Sums of powers of one device's values, which survive overflow.

Each sum comes twice: plain, and over values scaled down by a fixed power of two.
The scaled one is read only where the plain one overflowed, and the values that it
loses to underflow are negligible there. Unlike a scale taken from the largest value,
a fixed one needs no agreement between devices: both sums travel in one all-reduce.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip._norms._backend import (
    Method,
    max_exponent,
    paired,
    prefers_stacking,
    presum_axis,
)
from optax_clip._norms._extended import ExtendedFloat, power_of_two
from optax_clip._tree._flat import Axes
from optax_clip._tree._leaves import Leaf, upcast


def _shift(dtype: Any) -> Any:
    # 88 for float32: room for 2**47 squares of the largest value.
    return max_exponent(dtype) * 11 // 16


def overflow_scale(dtype: Any) -> jax.Array:
    return power_of_two(jnp.int32(-_shift(dtype)), dtype)


def _powers(value: jax.Array, scale: jax.Array | None, ord: float) -> jax.Array:
    parts = [value.real, value.imag] if jnp.iscomplexobj(value) else [value]
    if scale is not None:
        parts = [part * scale for part in parts]
    if ord == 2:
        # For a constant value, XLA may regroup a scaled `x * x` into `inf * 0`.
        squares = (x * x if scale is None else abs(x * abs(x)) for x in parts)
        return functools.reduce(jnp.add, squares)
    size = jnp.abs(jax.lax.complex(*parts) if len(parts) == 2 else parts[0])
    if ord != math.inf:
        return size if ord == 1 else size**ord
    # A maximum across devices may drop NaN. So NaN travels as inf, and in the scaled
    # maximum, where the largest float is free, inf travels as that.
    if scale is not None:
        size = jnp.minimum(size, jnp.finfo(size.dtype).max)
    return jnp.where(jnp.isnan(value), jnp.inf, size)


def stack(values: Sequence[jax.Array]) -> jax.Array:
    return jax.lax.concatenate([jax.lax.expand_dims(x, [0]) for x in values], 0)


def combine(parts: Sequence[jax.Array], ord: float) -> jax.Array:
    """Adds as a balanced tree, whose rounding error grows slowly."""
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    add = jnp.maximum if ord == math.inf else jnp.add
    return add(combine(parts[:half], ord), combine(parts[half:], ord))


@functools.partial(jax.jit, static_argnames=["axes", "ord", "dtype", "method"])
def reduce_alike(
    values: Sequence[jax.Array],
    scale: jax.Array | None,
    axes: Axes,
    ord: float,
    dtype: Any,
    method: Method,
) -> jax.Array:
    """The sum of `abs(value * scale) ** ord` over `axes` and `values`.

    For `inf`, the maximum. Combining the values first makes all of them one kernel.
    """

    def powers(value: jax.Array, scale: jax.Array | None) -> jax.Array:
        return _powers(upcast(value, dtype), scale, ord)

    if len(values) > 1 and prefers_stacking(method):
        values, axes = [stack(values)], (0, *(axis + 1 for axis in axes))
    over = None if len(axes) == values[0].ndim else axes
    terms = combine([method(powers, x, scale, over is None) for x in values], ord)
    return jnp.max(terms, over, initial=0) if ord == math.inf else jnp.sum(terms, over)


@jax.jit
def presums(leaves: Sequence[Leaf]) -> list[jax.Array | None]:
    """What `Leaf.presummed` holds for each leaf, where that is worthwhile."""
    scale = jax.lax.optimization_barrier(overflow_scale(jnp.float32))

    def presum(leaf: Leaf) -> jax.Array | None:
        axis = presum_axis(leaf.value, leaf.layer_axes)
        if axis is None:
            return None
        sums = reduce_alike([leaf.value], scale, (axis,), 2.0, jnp.float32, paired)
        # XLA would merge this sum into each that goes on from it.
        return jax.lax.optimization_barrier(jax.lax.expand_dims(sums, [axis]))

    return list(map(presum, leaves))


def root(total: jax.Array, ord: float) -> jax.Array:
    """`total ** (1 / ord)`, with a finite derivative at zero."""
    if ord in (1, math.inf):
        return total
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if ord == 2 else safe ** (1 / ord))


@functools.partial(jax.jit, static_argnames="ord")
def to_norm(sums: jax.Array, ord: float) -> ExtendedFloat:
    """The norm from the plain and the scaled sum."""
    plain, scaled = sums[0], sums[1]
    if ord == math.inf:
        scaled = jnp.where(jnp.isinf(scaled), jnp.nan, scaled)
        scaled = jnp.where(scaled == jnp.finfo(sums.dtype).max, jnp.inf, scaled)
    fits = jnp.isfinite(plain)
    shift = jnp.where(fits, 0, _shift(sums.dtype))
    return ExtendedFloat.of(root(jnp.where(fits, plain, scaled), ord), shift)
