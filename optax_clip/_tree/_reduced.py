"""Takes the `reduced` mark off an Explicit sharding, and puts it back.

A reduced array is a replicated one whose cotangent is unreduced, so neither step moves
data. Few of JAX's operations accept the mark.
"""

from typing import Any

import jax


def _reduced_axes(value: Any) -> frozenset[Any]:
    if not isinstance(value, jax.Array):
        return frozenset()
    return jax.typeof(value).sharding.spec.reduced


def _marked(value: jax.Array, axes: frozenset[Any]) -> jax.Array:
    sharding = jax.typeof(value).sharding
    spec = sharding.spec.update(reduced=axes)
    return jax.sharding.reshard(value, sharding.update(spec=spec))


def without_reduced(value: Any) -> Any:
    return _marked(value, frozenset()) if _reduced_axes(value) else value


def reduced_like(original: Any, value: Any) -> Any:
    """`value`, with the mark of `original` if it has the same dtype."""
    axes = _reduced_axes(original)
    is_alike = axes and isinstance(value, jax.Array) and value.dtype == original.dtype
    return _marked(value, axes) if is_alike else value
