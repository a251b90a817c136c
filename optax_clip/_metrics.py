"""Finds the metrics in an optimizer's state."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._arguments import check_length, unlimited
from optax_clip._norms._rescale import kept_share
from optax_clip._state import DETAILS, LayerTrace
from optax_clip._tree._flat import Keys, flatten
from optax_clip._tree._leaves import layer_names


class Found(NamedTuple):
    """One transformation's metrics, as they were found in an optimizer's state."""

    root: Keys
    """The keys that lead to that transformation's state."""
    name: str
    scalars: dict[str, Any]
    tables: dict[str, dict[str, Any]]
    """The metrics that have an entry for each leaf, by the leaf's path."""

    @property
    def role(self) -> Literal["guard", "clipper", "watcher"]:
        """A checkpoint keeps no types, but each of these has other counters."""
        if "skipped_steps" in self.scalars:
            return "guard"
        return "clipper" if "clipped_steps" in self.scalars else "watcher"

    @property
    def device_shape(self) -> tuple[int, ...]:
        """The axes that `pmap` or `vmap` put before those of every metric."""
        return jnp.shape(self.scalars["norm"])

    def layers(self, table: str, depth: int | None = None) -> list[str]:
        """A name for each leaf, or index of a stack, from `depth` keys of its path."""
        return [
            name
            for path, entry in sorted(self.tables.get(table, {}).items())
            for name in layer_names(
                "/".join(path.split("/")[:depth]),
                jnp.shape(entry)[len(self.device_shape) :],
            )
        ]

    def table(self, table: str) -> jax.Array:
        """A table as one array, whose last axis holds the `layers` in order."""
        entries = sorted(self.tables[table].items())
        flat = [jnp.reshape(x, (*self.device_shape, -1)) for _, x in entries]
        return jnp.concatenate(flat, axis=-1)


def find_records(state: Any) -> dict[str, Found]:
    """The metrics in `state`, by name. A repeated name gets a number."""
    # Going by key rather than by type also serves `nnx.state` and restored dicts.
    records: dict[Keys, Found] = {}
    flat = flatten(state)
    for keys, value in zip(flat.keys, flat.values, strict=True):
        if "clip_metrics" in keys[:-2] and value is not None and np.size(value):
            start = keys.index("clip_metrics")
            name, metric, *path = map(str, keys[start + 1 :])
            empty = Found(keys[:start], name, {}, {})
            record = records.setdefault(keys[: start + 2], empty)
            if metric in (*DETAILS, "ratio", "weight_norm"):
                record.tables.setdefault(metric, {})[path[0]] = value
            else:
                record.scalars[metric] = value

    named: dict[str, Found] = {}
    given = {record.name for record in records.values()}
    for record in records.values():
        numbered = (f"{record.name}_{number}" for number in itertools.count(1))
        free = (name for name in numbered if name not in given and name not in named)
        named[next(free) if record.name in named else record.name] = record
    return named


def _by_layer(record: Found) -> Iterator[tuple[str, jax.Array]]:
    for table, entries in record.tables.items():
        if table.startswith("_"):
            continue
        for path, entry in entries.items():
            lengths = jnp.shape(entry)[len(record.device_shape) :]
            if lengths:
                rows = jnp.unstack(entry.reshape(*record.device_shape, -1), axis=-1)
                yield from zip(
                    layer_names(f"{table}/{path}", lengths), rows, strict=True
                )
            else:
                yield f"{table}/{path}", entry


def _norm(norms: jax.Array, ord: Any = 2) -> jax.Array:
    """The norm of the norms along the last axis, without overflow."""
    tiny = jnp.finfo(norms.dtype).tiny
    unit = jnp.clip(norms.max(axis=-1), tiny, 1 / tiny)
    return unit * jnp.linalg.vector_norm(norms / unit[..., None], axis=-1, ord=ord)


def _blocks(layers: jax.Array, members: np.ndarray) -> jax.Array:
    """`members` has a row of layers for each block, filled up with -1."""
    return jnp.where(members < 0, 0, layers[..., members])


