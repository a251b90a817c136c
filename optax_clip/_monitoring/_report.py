"""Reads the states of a watcher and of its chain on the host."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from optax_clip._monitoring import _text
from optax_clip._monitoring._incidents import (
    WARMUP,
    Incident,
    Layer,
    bin_middles,
    restored,
    restored_losses,
)
from optax_clip._monitoring._metrics import Found, find_records
from optax_clip._state import History
from optax_clip._tree._flat import Keys, flatten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Arrays = dict[Keys, Any]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What a watcher saw. Printed, it also says what its chain skipped and clipped.

    Attributes:
        name: The watcher's name.
        steps: How many updates it saw.
        nonfinite_steps: In how many of those the gradient or a watched loss was not
            finite.
        incidents: The worst incidents, in order of step.
    """

    name: str
    steps: int
    nonfinite_steps: int
    incidents: list[Incident]
    _peaks: list[_text.Peak]
    _incident_count: int
    _paths: list[str]
    _recent: np.ndarray
    _losses: np.ndarray | None
    _counts: np.ndarray
    _chain: list[str]
    _no_limits: str | None
    """Why the watcher's norms say nothing about limits, if they do not."""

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
        low, high = bin_middles(self._counts)[bins]
        return float(low + (high - low) * (rank % 1))

    def plot(self) -> "Figure":
        """The recent losses and global norms, above a heat map of layers against steps.

        It needs Matplotlib, which is the `plot` extra.
        """
        if not importlib.util.find_spec("matplotlib"):
            raise ModuleNotFoundError(
                "`plot` needs Matplotlib. Run `pip install matplotlib`."
            )
        from optax_clip._monitoring._plot import plot

        steps = np.arange(self.steps - len(self._recent), self.steps)
        return plot(
            self.name, steps, self._recent, self._losses, self._paths, self.incidents
        )

    def __repr__(self) -> str:
        return "\n\n".join(map("\n".join, filter(None, self._paragraphs())))

    def _paragraphs(self) -> Iterator[list[str]]:
        count, kept = self._incident_count, len(self.incidents)
        found = _text.counted(count, "incident")
        if kept < count:
            found += f" (the worst {kept} below)" if kept else " (none kept)"
        steps = _text.counted(self.steps, "step")
        summary = f"{self.name}: {steps}, {self.nonfinite_steps:,} not finite, {found}"
        yield [summary, *self._chain]
        if 0 < self.steps < WARMUP:
            yield ["In so few steps, a spike may be taken for the usual level."]
        yield _text.incident_table(self.incidents, self._peaks)
        if self._counts.any():
            limits = _text.limits(self._counts)
            if self._no_limits:
                limits = _text.wrapped(f"No limits are offered: {self._no_limits}")
            yield [_text.distribution(self.quantile), *limits]


def _arrays(state: Any) -> Arrays:
    flat = flatten(state)
    # A checkpoint of NNX keeps each array under a last key "value".
    return {
        keys[: -1 if keys[-1:] == ("value",) else None]: value
        for keys, value in zip(flat.keys, flat.values, strict=True)
    }


def _is_within(keys: Keys, root: Keys) -> bool:
    return keys[: len(root)] == root


def _first(value: Any) -> Any:
    """A scalar as a Python number. Under `pmap`, that of the first device."""
    return np.asarray(value).item(0)


def _find_watcher(records: dict[str, Found], arrays: Arrays, name: str | None) -> Found:
    watchers = [
        record
        for record in records.values()
        if (*record.root, "history", "watch", "recent") in arrays
    ]
    if not watchers:
        raise ValueError(
            "`state` holds no watcher. Put `optax_clip.watch()` first in the "
            "optimizer's chain; in mid-run, `migrate` the state to it."
        )
    matches = [watcher for watcher in watchers if name in (None, watcher.name)]
    if len(matches) != 1:
        raise ValueError(
            f"`state` holds the watchers {[x.name for x in watchers]}. Pass one of "
            "them as `name`, having given each a `name` of its own in `watch`; got "
            f"{name!r}."
        )
    return matches[0]


