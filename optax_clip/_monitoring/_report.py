"""Reads a watcher's state on the host, and says what it saw."""

import dataclasses
import importlib.util
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from optax_clip._monitoring import _histogram, _text
from optax_clip._monitoring._findings import Incident, Layer
from optax_clip._monitoring._incidents import restored
from optax_clip._monitoring._metrics import find_records
from optax_clip._tree._flat import Keys, flatten
from optax_clip._tree._leaves import layer_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What a watcher saw. Printed, it is a short table.

    Attributes:
        name: The watcher's name.
        steps: How many updates it saw.
        nonfinite_steps: How many of those held NaN or inf.
        incidents: The worst incidents, in order of step. Each has `step` (the number
            of earlier updates), `length`, `norm`, `usual` and `layers`, with the
            norms of its first step. Each layer has `path`, `norm` and `usual`; the
            ones that are not finite come first, then the rest by `norm / usual`.
    """

    name: str
    steps: int
    nonfinite_steps: int
    incidents: list[Incident]
    _incident_count: int
    _paths: list[str]
    _recent: np.ndarray
    _counts: np.ndarray

    def quantile(self, q: float) -> float:
        """The global norm below which a share `q` of all finite ones lay, within 5%.

        Args:
            q: From 0 to 1. Before the first finite norm, the result is NaN.
        """
        if not 0 <= q <= 1:
            raise ValueError(f"`q` must be from 0 to 1; got {q!r}.")
        ends = np.cumsum(self._counts, dtype=np.int64)
        if not ends[-1]:
            return math.nan
        rank = q * (ends[-1] - 1)
        bins = np.searchsorted(ends, [math.floor(rank), math.ceil(rank)], "right")
        low, high = _histogram.middles(self._counts)[bins]
        return float(low + (high - low) * (rank % 1))

    def plot(self) -> "Figure":
        """The recent global norms, above a heat map of layers against steps.

        It needs Matplotlib, which is the `plot` extra.
        """
        if not importlib.util.find_spec("matplotlib"):
            raise ModuleNotFoundError(
                "`plot` needs Matplotlib. Run `pip install matplotlib`."
            )
        from optax_clip._monitoring._plot import plot

        steps = np.arange(self.steps - len(self._recent), self.steps)
        return plot(self.name, steps, self._recent, self._paths, self.incidents)

    def __repr__(self) -> str:
        return "\n\n".join(map("\n".join, filter(None, self._paragraphs())))

    def _paragraphs(self) -> Iterator[list[str]]:
        count, kept = self._incident_count, len(self.incidents)
        found = _text.counted(count, "incident")
        if kept < count:
            found += f" (the worst {kept} below)" if kept else " (none kept)"
        steps = _text.counted(self.steps, "step")
        yield [f"{self.name}: {steps}, {self.nonfinite_steps:,} not finite, {found}"]
        yield _text.incident_table(self.incidents)
        if self._counts.any():
            yield _text.distribution(self.quantile, self._counts)


def _find(
    state: Any, name: str | None
) -> tuple[Keys, dict[Keys, Any], dict[Keys, Any]]:
    """The keys up to a watcher's name, its metrics, and the rest of its state."""
    flat = flatten(state)
    # A checkpoint of NNX keeps each array under a last key "value".
    arrays = {
        keys[: -1 if keys[-1:] == ("value",) else None]: value
        for keys, value in zip(flat.keys, flat.values, strict=True)
    }
    watchers = {
        keys: entries
        for keys, entries in find_records(state).items()
        if (*keys[:-2], "history", "watch", "recent") in arrays
    }
    names = [keys[-1] for keys in watchers]
    if not watchers:
        raise ValueError(
            "`state` holds no watcher. Put `optax_clip.watch()` first in the "
            "optimizer's chain; in mid-run, `migrate` the state to it."
        )
    matches = [keys for keys in watchers if name in (None, keys[-1])]
    if len(matches) != 1:
        raise ValueError(
            f"`state` holds the watchers {names}. Pass one of them as `name`, having "
            f"given each a `name` of its own in `watch`; got {name!r}."
        )
    root = matches[0][:-2]
    own = {k[len(root) :]: x for k, x in arrays.items() if k[: len(root)] == root}
    return matches[0], watchers[matches[0]], own


def report(state: Any, name: str | None = None) -> Report:
    """Says which steps were unusual, which layers carried them, and what is usual.

    Args:
        state: Any optimizer state that holds a `watch`: live, from `pmap`, restored
            from a checkpoint, or in an `nnx.Optimizer` or a `TrainState`.
        name: The name of the watcher, if there are several.

    Raises:
        ValueError: If the state holds no watcher, or several and `name` picks none.

    Examples:
        >>> tx = oc.watch()
        >>> grads = {"body": jnp.ones(100), "head": jnp.ones(100)}
        >>> grads["head"] = grads["head"].at[70].set(50.0)
        >>> step = lambda state, g: tx.update(g, state)[::-1]
        >>> state, _ = jax.lax.scan(step, tx.init({"body": 0.0, "head": 0.0}), grads)
        >>> (incident,) = oc.report(state).incidents
        >>> incident.step, incident.layers[0]
        (70, Layer(path='head', norm=50.0, usual=1.0))
    """
    keys, entries, arrays = _find(state, name)
    if isinstance(arrays["step",], jax.core.Tracer):
        raise ValueError(
            "`report` reads values on the host, so call it outside `jit`. "
            "`metrics` works inside."
        )
    device_axes = np.ndim(arrays["step",])

    def read(value: Any) -> np.ndarray:
        copies = np.reshape(np.asarray(value), (-1, *np.shape(value)[device_axes:]))
        if not np.allclose(copies, copies[0], rtol=1e-3, atol=0, equal_nan=True):
            raise ValueError(
                "`state` has a first axis along which the watchers saw different "
                "norms. Pick one with `jax.tree.map(lambda x: x[i], state)`, or "
                "under `pmap` average the gradients first or pass `specs`."
            )
        return copies[0]

    def history(*path: str) -> np.ndarray:
        return read(arrays["history", "watch", *path])

    leaves = sorted((str(k[1]), x) for k, x in entries.items() if k[0] == "leaf_norm")
    paths = [p for k, x in leaves for p in layer_names(k, np.shape(x)[device_axes:])]
    fields = ("first_step", "length", "norms", "usual")
    columns = (history("incidents", "kept", field) for field in fields)
    incidents = []
    first_steps, lengths, stored, usuals = columns
    lists = (x.tolist() for x in (first_steps, lengths, restored(stored), usuals))
    for step, length, norms, usual in sorted(zip(*lists, strict=True)):
        if length:
            layers = tuple(map(Layer, paths, norms[1:], usual[1:]))
            incidents.append(
                Incident(step, length, norms[0], usual[0], layers).ranked()
            )

    steps, recent = int(read(arrays["step",])), restored(history("recent"))
    recent = recent[np.arange(max(steps - len(recent), 0), steps) % len(recent)]
    # A window that `migrate` began afresh holds zeros for the steps before that.
    recent = recent[np.argmax(recent[:, 0] != 0) :] if steps else recent
    return Report(
        str(keys[-1]),
        steps,
        int(read(entries["nonfinite_steps",])),
        incidents,
        int(history("incidents", "total")),
        paths,
        recent,
        history("histogram"),
    )
