"""All that is tuned for one backend.

XLA's CPU backend fuses across optimization barriers, but it never repeats a division.
So dividing by a 1 that it cannot see is what makes it compute a value once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# From this size on, XLA's CPU backend reduces with a ready-made kernel.
_LARGE = 4096
# Sums along an axis of this length are few, beside the values.
_LONG = 64
MOST_JOINED = 1024
"""The time to compile a concatenation grows faster than its number of operands."""

_Powers = Callable[[jax.Array, Any], jax.Array]
Method = Callable[[_Powers, jax.Array, Any, bool], jax.Array]
"""Makes the terms of a sum from a leaf, a scale, and whether all axes are summed."""


def is_small(value: jax.Array) -> bool:
    """Whether copying `value` next to others costs less than a kernel of its own."""
    return not jax.export.is_symbolic_dim(value.size) and value.size < _LARGE


def has_bulky_norms(value: jax.Array, axes: Sequence[int]) -> bool:
    """Whether copying a leaf's norms next to others is like copying the leaf."""
    if jax.export.is_symbolic_dim(value.size):
        return False
    return value.size > 2**18 and math.prod(value.shape[axis] for axis in axes) < _LONG


def may_be_transposed(value: jax.Array) -> bool:
    """The backward pass leaves the gradients of attention's projections so."""
    return value.ndim == 3 and not is_small(value)


def presum_axis(value: jax.Array, axes: Sequence[int]) -> int | None:
    """The one of `axes` that units most likely span: the longest before the last."""
    if jax.export.is_symbolic_dim(value.size) or is_small(value):
        return None
    long = [a for a in axes if a < value.ndim - 1 and value.shape[a] >= _LONG]
    return max(long, key=value.shape.__getitem__, default=None)


def max_exponent(dtype: Any) -> Any:
    """The least power of two that `dtype` cannot hold."""
    single, own = (jnp.finfo(each).maxexp for each in (jnp.float32, dtype))
    if own == single:
        return own
    # A TPU's float64 is a pair of float32s, and has their range.
    return jax.lax.platform_dependent(
        tpu=lambda: jnp.int32(single), default=lambda: jnp.int32(own)
    )


def directly(powers: _Powers, value: jax.Array, scale: Any, _: bool) -> jax.Array:
    return powers(value, scale)