class _Chain:
    """The guards and clippers of the optimizer in which a watcher stands."""

    def __init__(
        self, watcher: Found, records: dict[str, Found], arrays: Arrays
    ) -> None:
        # Outwards through chains and wrappers, but not into another optimizer.
        root, wrappers = watcher.root[:-1], ("inner_state", "inner_opt_state")
        while root and (str(root[-1]).isdecimal() or root[-1] in wrappers):
            root = root[:-1]
        self.watcher = watcher
        self.arrays = {k: x for k, x in arrays.items() if _is_within(k, root)}
        self.records = {k: x for k, x in records.items() if _is_within(x.root, root)}
        self.multi_steps = [k[:-1] for k in self.arrays if k[-1:] == ("mini_step",)]

    def _number(self, *keys: Any) -> Any:
        return _first(self.arrays[keys])

    def _accumulators(self, root: Keys) -> set[Keys]:
        """The states of `MultiSteps` around the state at `root`."""
        return {each for each in self.multi_steps if _is_within(root, each)}

    def _guard(self, name: str, guard: Found) -> _text.Guard:
        around = self._accumulators(guard.root)
        watched = self._number(*self.watcher.root, "step")
        if between := around - self._accumulators(self.watcher.root):
            watched = self._number(*max(between, key=len), "gradient_step")
        # What the guard wraps has counted the steps that it took.
        skipped = _first(guard.scalars["skipped_steps"])
        witnessed = {
            skipped + _first(value)
            for keys, value in self.arrays.items()
            if _is_within(keys, guard.root)
            and keys[-1] in ("step", "count")
            and self._accumulators(keys) == around
            and np.issubdtype(getattr(value, "dtype", type(value)), np.integer)
        }
        # `stats="details"` counts all steps, but may be younger than the guard.
        if "_step" in guard.scalars and _first(guard.scalars["_step"]) != watched:
            witnessed = (witnessed - {watched}) | {_first(guard.scalars["_step"])}
        return _text.Guard(name, skipped, watched, frozenset(witnessed))

    def _clipper(self, name: str, clipper: Found) -> _text.Clipper:
        history, running = (*clipper.root, "history"), None
        if (*history, "running", "mean") in self.arrays:
            running = tuple(
                self._number(*history, "running", k) for k in ("mean", "std")
            )
        return _text.Clipper(
            name,
            self._number(*clipper.root, "step"),
            jax.tree.map(_first, clipper.scalars),
            running,
            is_auto_clip=(*history, "recent") in self.arrays,
        )

    def lines(self, nonfinite_steps: int) -> Iterator[str]:
        for name, record in self.records.items():
            if "skipped_steps" in record.scalars:
                yield from _text.guard_lines(self._guard(name, record), nonfinite_steps)
            elif "clipped_steps" in record.scalars:
                yield from _text.clipper_lines(self._clipper(name, record))
        guards = {k[:-3] for k in self.arrays if k[-3:] == ("history", "norms", "raw")}
        if guards - {record.root for record in self.records.values()}:
            yield "A guard with `stats=False` does not count the steps that it skips."

    def no_limits(self, recent: np.ndarray) -> str | None:
        """Why no clipper is known to see the norms of which `recent` are the last."""
        own = self._accumulators(self.watcher.root)
        clippers = {
            k: x for k, x in self.records.items() if "clipped_steps" in x.scalars
        }
        beside = {
            k: x for k, x in clippers.items() if self._accumulators(x.root) == own
        }
        # Optax's clippers, and ours without `stats`, leave no trace in a state.
        if not beside and (clippers or len(own) < len(self.multi_steps)):
            return (
                "`MultiSteps` stands between the watcher and a clipper, so they "
                "see different norms. Put a watcher right before the clipper."
            )
        if not beside or not np.isfinite(recent).any():
            return None
        last = np.array([[_first(x.scalars["norm"])] for x in beside.values()])
        if np.isclose(last, recent, rtol=1e-5, atol=0, equal_nan=True).any():
            return None
        return (
            f"the last norm that {next(iter(beside))} saw, {last[0, 0]:.3g}, is none "
            "of the watcher's. Put a watcher with the same `mask` right before it."
        )