def _block_norms(record: Found, blocks: jax.Array) -> jax.Array:
    if record.role != "clipper":
        return _norm(blocks)
    # A clipper does not store its `ord`, but only that one makes its leaves add up.
    total, ords = record.scalars["norm"], (2, 1, math.inf)
    layers = record.table("leaf_norm")
    fits = [
        jnp.isclose(_norm(layers, ord), total, rtol=1e-4, atol=0, equal_nan=True)
        for ord in ords
    ]
    choices = [_norm(blocks, ord) for ord in ords]
    return jnp.select([fit[..., None] for fit in fits], choices, jnp.nan)


def _block_details(record: Found, members: np.ndarray) -> dict[str, jax.Array]:
    """A block's scale goes by its layers' norms, and its fraction by their units."""
    paths, traces = sorted(record.tables["leaf_norm"]), record.tables["_trace"]
    counts = (LayerTrace.of(traces[path]).units for path in paths)
    flat = [jnp.reshape(x, (*record.device_shape, -1)) for x in counts]
    units = _blocks(jnp.concatenate(flat, axis=-1), members)
    norms, scales, fractions = (
        _blocks(record.table(table), members)
        for table in ("leaf_norm", "leaf_scale", "leaf_clipped_fraction")
    )
    before, after = _block_norms(record, norms), _block_norms(record, scales * norms)
    over = (fractions * units).sum(axis=-1)
    return {
        "leaf_scale": kept_share(before, after),
        "leaf_clipped_fraction": over / jnp.maximum(units.sum(axis=-1), 1),
    }


def _by_block(record: Found, depth: int) -> Iterator[tuple[str, jax.Array]]:
    blocks = collections.defaultdict(list)
    for index, name in enumerate(record.layers("leaf_norm", depth)):
        blocks[name].append(index)
    members = np.array([*itertools.zip_longest(*blocks.values(), fillvalue=-1)]).T
    tables: dict[str, jax.Array] = {
        table: _block_norms(record, _blocks(record.table(table), members))
        for table in ("leaf_norm", "weight_norm")
        if table in record.tables
    }
    if "leaf_scale" in record.tables:
        tables |= _block_details(record, members)
    if "weight_norm" in tables:
        norms, weights = tables["leaf_norm"], tables["weight_norm"]
        ratios = norms / jnp.where(weights == 0, 1, weights)
        unbounded = (weights == 0) & (norms > 0)
        tables["ratio"] = jnp.where(unbounded, unlimited(norms.dtype), ratios)
    elif "ratio" in record.tables:
        # Without the weights' norms, only a block of one layer has a known ratio.
        layers = record.table("ratio")
        for name, (first, *others) in blocks.items():
            if not others:
                yield f"ratio/{name}", layers[..., first]
    for table, values in tables.items():
        names = (f"{table}/{name}" for name in blocks)
        yield from zip(names, jnp.unstack(values, axis=-1), strict=True)


def metrics(state: Any, depth: int | None = None) -> dict[str, jax.Array]:
    """Collects the metrics of every clipper, guard and watcher in an optimizer's state.

    Args:
        state: Any nesting of optimizer state, or an `nnx.Optimizer`. The metrics of a
            state from `pmap` keep its device axis.
        depth: With a number, the metrics of each leaf become those of the blocks
            that share the first `depth` keys of a path. A stack keeps its index:
            at depth 1, `blocks/fc/kernel[3]` counts towards `blocks[3]`. The `ratio` of
            several leaves needs `watch(weights="norms")`, and is otherwise left out.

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
    check_length("depth", depth, default=1)
    records = find_records(state)
    if not records:
        raise ValueError(
            "`state` holds no clipping metrics. It needs a transformation of "
            "optax_clip with `stats=True` (`clip` and `clip_by_value` default to "
            "`stats=False`). If it was made by another optimizer, `migrate` it first."
        )

    found: dict[str, jax.Array] = {}
    for name, record in records.items():
        own = {key: x for key, x in record.scalars.items() if not key.startswith("_")}
        if "leaf_norm" in record.tables:
            own.update(_by_layer(record) if depth is None else _by_block(record, depth))
        found |= {f"{name}/{key}": value for key, value in own.items()}
    return found
