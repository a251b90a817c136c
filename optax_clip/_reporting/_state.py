"""The one reader of optimizer states, which knows where each part keeps what.

A checkpoint keeps keys but no types, so each part is told by the keys of its state.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_clip._metrics import Found, find_records
from optax_clip._reporting._decoding import decode
from optax_clip._reporting._run import Run
from optax_clip._reporting._words import listed
from optax_clip._state import History, LayerTrace
from optax_clip._tree._flat import Keys, flatten, join
from optax_clip._tree._leaves import layer_names

_WRAPPERS = ("inner_state", "inner_opt_state")
# The fields by which the state of an optimizer with momentum is known.
_MOMENTS = {"mu", "nu", "trace"}
_COUNTERS = {"step", "count", "mini_step", "gradient_step"}
_COUNTERS |= {"skipped_steps", "total_notfinite", "streak"}


class Cut(NamedTuple):
    """What a clipper with `stats="details"` did to one layer, on average."""

    path: str
    layer: str
    """The path, with the layer's index if that is a stack's."""
    steps: float
    scale: float
    """The geometric mean of the share of its norm that was kept."""
    share: float
    """The share of the steps in which it was cut hard."""
    floored: float


class Clipping(NamedTuple):
    """What the plot shows of the clippers."""

    norms: list[float]
    """After clipping, for each that clipped the last step."""
    cuts: dict[str, list[Cut]]


def is_within(keys: Keys, root: Keys) -> bool:
    return keys[: len(root)] == root


def scalar(value: Any) -> Any:
    """A scalar as a Python number. Under `pmap`, that of the first device."""
    return np.asarray(value).item(0)


def _unboxed(keys: Keys) -> Keys:
    """A checkpoint of NNX keeps each array under a last key "value"."""
    return keys[:-1] if keys[-1:] == ("value",) else keys


def _is_counter(keys: Keys) -> bool:
    return not _COUNTERS.isdisjoint(_unboxed(keys)[-1:])


def counters(paths: Collection[Keys]) -> set[Keys]:
    """Those of a checkpoint's key paths that tell how far its run had come."""
    return set(filter(_is_counter, paths))


def needed(paths: Collection[Keys]) -> set[Keys]:
    """Those of a checkpoint's key paths whose arrays a report reads."""
    roots = {x[: x.index("clip_metrics")] for x in paths if "clip_metrics" in x}

    def is_needed(keys: Keys) -> bool:
        is_history = "history" in keys and keys[: keys.index("history")] in roots
        return is_history or "clip_metrics" in keys or _is_counter(keys)

    return set(filter(is_needed, paths))


def _is_integer(value: Any) -> bool:
    """A parameter may be named like a counter, and a checkpoint may leave it out."""
    dtype = getattr(value, "dtype", type(value))
    is_loaded = not isinstance(value, jax.ShapeDtypeStruct)
    return is_loaded and np.issubdtype(dtype, np.integer)


