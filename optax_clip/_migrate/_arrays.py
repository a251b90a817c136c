"""Gives a saved value the dtype and the devices of the leaf that it replaces."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip import _compat


def _is_exact(value: Any, dtype: Any) -> bool:
    if not all(jnp.issubdtype(each, jnp.number) for each in (value.dtype, dtype)):
        return False
    with np.errstate(all="ignore"):
        back = value.astype(dtype).astype(value.dtype)
    return bool(((back == value) | ((back != back) & (value != value))).all())


def _as_array(value: Any, dtype: Any) -> Any:
    if type(value) is float and jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(value, dtype)  # As JAX would read it.
    return value if isinstance(value, jax.Array) else np.asarray(value)


def misfit(value: Any, like: Any) -> str | None:
    """Why `value` cannot stand for `like`, if it cannot."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return "is abstract"
    if np.shape(value) != np.shape(like):
        return f"has shape {np.shape(value)}, but `fresh` has {np.shape(like)}"
    if hasattr(like, "dtype"):
        value = _as_array(value, like.dtype)
        if value.dtype != like.dtype and not _is_exact(value, like.dtype):
            return f"is {value.dtype}, and would change as {like.dtype}"
    return None


def _is_committed(array: jax.Array) -> bool:
    return not isinstance(array, jax.core.Tracer) and array.committed


def sharding_of(leaf: Any) -> jax.sharding.Sharding | None:
    """Where `leaf` was put. JAX is free to move an array that is not committed."""
    if isinstance(leaf, jax.Array) and not _is_committed(leaf):
        return None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = _compat.concrete_mesh()  # `jax.eval_shape` names no devices.
        return None if mesh is None else jax.NamedSharding(mesh, leaf.sharding.spec)
    return sharding


def _is_at(value: Any, sharding: jax.sharding.Sharding) -> bool:
    return (
        isinstance(value, jax.Array)
        and not isinstance(value, jax.core.Tracer)
        and value.sharding.is_equivalent_to(sharding, value.ndim)
        and getattr(value.sharding, "mesh", None) == getattr(sharding, "mesh", None)
    )


def convert(value: Any, like: Any, devices: set[Any]) -> Any:
    """`value` in the form of `like`, a leaf of a state committed to `devices`."""
    if not hasattr(like, "dtype"):  # Such as the `step=0` of a new `TrainState`.
        return value
    value = _as_array(value, like.dtype)
    if value.dtype != like.dtype:
        value = value.astype(like.dtype)
    if sharding := sharding_of(like):
        return value if _is_at(value, sharding) else jax.device_put(value, sharding)
    if not isinstance(value, jax.Array):
        return value if isinstance(like, np.ndarray | np.generic) else jnp.array(value)
    if not (_is_committed(value) and value.is_fully_replicated):
        return value
    # `jax.jit` refuses a count that is tied to other devices than the moments are.
    held = value.sharding.device_set
    wanted = like.sharding.device_set if isinstance(like, jax.Array) else held
    if held == wanted and devices in (set(), held):
        return value
    return jax.device_put(jax.device_get(value))
