"""Non-negative floats with an integer exponent, which cannot overflow.

The norm of finite float32 values can exceed float32, and the factor that clips them
can be subnormal, which XLA flushes to zero. Norms, limits and factors are therefore
held as `mantissa * 2**exponent`, with a float's precision and any range.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._norms._backend import max_exponent

_BEYOND_ANY_FLOAT = 2**16


def _clamp(least: Any, exponent: jax.Array, most: Any) -> jax.Array:
    return jnp.minimum(jnp.maximum(exponent, least), most)


def power_of_two(exponent: jax.Array, dtype: Any) -> jax.Array:
    """Exactly `2**exponent`, which `exp2` is not. Zero below the normal range."""
    info = jnp.finfo(dtype)
    bias = info.maxexp - 1
    biased = _clamp(0, exponent + bias, 2 * bias).astype(f"int{info.bits}")
    return jax.lax.bitcast_convert_type(biased << info.nmant, dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExtendedFloat:
    """An array of numbers. The mantissa is 0, in [1, 4), inf or NaN."""

    mantissa: jax.Array
    exponent: jax.Array

    @staticmethod
    @jax.jit
    def of(value: jax.Array, shift: Any = 0) -> "ExtendedFloat":
        """`abs(value) * 2**shift`."""
        info = jnp.finfo(value.dtype)
        value = jnp.abs(value)
        bits = jax.lax.bitcast_convert_type(value, f"int{info.bits}")
        exponent = (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 1)
        exponent = _clamp(info.minexp, exponent, -info.minexp)
        exponent *= (value != 0).astype(
            jnp.int32
        )  # Or the derivative at zero overflows.
        mantissa = value * power_of_two(-exponent, value.dtype)
        return ExtendedFloat(mantissa, exponent + shift)

    def __mul__(self, other: "ExtendedFloat") -> "ExtendedFloat":
        return self.of(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __truediv__(self, other: "ExtendedFloat") -> "ExtendedFloat":
        return self.of(self.mantissa / other.mantissa, self.exponent - other.exponent)

    def __gt__(self, other: "ExtendedFloat") -> jax.Array:
        gap = _clamp(-2, self.exponent - other.exponent, 2)
        return self.mantissa * power_of_two(gap, self.dtype) > other.mantissa

    @property
    def dtype(self) -> Any:
        return self.mantissa.dtype

    @property
    def is_finite(self) -> jax.Array:
        return jnp.isfinite(self.mantissa)

    def astype(self, dtype: Any) -> "ExtendedFloat":
        return ExtendedFloat(self.mantissa.astype(dtype), self.exponent)

    def where(
        self,
        condition: jax.Array,
        otherwise: "ExtendedFloat | float",
        exponent: int = 0,
    ) -> "ExtendedFloat":
        """This where `condition` holds. A bare `otherwise` is a mantissa."""
        if not isinstance(otherwise, ExtendedFloat):
            scalars: Any = np.asarray(otherwise, self.dtype), np.int32(exponent)
            otherwise = ExtendedFloat(*scalars)
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), self, otherwise)

    def or_unlimited(self, condition: jax.Array) -> "ExtendedFloat":
        """This where `condition` holds, and elsewhere more than any norm."""
        return self.where(condition, 1, _BEYOND_ANY_FLOAT)

    def above_zero(self) -> "ExtendedFloat":
        """This, with zero replaced by a number too small for any float."""
        return self.where(self.mantissa != 0, 1, -_BEYOND_ANY_FLOAT)

    def factors(self) -> tuple[jax.Array, jax.Array]:
        """Two floats whose product is this: a power of two, then the rest.

        In this order a value and its derivatives stay in range while it is scaled down.
        """
        beyond = max_exponent(self.dtype)
        # Zero may have any exponent, and must not scale a value up to inf first.
        most = (beyond - 1) * (self.mantissa != 0).astype(jnp.int32)
        first = _clamp(
            2 - beyond, self.exponent + (self.exponent < 0).astype(jnp.int32), most
        )
        rest = self.mantissa * power_of_two(self.exponent - first, self.dtype)
        return power_of_two(first, self.dtype), rest

    @jax.jit
    def to_float(self) -> jax.Array:
        first, second = self.factors()
        return jnp.where(self.is_finite, first * second, self.mantissa)

    @jax.jit
    def saturated(self) -> jax.Array:
        """As a float, which is finite wherever this is."""
        finite = jnp.minimum(self.to_float(), jnp.finfo(self.dtype).max)
        return jnp.where(self.is_finite, finite, self.mantissa)
