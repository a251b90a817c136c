"""All the tuning for XLA:CPU. Deleting this file changes only speed and rounding.

XLA:CPU fuses across optimization barriers, but it never duplicates a division. So this
file divides by an opaque 1 where it wants a value to be materialised once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip._norms import _groups, _rescale, _sums
from optax_clip._tree import _shards
from optax_clip._tree._flat import Axes

# With fewer values, a second pass costs less than compiling a branch.
_WORTH_A_BRANCH = 2**17
# Each opaque offset is a fusion to compile, so blocks of this many slices share theirs.
_BLOCK = 16


def _opaque_one(dtype: Any) -> jax.Array:
    return jax.lax.optimization_barrier(jnp.ones((), dtype))


def _sum_axis_by_axis(terms: jax.Array, axes: Axes) -> jax.Array:
    """XLA:CPU adds blocks of 32 per axis in sequence: 2**20 terms for four axes."""
    for axis in sorted(axes, reverse=True):
        # Without the barrier, XLA would merge the reductions.
        terms = jax.lax.optimization_barrier(jnp.sum(terms, axis))
    return terms


@_sums.sum_all.register("cpu")
def _sum_all(terms: jax.Array) -> jax.Array:
    if _shards.is_local(terms):
        # One long axis is summed as a tree, and the barrier keeps it one.
        return jnp.sum(jax.lax.optimization_barrier(terms.ravel()))
    return _sum_axis_by_axis(terms, tuple(range(terms.ndim)))


@functools.partial(jax.jit, static_argnames=["axes", "ord", "dtype", "may_copy"])
def _leaf_sum(
    value: jax.Array, scale: Any, axes: Axes, ord: float, dtype: Any, may_copy: bool
) -> jax.Array:
    kept, is_upcast = value.ndim - len(axes), jnp.finfo(value.dtype).bits < 32
    is_whole = kept == 0 or (len(axes) > 1 and axes[0] == kept)
    is_flattened = is_whole and may_copy and _shards.is_local(value)
    if is_flattened:
        # XLA:CPU sums one long axis as a tree, and copies a transposed gradient once.
        value, axes = jax.lax.collapse(value, kept), (kept,)
    # XLA:CPU would materialise what it can share: the upcast with the rescaling, the
    # broadcast scale with other leaves, and the squares with the sums of AGC's units.
    if is_flattened or is_upcast or (scale is not None and may_copy):
        value, scale = jax.lax.optimization_barrier((value, scale))
    elif scale is not None:
        # A fake data dependency does the same as the barrier, with no copy.
        corner = value[(slice(1),) * value.ndim]
        scale = jnp.where(jnp.isnan(corner).any(), jnp.nan, scale)
    elif is_whole and ord == 2:
        scale = 1.0  # `powers` squares a scaled value with other operations.
    terms = _sums.powers(value, scale, ord, dtype)
    if is_whole and len(axes) > 2 and ord != math.inf and _sums.is_large(value):
        return _sum_axis_by_axis(terms, axes)
    return _sums.reduce(terms, axes, ord)


@_sums.local_sums.register("cpu")
def _local_sums(
    alike: Sequence[Sequence[jax.Array]],
    scale: jax.Array,
    *,
    axes: Sequence[Axes],
    ord: float,
    pack: _sums.Pack,
) -> jax.Array:
    """Each sum is a pass of its own here, so a branch spares the scaled one."""
    pairs = [(x, a) for values, a in zip(alike, axes, strict=True) for x in values]
    values, dtype = [x for x, _ in pairs], scale.dtype
    is_local = all(map(_shards.is_local, values))
    # The backward pass leaves the gradients of attention's projections transposed, and
    # a branch would copy them. On a mesh, it would hold a second all-reduce.
    is_transposed = any(x.ndim == len(a) == 3 and _sums.is_large(x) for x, a in pairs)
    may_copy = not (is_local and is_transposed)

    def sums(factor: jax.Array | None) -> jax.Array:
        return pack([_leaf_sum(x, factor, a, ord, dtype, may_copy) for x, a in pairs])

    plain = sums(None)
    size = sum(x.size for x in values)
    is_cheap = not jax.export.is_symbolic_dim(size) and size < _WORTH_A_BRANCH
    if is_cheap or is_transposed or not is_local:
        return jnp.stack([plain, sums(scale)]) / _opaque_one(dtype)

    def derived(scale: jax.Array) -> jax.Array:
        return plain * scale * scale if ord == 2 else plain * scale

    scaled = jax.lax.cond(jnp.isfinite(plain).all(), derived, sums, scale)
    return jnp.stack([plain, scaled])


@functools.partial(jax.jit, static_argnames="size", inline=True)
def _piece(
    rows: jax.Array, base: jax.Array, offset: jax.Array, size: int, one: jax.Array
) -> jax.Array:
    return jax.lax.div(jax.lax.dynamic_slice_in_dim(rows, base + offset, size, 1), one)


@_groups.split_columns.register("cpu")
def _split_columns(rows: jax.Array, *, sizes: Sequence[int]) -> list[jax.Array]:
    # Each slice at a constant offset would be a kernel to compile. At opaque offsets,
    # all slices of one size share a kernel.
    one, integer_one = _opaque_one(rows.dtype), _opaque_one(jnp.uint32)
    rows = jax.lax.div(jax.lax.optimization_barrier(rows), one)
    base, pieces = jnp.uint32(0), []
    offsets = {0: base}
    for first in range(0, len(sizes), _BLOCK):
        start = 0
        for size in sizes[first : first + _BLOCK]:
            pieces.append(_piece(rows, base, offsets[start], size, one))
            if start + size not in offsets:
                offsets[start + size] = jax.lax.div(offsets[start] + size, integer_one)
            start += size
        base = jax.lax.div(base + offsets[start], integer_one)
    return pieces


@_rescale.computed_once.register("cpu")
def _computed_once(value: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier(value) / _opaque_one(value.dtype)


@_rescale.for_one_leaf.register("cpu")
def _for_one_leaf(value: jax.Array, factors: jax.Array) -> jax.Array:
    return jax.lax.optimization_barrier((value, factors))[1]


@_rescale.to_bfloat16.register("cpu")
@jax.custom_jvp
def _to_bfloat16(value: jax.Array) -> jax.Array:
    # XLA:CPU fuses these operations into the optimizer, but materialises a conversion.
    rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
    upper_half = (rounded.view(jnp.uint32) >> 16).astype(jnp.uint16)
    return upper_half.view(jnp.bfloat16)


_to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16))