def _cap(dtype: Any) -> float:
    """A term of which no sum overflows, and beside which no underflow matters."""
    return 2.0 ** (jnp.finfo(dtype).maxexp * 3 // 4)


def paired(powers: _Powers, value: jax.Array, scale: Any, _: bool) -> jax.Array:
    # As one complex sum, the two share every kernel. As two sums of columns, a GPU
    # would store the terms of the scaled one. XLA makes the sum of a broadcast a
    # complex product, in which an inf in one half would spoil the other: hence the cap.
    plain = jnp.minimum(powers(value, None), _cap(scale.dtype))
    return jax.lax.complex(plain, powers(value, scale))


def _isolated(powers: _Powers, value: jax.Array, scale: Any, _: bool) -> jax.Array:
    # A CPU would store what it can share: the upcast with the rescale, and the
    # broadcast scale with other leaves.
    if scale is not None or jnp.finfo(value.dtype).bits < 32:
        value, scale = jax.lax.optimization_barrier((value, scale))
    return powers(value, scale)


def _flattened(powers: _Powers, value: jax.Array, scale: Any, whole: bool) -> jax.Array:
    # A gradient that the backward pass left transposed is then copied once, not once
    # for each sum. On a TPU, flattening is itself a copy.
    return _isolated(powers, value.ravel() if whole else value, scale, whole)


def _as_laid_out(
    powers: _Powers, value: jax.Array, scale: Any, whole: bool
) -> jax.Array:
    # A barrier would copy a transposed gradient. Here the scale becomes the leaf's own
    # by depending on one value, in a way that changes no sum.
    if jnp.finfo(value.dtype).bits < 32:
        return _isolated(powers, value, scale, whole)
    if scale is not None:
        corner = value[(slice(1),) * value.ndim]
        scale = jnp.where(jnp.isnan(corner).any(), jnp.nan, scale)
    return powers(value, scale)


def prefers_stacking(method: Method) -> bool:
    """A CPU compiles a copy of many leaves faster than a sum that reads them all."""
    return method in (_isolated, _flattened, _as_laid_out)


def plain_and_scaled(
    reduce: Callable[[Any, Method], jax.Array],
    scale: jax.Array,
    ord: float,
    *,
    is_local: bool,
    has_columns: bool,
    may_be_transposed: bool,
) -> jax.Array:
    """Stacks what `reduce` gives without `scale` and with it."""

    def separately(scale: jax.Array) -> jax.Array:
        return jnp.stack([reduce(each, directly) for each in (None, scale)])

    def together(scale: jax.Array) -> jax.Array:
        sums = reduce(scale, paired)
        plain = jnp.where(sums.real < _cap(scale.dtype), sums.real, jnp.inf)
        return jnp.stack([plain, sums.imag])

    # A CPU takes a second pass for the second sum, but branches for free. On a mesh
    # the branch would hold a second all-reduce, and it would copy what is transposed.
    def on_cpu(scale: jax.Array) -> jax.Array:
        if may_be_transposed or not is_local:
            method = _as_laid_out if is_local else _isolated
            one = _hidden_one(scale.dtype)
            return jnp.stack([reduce(each, method) / one for each in (None, scale)])
        plain = reduce(None, _flattened)
        scaled = jax.lax.cond(
            jnp.isfinite(plain).all(),
            lambda scale: plain * scale * scale if ord == 2 else plain * scale,
            lambda scale: reduce(scale, _flattened),
            scale,
        )
        return jnp.stack([plain, scaled])

    # Complex sums share no all-reduce with real ones, and on a TPU none at all.
    pairs = ord != math.inf and (has_columns or is_local)
    on_gpus = dict.fromkeys(("cuda", "rocm") * pairs, together)
    # XLA may fold the square of a constant scale, to zero.
    scale = jax.lax.optimization_barrier(scale)
    return jax.lax.platform_dependent(scale, cpu=on_cpu, **on_gpus, default=separately)


def _hidden_one(dtype: Any) -> jax.Array:
    return jax.lax.optimization_barrier(jnp.ones((), dtype))


@functools.partial(jax.jit, static_argnames="size", inline=True)
def _next_piece(
    rows: jax.Array, offset: jax.Array, size: int, ones: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """`size` columns from `offset` on, and the offset after them, each stored."""
    piece = jax.lax.dynamic_slice_in_dim(rows, offset, size, axis=1)
    return jax.lax.div(piece, ones[0]), jax.lax.div(offset + size, ones[1])


def split(rows: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """`lax.split` along axis 1."""

    def on_cpu(rows: jax.Array) -> list[jax.Array]:
        # Each slice at a constant offset would be a kernel to compile. At offsets that
        # XLA cannot see, all slices of one size share a kernel.
        ones = _hidden_one(rows.dtype), _hidden_one(jnp.uint32)
        rows = jax.lax.div(jax.lax.optimization_barrier(rows), ones[0])
        offset, pieces = jnp.uint32(0), []
        for size in sizes:
            piece, offset = _next_piece(rows, offset, size, ones)
            pieces.append(piece)
        return pieces

    def elsewhere(rows: jax.Array) -> list[jax.Array]:
        return list(jax.lax.split(rows, sizes, axis=1))

    return jax.lax.platform_dependent(rows, cpu=on_cpu, default=elsewhere)


def computed_once(value: jax.Array) -> jax.Array:
    """`value`, which XLA would otherwise compute in each kernel that reads it."""
    return jax.lax.platform_dependent(
        jax.lax.optimization_barrier(value),
        cpu=lambda value: value / _hidden_one(value.dtype),
        default=lambda value: value,
    )


@jax.jit
def unshared_zero() -> jax.Array:
    """A plain 0 would share, and store, the zeros in which `scan` sums a gradient."""
    # A CPU's code generator aborts on the broadcast of a hidden bfloat16.
    return jax.lax.platform_dependent(
        cpu=lambda: 0.0, default=lambda: jax.lax.optimization_barrier(0.0)
    )


def for_one_leaf(value: jax.Array, factors: jax.Array) -> jax.Array:
    """`factors`, whose broadcast a CPU would store for all leaves of one shape."""
    return jax.lax.platform_dependent(
        value,
        factors,
        cpu=lambda *both: jax.lax.optimization_barrier(both)[1],
        default=lambda value, factors: factors,
    )


@jax.custom_jvp
def to_bfloat16(value: jax.Array) -> jax.Array:
    """`astype` from float32, whose result a CPU would store rather than fuse."""

    def on_cpu(value: jax.Array) -> jax.Array:
        rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=7)
        upper_half = (rounded.view(jnp.uint32) >> 16).astype(jnp.uint16)
        return upper_half.view(jnp.bfloat16)

    return jax.lax.platform_dependent(
        value, cpu=on_cpu, default=lambda value: value.astype(jnp.bfloat16)
    )


to_bfloat16.defjvps(lambda tangent, *_: tangent.astype(jnp.bfloat16))