class State:
    """The parts of a state that lie under the keys `root`."""

    def __init__(self, tree: Any, root: Keys = ()) -> None:
        flat = flatten(tree)
        self._tree, self.root = tree, root
        self.arrays = {
            _unboxed(keys): value
            for keys, value in zip(flat.keys, flat.values, strict=True)
            if is_within(keys, root)
        }
        self.counters = {
            k: x for k, x in self.arrays.items() if _is_counter(k) and _is_integer(x)
        }
        self.records = {
            name: x for name, x in find_records(tree).items() if is_within(x.root, root)
        }
        self.watchers, self.guards, self.clippers = (
            {name: x for name, x in self.records.items() if x.role == role}
            for role in ("watcher", "guard", "clipper")
        )
        self.multi_steps = self._roots("mini_step")

    def _roots(self, *ending: str) -> set[Keys]:
        return {k[: -len(ending)] for k in self.arrays if k[-len(ending) :] == ending}

    def around(self, record: Found) -> "State":
        """Outwards through chains and wrappers, but not into another optimizer."""
        root = record.root[:-1]
        while root and (str(root[-1]).isdecimal() or root[-1] in _WRAPPERS):
            root = root[:-1]
        return self if root == self.root else State(self._tree, root)

    def optimizers(self) -> set[Keys]:
        """The states that have moments or a count, but for those of schedules."""
        with_moments = {
            keys[: keys.index(field, len(self.root))]
            for keys in self.arrays
            for field in _MOMENTS.intersection(keys[len(self.root) :])
            if "clip_metrics" not in keys and "acc_grads" not in keys
        }
        injected = {
            k[: k.index("hyperparams")] for k in self.arrays if "hyperparams" in k
        }
        counts = self._roots("count") - injected
        return with_moments | {k for k in counts if "hyperparams_states" not in k}

    def has_guard_without_stats(self) -> bool:
        guards = self._roots("history", "norms", "raw")
        return bool(guards - {guard.root for guard in self.guards.values()})

    def value(self, *keys: Any) -> Any:
        return scalar(self.arrays[keys])

    def accumulators(self, root: Keys) -> set[Keys]:
        """The states of `MultiSteps` around the state at `root`."""
        return {each for each in self.multi_steps if is_within(root, each)}

    def series(self, guard: Found, series: str, key: str) -> np.ndarray:
        """A part of a guard's history, in which the newest value comes first."""
        values = np.asarray(self.arrays[*guard.root, "history", series, key])
        return values[(0,) * len(guard.device_shape)]

    def cuts(self, clipper: Found) -> tuple[list[Cut], list[str]]:
        """From a clipper's details, the layers that it clips, and the masked paths."""
        cuts, masked = [], []
        traces = jax.device_get(clipper.tables.get("_trace", {}))
        for path, entry in sorted(traces.items()):
            entry = np.asarray(entry, float)[(0,) * len(clipper.device_shape)]
            # A mask may have changed with or without `migrate`.
            if path not in clipper.tables.get("leaf_norm", ()) or not entry.any():
                masked.append(path)
                continue
            rows = map(LayerTrace.of, entry.reshape(-1, entry.shape[-1]))
            cuts += [
                Cut(
                    path,
                    name,
                    *map(float, (x.steps, np.exp(x.log_scale), x.cut, x.floored)),
                )
                for name, x in zip(
                    layer_names(path, entry.shape[:-1]), rows, strict=True
                )
            ]
        return cuts, masked

    def clipping(self) -> Clipping:
        last = (x.scalars for x in self.clippers.values())
        norms = [
            scalar(x["clipped_norm"]) for x in last if scalar(x["clipped_fraction"])
        ]
        cuts = {name: self.cuts(x)[0] for name, x in self.clippers.items()}
        return Clipping(norms, {name: x for name, x in cuts.items() if x})

    def window_length(self, guard: Found) -> int:
        """The `accumulate` of a guard's `protect`, or 0 if the state does not say."""
        return -min(self.value(*guard.root, "history", "losses", "streak"), 0)

    def watcher_of_means(self, watcher: Found) -> Found | None:
        """The first watcher in an accumulator that comes after `watcher`, if any."""
        own = self.accumulators(watcher.root)
        others = self.around(watcher).watchers.values()
        return next((x for x in others if self.accumulators(x.root) > own), None)

    def watcher(self, name: str | None) -> Found:
        """Watchers that share a name go by their paths."""
        watchers = [*self.watchers.values()]
        if not watchers:
            raise ValueError(
                "`state` holds no watcher. Put `optax_clip.watch()` first in the "
                "optimizer's chain, or use `optax_clip.protect`. In mid-run, `migrate` "
                "the state to it."
            )
        names = [x.name for x in watchers]
        labelled = {
            x.name if names.count(x.name) == 1 else join(x.root): x for x in watchers
        }
        if name in labelled:
            return labelled[name]
        # A watcher of an accumulator's means only adds limits to the other's report.
        inner = {x.root for x in map(self.watcher_of_means, watchers) if x}
        outer = [x for x in watchers if x.root not in inner and name in (None, x.name)]
        if len(outer) != 1:
            raise ValueError(
                f"Choose a watcher with `name` or --name. It holds {listed(labelled)}."
            )
        return outer[0]

    def run(self, watcher: Found) -> Run:
        if isinstance(watcher.scalars["norm"], jax.core.Tracer):
            raise ValueError(
                "`report` reads values on the host, so call it outside `jit`. "
                "`metrics` works inside."
            )

        def read(value: Any) -> np.ndarray:
            shape = np.shape(value)[len(watcher.device_shape) :]
            first, *copies = np.reshape(np.asarray(value), (-1, *shape))
            if all(np.allclose(x, first, 1e-3, atol=0, equal_nan=True) for x in copies):
                return first
            raise ValueError(
                "`state` has a first axis along which the watchers saw different "
                "norms or losses. Pick one with `jax.tree.map(lambda x: x[i], state)`, "
                "or under `pmap` average them first or pass `specs`."
            )

        memory: History = {}
        root = (*watcher.root, "history", "watch")
        for keys, value in self.arrays.items():
            if is_within(keys, root):
                node = memory
                for key in keys[len(root) : -1]:
                    node = node.setdefault(str(key), {})
                node[str(keys[-1])] = read(value)
        return decode(
            memory,
            int(read(self.arrays[*watcher.root, "step"])),
            int(read(watcher.scalars["nonfinite_steps"])),
            watcher.layers("leaf_norm"),
        )
