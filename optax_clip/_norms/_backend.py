"""All that is tuned for one backend.

XLA's CPU backend fuses across optimization barriers, but it never repeats a division.
So dividing by a 1 that it cannot see is what makes it compute a value once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# From this size on, XLA's CPU backend reduces with a ready-made kernel.
_LARGE = 4096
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
    return value.size > 2**18 and math.prod(value.shape[axis] for axis in axes) < 64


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


def _paired(powers: _Powers, value: jax.Array, scale: Any, _: bool) -> jax.Array:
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


def prefers_stacking(method: Method) -> bool:
    """A CPU compiles a copy of many leaves faster than a sum that reads them all."""
    return method in (_isolated, _flattened)


def plain_and_scaled(
    reduce: Callable[[Any, Method], jax.Array],
    scale: jax.Array,
    ord: float,
    *,
    is_local: bool,
    has_units: bool,
) -> jax.Array:
    """Stacks what `reduce` gives without `scale` and with it."""

    def separately(scale: jax.Array) -> jax.Array:
        return jnp.stack([reduce(each, directly) for each in (None, scale)])

    def paired(scale: jax.Array) -> jax.Array:
        sums = reduce(scale, _paired)
        plain = jnp.where(sums.real < _cap(scale.dtype), sums.real, jnp.inf)
        return jnp.stack([plain, sums.imag])

    # A CPU takes a second pass for the second sum, but branches for free. On a mesh
    # the branch would hold a second all-reduce.
    def on_cpu(scale: jax.Array) -> jax.Array:
        if not is_local:
            one = _hidden_one(scale.dtype)
            return jnp.stack([reduce(each, _isolated) / one for each in (None, scale)])
        plain = reduce(None, _flattened)
        scaled = jax.lax.cond(
            jnp.isfinite(plain).all(),
            lambda scale: plain * scale * scale if ord == 2 else plain * scale,
            lambda scale: reduce(scale, _flattened),
            scale,
        )
        return jnp.stack([plain, scaled])

    # Complex sums share no all-reduce with real ones, and on a TPU none at all.
    pairs = ord != math.inf and (has_units or is_local)
    on_gpus = dict.fromkeys(("cuda", "rocm") * pairs, paired)
    # XLA may fold the square of a constant scale, to zero.
    scale = jax.lax.optimization_barrier(scale)
    return jax.lax.platform_dependent(scale, cpu=on_cpu, **on_gpus, default=separately)


def _hidden_one(dtype: Any) -> jax.Array:
    return jax.lax.optimization_barrier(jnp.ones((), dtype))


def _split_at_hidden_offsets(array: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """`lax.split` with one kernel to compile for each size, not for each piece."""
    offset, one, pieces = jnp.uint32(0), _hidden_one(jnp.uint32), []
    for size in sizes:
        pieces.append(jax.lax.dynamic_slice_in_dim(array, offset, size))
        offset = jax.lax.div(offset + size, one)
    return pieces


def distribute(
    per_leaf: Callable[..., list[jax.Array]], factors: jax.Array, *, is_shared: bool
) -> list[jax.Array]:
    """Each leaf's factors, computed once and not in every kernel that reads them."""

    def on_cpu(factors: jax.Array) -> list[jax.Array]:
        one = _hidden_one(factors.dtype)
        cut = jax.vmap(lambda row: per_leaf(row, _split_at_hidden_offsets))
        pieces = cut(jax.lax.optimization_barrier(factors) / one)
        return pieces if is_shared else [piece / one for piece in pieces]

    def elsewhere(factors: jax.Array) -> list[jax.Array]:
        # A GPU would compute a shared factor in many kernels. It hands out the others
        # in fewer kernels if it can see where they come from.
        shown = jax.lax.optimization_barrier(factors) if is_shared else factors
        return jax.vmap(per_leaf)(shown)

    return jax.lax.platform_dependent(factors, cpu=on_cpu, default=elsewhere)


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
