"""Sums of powers of one device's values, which survive overflow.

Each sum comes twice: plain, and over values scaled down by a fixed power of two.
The scaled sum is read only where the plain one overflowed, and the values that it
loses to underflow are negligible there. Unlike a scale taken from the largest value,
a fixed one needs no agreement between devices, so both sums share one all-reduce.

Every norm of a leaf starts with the same operations, whichever transformation asks for
it. XLA's common subexpression elimination (CSE) then reads the leaf only once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip._norms._extended import ExtendedFloat, max_exponent, power_of_two
from optax_clip._norms._platforms import PerPlatform
from optax_clip._tree._flat import Axes
from optax_clip._tree._leaves import upcast, without

Pack = Callable[[list[jax.Array]], jax.Array]
"""Joins the sums of several values into one array."""


def is_small(value: jax.Array) -> bool:
    """Whether copying `value` next to others costs less than a kernel of its own."""
    return not jax.export.is_symbolic_dim(value.size) and value.size < 4096


def is_large(value: jax.Array) -> bool:
    return not (jax.export.is_symbolic_dim(value.size) or is_small(value))


def stack(values: Sequence[jax.Array]) -> jax.Array:
    return jax.lax.concatenate([jax.lax.expand_dims(x, [0]) for x in values], 0)


def input_axis(value: jax.Array) -> int:
    """The longest axis before the last, which a layer or a unit most likely spans."""
    return max(range(value.ndim - 1), key=value.shape.__getitem__)


def _shift(dtype: Any) -> Any:
    # This is 88 for float32, which leaves room for 2**47 squares of the largest value.
    return max_exponent(dtype) * 11 // 16


def overflow_scale(dtype: Any) -> jax.Array:
    # Without the barrier, XLA may square the constant first, which underflows to zero.
    return jax.lax.optimization_barrier(power_of_two(jnp.int32(-_shift(dtype)), dtype))


def powers(value: jax.Array, scale: Any, ord: float, dtype: Any) -> jax.Array:
    """`abs(value * scale) ** ord` in `dtype`. A `scale` of `None` stands for 1."""
    value = upcast(value, dtype)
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
    # `pmax` may drop NaN, so NaN is encoded as inf. In the scaled maximum, a true inf
    # is encoded as the largest float, which no scaled value reaches.
    if scale is not None:
        size = jnp.minimum(size, jnp.finfo(size.dtype).max)
    return jnp.where(jnp.isnan(value), jnp.inf, size)


def reduce(terms: jax.Array, axes: Axes, ord: float) -> jax.Array:
    return jnp.max(terms, axes, initial=0) if ord == math.inf else jnp.sum(terms, axes)


@PerPlatform
def sum_all(terms: jax.Array) -> jax.Array:
    """The sum of all `terms`, whose error does not grow with their number of axes."""
    return jnp.sum(terms)


@functools.partial(jax.jit, static_argnames=["axes", "ord", "dtype"])
def leaf_sum(
    value: jax.Array, scale: Any, axes: Axes, ord: float, dtype: Any
) -> jax.Array:
    """The sum of `powers` over `axes`, or for an `ord` of inf their maximum."""
    terms = powers(value, scale, ord, dtype)
    if is_large(value) and value.ndim > 2:
        # The norm of a stack and those of its layers can share the sum of each matrix.
        matrix = input_axis(value), value.ndim - 1
        if {*matrix} <= {*axes}:
            # Without the barrier, XLA would merge the two reductions.
            terms = jax.lax.optimization_barrier(reduce(terms, matrix, ord))
            others = without(range(value.ndim), matrix)
            axes = tuple(i for i, axis in enumerate(others) if axis in axes)
    return reduce(terms, axes, ord)


@PerPlatform
def local_sums(
    alike: Sequence[Sequence[jax.Array]],
    scale: jax.Array,
    *,
    axes: Sequence[Axes],
    ord: float,
    pack: Pack,
) -> jax.Array:
    """The packed plain sums of all values, stacked on the packed scaled ones.

    The values come in lists that have one shape, one sharding and one entry in `axes`.
    """
    pairs = [(x, a) for values, a in zip(alike, axes, strict=True) for x in values]

    def sums(factor: jax.Array | None) -> jax.Array:
        return pack([leaf_sum(x, factor, a, ord, scale.dtype) for x, a in pairs])

    return jnp.stack([sums(None), sums(scale)])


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