def _rows(table: Callable[..., np.ndarray], *columns: str) -> dict[int, History]:
    """The kept rows of a table of incidents, by their first step and in its order."""
    kept = {k: table("kept", k) for k in ("first_step", "length", "usual", *columns)}
    rows = [
        {key: x[i] for key, x in kept.items()} for i in np.flatnonzero(kept["length"])
    ]
    return dict(sorted((int(row["first_step"]), row) for row in rows))


def _incident(row: History, paths: list[str]) -> Incident:
    norm, *norms = restored(row["norms"]).tolist()
    usual, *usuals = row["usual"].tolist()
    step, length = int(row["first_step"]), int(row["length"])
    layers = tuple(map(Layer, paths, norms, usuals))
    return Incident(step, length, norm, usual, layers).ranked()


def _peak(row: History, of_loss: History | None) -> _text.Peak:
    """A norm's severity is the logarithm of its ratio."""
    with np.errstate(over="ignore"):
        if of_loss is None:
            return _text.Peak(np.exp(float(row["severity"])), None)
        loss = float(restored_losses(of_loss["loss"])), float(of_loss["usual"])
        return _text.Peak(np.exp(float(of_loss["of_norms"])), loss)


def _last(window: np.ndarray, steps: int) -> np.ndarray:
    """What a ring buffer holds after `steps` steps, in order."""
    return window[np.arange(max(steps - len(window), 0), steps) % len(window)]


def report(state: Any, name: str | None = None) -> Report:
    """Says which steps were unusual, which layers carried them, and what was done.

    It covers each guard and clipper in the watcher's chain, and warns of one that drops
    or clips too much.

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
    records, arrays = find_records(state), _arrays(state)
    watcher = _find_watcher(records, arrays, name)
    if isinstance(watcher.scalars["norm"], jax.core.Tracer):
        raise ValueError(
            "`report` reads values on the host, so call it outside `jit`. "
            "`metrics` works inside."
        )

    def read(value: Any) -> np.ndarray:
        shape = np.shape(value)[len(watcher.device_shape) :]
        copies = np.reshape(np.asarray(value), (-1, *shape))
        if not np.allclose(copies, copies[0], rtol=1e-3, atol=0, equal_nan=True):
            raise ValueError(
                "`state` has a first axis along which the watchers saw different "
                "norms or losses. Pick one with `jax.tree.map(lambda x: x[i], state)`, "
                "or under `pmap` average them first or pass `specs`."
            )
        return copies[0]

    def history(*keys: str) -> np.ndarray:
        return read(arrays[*watcher.root, "history", "watch", *keys])

    steps = int(read(arrays[*watcher.root, "step"]))
    recent = _last(restored(history("recent")), steps)
    # A window that `migrate` began afresh holds zeros for the steps before that.
    recent = recent[np.argmax(recent[:, 0] != 0) :] if steps else recent
    rows = _rows(functools.partial(history, "incidents"), "norms", "severity")
    losses, loss_rows = None, {}
    if (*watcher.root, "history", "watch", "loss", "recent") in arrays:
        losses = _last(restored_losses(history("loss", "recent")), steps)
        losses = losses[len(losses) - len(recent) :]
        loss_rows = _rows(
            functools.partial(history, "loss", "incidents"), "loss", "of_norms"
        )

    nonfinite_steps = int(read(watcher.scalars["nonfinite_steps"]))
    paths, chain = watcher.layers("leaf_norm"), _Chain(watcher, records, arrays)
    return Report(
        name=watcher.name,
        steps=steps,
        nonfinite_steps=nonfinite_steps,
        incidents=[_incident(row, paths) for row in rows.values()],
        _peaks=[_peak(row, loss_rows.get(step)) for step, row in rows.items()],
        _incident_count=int(history("incidents", "total")),
        _paths=paths,
        _recent=recent,
        _losses=losses,
        _counts=history("histogram"),
        _chain=list(chain.lines(nonfinite_steps)),
        _no_limits=chain.no_limits(recent[:, 0]),
    )
