"""Keeps metrics in a transformation's state, and finds them again."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import check_choice, check_name
from optax_clip._norms._groups import Groups
from optax_clip._state import foreign_state
from optax_clip._tree._flat import FlatTree, Keys, Shape, flatten
from optax_clip._tree._leaves import sum_dtype
from optax_clip._tree._stacks import layer_names

Stats = bool | Literal["leaves"]
Record = dict[str, dict[str, Any]]


def leaf_name(path: str) -> str:
    return path or "root"


def by_leaf(groups: Groups, values: jax.Array) -> dict[str, jax.Array]:
    """Names the entries of an array that has one for each layer."""
    names = (leaf_name(leaf.path) for leaf in groups.leaves)
    return dict(zip(names, groups.unpack(values), strict=True)) if groups.leaves else {}


class Recorder(NamedTuple):
    """Writes one transformation's `clip_metrics`."""

    name: str
    stats: Any
    floats: tuple[str, ...]
    """Metrics that each step overwrites."""
    counters: tuple[str, ...]
    """Metrics that count the steps for which a flag is set."""
    integers: tuple[tuple[str, int], ...] = ()
    """Integers that each step overwrites, with their first values."""
    tables: tuple[str, ...] = ()
    """Metrics with an entry for each leaf."""

    def checked(self, choices: Sequence[Any] = (True, False, "leaves")) -> "Recorder":
        check_choice("stats", self.stats, choices)
        check_name("name", self.name)
        return self._replace(tables=("leaf_norm",)) if self.stats == "leaves" else self

    def init(self, params: FlatTree, stack_shapes: Mapping[int, Shape]) -> Record:
        if not self.stats:
            return {}
        dtype = sum_dtype(params.values)
        entries: dict[str, Any] = {key: jnp.zeros((), dtype) for key in self.floats}
        entries |= {key: jnp.zeros((), jnp.int32) for key in self.counters}
        entries |= {key: jnp.int32(first) for key, first in self.integers}
        for key in self.tables:
            table = {
                leaf_name(params.paths[position]): jnp.zeros(shape, dtype)
                for position, shape in stack_shapes.items()
            }
            # `optax.tree_map_params` needs the state of a tree without leaves to be a
            # prefix of the real one, which a leaf is and an empty dict is not.
            entries[key] = table if params.values else jnp.zeros((0,), dtype)
        return {self.name: entries}

    def check(self, record: Record) -> None:
        """Raises if `record` is another's, and warns if it is for another `stats`."""
        if self.stats and record and list(record) != [self.name]:
            difference = (
                f"it holds metrics for {list(record)}, but this transformation is "
                f"named {self.name!r}"
            )
            raise ValueError(foreign_state(self.name, difference))
        keys = {*self.floats, *self.counters, *dict(self.integers), *self.tables}
        held = {key for entries in record.values() for key in entries}
        if differing := sorted(held ^ (keys if self.stats else set())):
            difference = (
                f"it was made with another `stats`, and differs in {differing}. Only "
                "the metrics that it holds can be kept"
            )
            warnings.warn(foreign_state(self.name, difference), stacklevel=3)

    def wants(self, record: Record, key: str) -> bool:
        """Whether `update` will record `key`. A state's structure never changes."""
        return bool(self.stats) and key in record.get(self.name, ())

    def update(self, record: Record, values: Mapping[str, Any]) -> Record:
        entries = dict(record[self.name])
        for key, old in entries.items():
            if key not in values:
                continue
            if key in self.counters:
                entries[key] = jnp.where(values[key], optax.safe_increment(old), old)
            elif isinstance(old, Mapping):
                entries[key] = {
                    path: self._fitted(values[key].get(path), each, path)
                    for path, each in old.items()
                }
            elif not isinstance(values[key], Mapping):
                entries[key] = jnp.asarray(values[key], old.dtype)
        return jax.lax.stop_gradient({self.name: entries})

    def _fitted(self, new: jax.Array | None, old: jax.Array, path: str) -> jax.Array:
        if new is not None and new.shape != old.shape:
            difference = f"it was made with other `stacks` for {path!r}"
            raise ValueError(foreign_state(self.name, difference))
        return jnp.zeros_like(old) if new is None else new.astype(old.dtype)


def find_records(state: Any) -> dict[Keys, dict[Keys, Any]]:
    """The entries of each record in `state`, by the keys that lead to its name."""
    # Going by key rather than by type also serves `nnx.state` and restored dicts.
    records: dict[Keys, dict[Keys, Any]] = {}
    flat = flatten(state)
    for keys, value in zip(flat.keys, flat.values, strict=True):
        if "clip_metrics" in keys[:-2] and value is not None and jnp.size(value):
            end = keys.index("clip_metrics") + 2
            length = 2 if keys[end] in ("leaf_norm", "ratio") else 1
            records.setdefault(keys[:end], {})[keys[end : end + length]] = value
    return records


def metrics(state: Any) -> dict[str, jax.Array]:
    """Collects the metrics of every clipper, guard and watcher in an optimizer's state.

    Args:
        state: Any nesting of optimizer state, or an `nnx.Optimizer`. The metrics of a
            state from `pmap` keep its device axis.

    Returns:
        `{"name/metric": scalar}`. A repeated name gets `_1`, `_2` and so on.

    Raises:
        ValueError: If the state holds no metrics.

    Examples:
        >>> tx = optax.chain(oc.clip_by_global_norm(1.0), optax.sgd(0.1))
        >>> grads = jnp.array([3.0, 4.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> for key, value in oc.metrics(state).items():
        ...     print(key, value)
        clip_by_global_norm/clipped_fraction 1.0
        clip_by_global_norm/clipped_norm 1.0
        clip_by_global_norm/clipped_steps 1
        clip_by_global_norm/limit 1.0
        clip_by_global_norm/nonfinite_steps 0
        clip_by_global_norm/norm 5.0
    """
    records = find_records(state)
    if not records:
        raise ValueError(
            "`state` holds no clipping metrics. It needs a transformation of "
            "optax_clip with `stats=True` (`clip` and `clip_by_value` default to "
            "`stats=False`). If it was made by another optimizer, `migrate` it first."
        )

    found: dict[str, jax.Array] = {}
    names = {str(keys[-1]) for keys in records}
    used: set[str] = set()
    for keys, entries in records.items():
        name = str(keys[-1])
        if name in used:
            numbered = (f"{keys[-1]}_{number}" for number in itertools.count(1))
            name = next(each for each in numbered if each not in names | used)
        used.add(name)
        device_axes = min(map(jnp.ndim, entries.values()))
        for metric, value in entries.items():
            key, lengths = (
                "/".join(map(str, (name, *metric))),
                jnp.shape(value)[device_axes:],
            )
            if lengths:
                layers = value.reshape(*value.shape[:device_axes], -1)
                rows = jnp.unstack(layers, axis=-1)
                found |= zip(layer_names(key, lengths), rows, strict=True)
            elif not str(metric[0]).startswith("_"):
                found[key] = value
    return found
