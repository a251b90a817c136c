"""Carries an optimizer's state over to the same optimizer with other clippers."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip import _compat
from optax_clip._migrate._clippers import DEVICE_REMEDY, carry
from optax_clip._migrate._matching import Match, Pair, read, spell

_MOST_LISTED = 10
_DTYPE_REMEDY = "Cast it in `saved`, or make `fresh` from weights of the saved dtype."


def _list(items: Iterable[object], separator: str = ", ") -> str:
    shown = list(items)
    if len(shown) > _MOST_LISTED:
        shown[_MOST_LISTED:] = [f"and {len(shown) - _MOST_LISTED} more"]
    return separator.join(map(str, shown))


def _as_array(value: Any, dtype: Any) -> Any:
    if type(value) is float and jnp.issubdtype(dtype, jnp.inexact):
        return np.asarray(value, dtype)  # As JAX would read it.
    return value if isinstance(value, jax.Array) else np.asarray(value)


def _is_exact(value: Any, dtype: Any) -> bool:
    if not all(jnp.issubdtype(each, jnp.number) for each in (value.dtype, dtype)):
        return False
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
        is_same = (cast.astype(value.dtype) == value) & ((cast < 0) == (value < 0))
    return bool((is_same | ((cast != cast) & (value != value))).all())


def _check(pairs: list[Pair], differences: Iterable[str] = ()) -> None:
    """Raises if a saved leaf cannot stand for its fresh one, or for `differences`."""
    lines, remedies = list(differences), set()
    for old, new in pairs:
        was, now = np.shape(old.value), np.shape(new.value)
        if isinstance(old.value, jax.ShapeDtypeStruct):
            lines.append(f"{old} is abstract")
        elif was != now:
            lines.append(f"{old} has shape {was}, but `fresh` has {now}")
            if was[1:] == now or was == now[1:]:
                remedies.add(DEVICE_REMEDY)
        elif (dtype := getattr(new.value, "dtype", None)) is not None:
            value = _as_array(old.value, dtype)
            if value.dtype != dtype and not _is_exact(value, dtype):
                lines.append(f"{old} is {value.dtype}, and would change as {dtype}")
                remedies.add(_DTYPE_REMEDY)
    if lines:
        message = (
            "`saved` and `fresh` must be states of the same optimizer and model, "
            "apart from clippers, watchers and guards.\n  " + _list(lines, "\n  ")
        )
        raise ValueError("\n".join([message, *sorted(remedies)]))


def _sharding(leaf: Any) -> jax.sharding.Sharding | None:
    """Where `leaf` was put. JAX is free to move an array that is not committed."""
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", True):
        return None
    sharding = getattr(leaf, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = _compat.concrete_mesh()  # `jax.eval_shape` names no devices.
        return None if mesh is None else jax.NamedSharding(mesh, leaf.sharding.spec)
    return sharding


def _devices(leaves: Iterable[Any], least: int = 1) -> set[Any]:
    """The devices of the leaves that were put on at least `least` of them."""
    sets = (each.device_set for each in set(map(_sharding, leaves)) if each)
    return {device for each in sets if len(each) >= least for device in each}


def _convert(value: Any, like: Any, devices: set[Any]) -> Any:
    """`value` in the form of `like`, a leaf of a state committed to `devices`."""
    if not hasattr(like, "dtype"):  # Such as the `step=0` of a new `TrainState`.
        return value
    value = _as_array(value, like.dtype)
    if value.dtype != like.dtype:
        value = value.astype(like.dtype)
    held, wanted = _sharding(value), _sharding(like)
    if wanted:
        is_on_mesh = getattr(held, "mesh", None) == getattr(wanted, "mesh", None)
        is_there = held and is_on_mesh and held.is_equivalent_to(wanted, value.ndim)
        return value if is_there else jax.device_put(value, wanted)
    if not isinstance(value, jax.Array):
        return value if isinstance(like, np.ndarray | np.generic) else jnp.array(value)
    if not (held and held.is_fully_replicated):
        return value
    # `jax.jit` refuses a count that is tied to other devices than the moments are.
    home = like.sharding if isinstance(like, jax.Array) else held
    if held.device_set == home.device_set and devices in (set(), held.device_set):
        return value
    return jax.device_put(jax.device_get(value))


def _outline(init: Callable[[], Any]) -> Any:
    """What `init` returns, with only a shape and a dtype for all that it computes.

    `jax.eval_shape` would also round Python's numbers, and it calls the moments of
    weights that `init` closes over replicated.
    """

    def abstract(leaf: Any) -> Any:
        is_computed = isinstance(leaf, jax.core.Tracer)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_computed else leaf

    results = []
    jax.eval_shape(lambda: results.append(jax.tree.map(abstract, init())))
    return results[0]


def _compute(init: Callable[[], Any], paths: list[Any]) -> dict[Any, jax.Array]:
    """The leaves of `init()` at `paths`. The compiler drops the work for all others."""

    def pick() -> list[jax.Array]:
        leaves = dict(jax.tree.leaves_with_path(init()))
        return [leaves[path] for path in paths]

    return dict(zip(paths, jax.jit(pick)(), strict=True))


def migrate(saved: Any, fresh: Any) -> Any:
    """Carries a state over to an optimizer whose clipping has changed.

    Clippers (ours or Optax's), watchers and guards (`skip_bad_steps` or
    `optax.apply_if_finite`) may have been added, removed, replaced or reconfigured, at
    any depth. One of the same name keeps its counts, and its history too, or else a
    warning says why not. A new one starts as in `fresh`, at step 0. Every other value
    is carried over exactly, those of `optax.inject_hyperparams` included.

    Args:
        saved: The old state: live, or as Orbax or `flax.serialization` restores it
            without a target. It is not changed.
        fresh: The new optimizer's `init(params)`, or `lambda: init(params)`, of which
            only the values that `saved` lacks are computed. It may be abstract, as from
            `jax.eval_shape`, if `saved` lacks none. Both states may also be in a tree,
            such as a `TrainState`, an `nnx.Optimizer` or its `nnx.state`.

    Returns:
        A state with the structure, dtypes and shardings of `fresh`. A sharded array
        stays as it is where `fresh` is a function, or is committed to no device. Arrays
        that are already in place are shared with the arguments, not copied.

    Raises:
        ValueError: If a value would be lost, rounded or invented, or could go to two
            places. The message gives its path.

    Examples:
        >>> params = jnp.array([3.0, 4.0])
        >>> old = optax.chain(optax.clip_by_global_norm(1.0), optax.trace(0.9))
        >>> _, saved = old.update(params, old.init(params))
        >>> new = oc.skip_bad_steps(optax.chain(oc.zclip(), optax.trace(0.9)))
        >>> state = oc.migrate(saved, lambda: new.init(params))
        >>> print(optax.tree.get(state, "trace"))
        [0.6 0.8]
    """
    if isinstance(saved, str | bytes | os.PathLike):
        raise ValueError(
            f"`saved` must be a state; got a {type(saved).__name__}. Restore the "
            "checkpoint first, with Orbax or `flax.serialization.msgpack_restore`."
        )
    is_function = callable(fresh) and jax.tree_util.all_leaves([fresh])
    target = _outline(fresh) if is_function else fresh
    match = Match(*read(saved, target))
    sides = {"saved": match.saved.unmatched, "fresh": match.fresh.unmatched}
    unmatched = (f"only in `{side}`: {_list(x)}" for side, x in sides.items() if x)
    _check(match.pairs, [*match.conflicts, *unmatched])
    kept, notes = carry(match.saved.clippers, match.fresh.clippers)
    _check(kept)

    values = {new.path: old.value for old, new in match.pairs + kept}
    leaves = dict(jax.tree.leaves_with_path(target))
    devices = _devices(leaves.values()) or _devices(values.values(), least=2)
    values = {path: _convert(x, leaves[path], devices) for path, x in values.items()}
    abstract = (p for p, x in leaves.items() if isinstance(x, jax.ShapeDtypeStruct))
    if missing := [path for path in abstract if path not in values]:
        if not is_function:
            raise ValueError(
                "`fresh` is abstract, and `saved` has no value for "
                f"{_list(map(spell, missing))}. Pass `lambda: tx.init(params)`."
            )
        values |= _compute(fresh, missing)
    if notes:
        message = "\n  ".join(["`migrate` cannot carry over all history.", *notes])
        warnings.warn(message, stacklevel=2)
    return jax.tree.map_with_path(values.get, target)
