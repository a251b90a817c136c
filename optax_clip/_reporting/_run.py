"""Decodes a watcher's history into NumPy arrays on the host."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from optax_clip._state import History
from optax_clip._watcher import _timeline
from optax_clip._watcher._incidents import (
    Incident,
    Layer,
    bin_middles,
    decode_losses,
    restored,
)

# An incident's usual norm and loss are means over about this many steps before it.
_USUAL_STEPS = 16
_NEARLY_ALL = 0.9


class Rows(NamedTuple):
    """Some steps of a run, in order, like the rows of a log."""

    steps: np.ndarray
    norms: np.ndarray
    losses: np.ndarray
    """NaN where no loss was given, and inf where it was not finite."""

    def take(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(column[index] for column in self))

    @property
    def is_nonfinite(self) -> np.ndarray:
        return ~np.isfinite(self.norms) | np.isinf(self.losses)


class Peak(NamedTuple):
    """The worst of an incident's steps."""

    ratio: float
    """The largest of a high norm over its usual one: 1 if none was, inf for NaN."""
    path: str | None
    """Whose norm that was: "" for the global one, and `None` if the state is older."""
    loss: float
    usual_loss: float

    @property
    def is_nonfinite(self) -> bool:
        return math.inf in (self.ratio, self.loss)


class Peaks(NamedTuple):
    """The extremes in each bin of a timeline."""

    edges: np.ndarray
    norms: np.ndarray
    losses: np.ndarray
    nonfinite_steps: np.ndarray


@dataclasses.dataclass(frozen=True)
class Run:
    """All that a watcher knows. Its steps count from 0, and for a log they are rows."""

    length: int
    nonfinite_steps: int
    paths: list[str]
    rows: Rows
    """The timeline's samples and the window."""
    window: np.ndarray
    """For each of the last steps, the global norm and then that of each path."""
    incidents: list[tuple[Incident, Peak]]
    incident_count: int
    histogram: np.ndarray
    without_gradient: list[str]
    """The paths whose norm has always been 0."""
    largest: tuple[float, int | None]
    """The largest finite norm. If its step is unknown, it is known within 5%."""
    peaks: Peaks | None
    usual_norms: np.ndarray
    """The timeline's rows like those of `window`, with 0 where nothing is known."""
    log_rows: Rows | None = None
    """All rows of a log, of which `rows` has those that a timeline would keep."""
    log_steps: np.ndarray | None = None
    """A log's own number for each row."""

    def step(self, index: int) -> int:
        """The number by which the run's owner knows a step."""
        return int(index if self.log_steps is None else self.log_steps[index])

    def earliest(self, index: int) -> int:
        """The first step that may be like this one, since a log can leave steps out."""
        return self.step(index - 1) + 1 if index else self.step(0)

    @property
    def is_whole(self) -> bool:
        """Whether `rows` reach back to the first step."""
        return not self.length or self.rows.steps[0] == 0

    def dead_layers(self) -> np.ndarray:
        """Whether each layer had no gradient in nearly all steps of the window."""
        is_zero = self.window[:, 1:] == 0
        return is_zero.sum(axis=0) > _NEARLY_ALL * max(len(is_zero), _USUAL_STEPS)

    def incident_at(self, onset: int | None) -> Incident | None:
        """The incident with which a sudden failure began. An onset errs early."""
        if onset is None:
            return None
        reach = onset + _USUAL_STEPS + onset // 200
        return next((x for x, _ in self.incidents if onset <= x.step <= reach), None)

    def quantile(self, q: float, counts: np.ndarray | None = None) -> float:
        """That of the histogram, or of other `counts` for its bins."""
        counts = self.histogram if counts is None else counts
        ends = np.cumsum(counts, dtype=np.int64)
        if not ends[-1]:
            return math.nan
        rank = q * (ends[-1] - 1)
        bins = np.searchsorted(ends, [math.floor(rank), math.ceil(rank)], "right")
        low, high = bin_middles(counts)[bins]
        return float(low + (high - low) * (rank % 1))

    def earlier_and_last_norms(self) -> tuple[float, float]:
        """Unless it `is_whole`, a low norm of the whole run, and one of its window."""
        norms = self.window[np.isfinite(self.window[:, 0]), 0]
        if self.is_whole or not len(norms):
            return math.nan, math.nan
        return self.quantile(0.1), float(np.quantile(norms, 0.1))

    def evidence(self) -> Rows:
        """`rows`, with the first step of each incident, and the usual one before it."""
        parts = [self.rows]
        for incident, peak in self.incidents:
            # Where there are no rows at all, the usual values stand for a level.
            count = _USUAL_STEPS if incident.step < self.rows.steps[0] else 1
            steps = np.arange(incident.step - count, incident.step + 1)
            norms = np.where(steps < incident.step, incident.usual, incident.norm)
            losses = np.where(steps < incident.step, peak.usual_loss, peak.loss)
            if incident.usual:
                parts.append(Rows(steps, norms, losses).take(steps >= 0))
        return _merged(parts)


def _merged(parts: list[Rows]) -> Rows:
    """Of two rows for the same step, the first is kept."""
    rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))
    return rows.take(np.unique(rows.steps, return_index=True)[1])


def _window(memory: History, length: int) -> tuple[Rows, np.ndarray]:
    steps = np.arange(max(length - len(memory["recent"]), 0), length)
    norms = restored(memory["recent"][steps % len(memory["recent"])])
    # A window that `migrate` began afresh holds zeros that the histogram never counted.
    unseen = max(np.sum(norms[:, 0] == 0) - memory["histogram"][0], 0)
    losses = np.full(len(steps), np.nan)
    if "loss" in memory:
        recent = memory["loss"]["recent"]
        losses = decode_losses(recent[steps % len(recent)])
    kept = slice(min(unseen, len(steps) - 1), None)
    return Rows(steps, norms[:, 0], losses).take(kept), norms[kept]


def _samples(timeline: History, length: int) -> Rows:
    steps, norms = _timeline.sampled_steps(), restored(timeline["norms"])
    rows = Rows(steps, norms, decode_losses(timeline["losses"]))
    return rows.take((steps >= length - timeline["length"]) & (steps < length))


def _peaks(timeline: History, length: int) -> Peaks:
    edges = _timeline.PEAKS.edges()
    used = np.flatnonzero(
        (edges[1:] > length - timeline["length"]) & (edges[:-1] < length)
    )
    return Peaks(
        np.minimum(np.r_[edges[used], edges[used[-1:] + 1]], length),
        timeline["largest_norms"][used].astype(float),
        decode_losses(timeline["largest_losses"][used]),
        timeline["nonfinite_steps"][used],
    )


def _table(incidents: History) -> dict[int, History]:
    """The kept incidents and any that still goes on, by their first step."""
    kept, count = incidents["kept"], len(incidents["kept"]["length"])
    rows = [{key: column[i] for key, column in kept.items()} for i in range(count)]
    rows.append(incidents["current"])
    return {int(row["first_step"]): row for row in rows if row["length"]}


def _incident(
    row: History, of_loss: History | None, paths: list[str]
) -> tuple[Incident, Peak]:
    norm, *norms = restored(row["norms"]).tolist()
    usual, *usuals = np.abs(row["usual"]).tolist()
    step, length = int(row["first_step"]), int(row["length"])
    layers = tuple(map(Layer, paths, norms, usuals))
    incident = Incident(step, length, norm, usual, layers).ranked()

    marked = np.flatnonzero(row["usual"] < 0)
    path = ["", *paths][marked[0]] if marked.size else None
    severity, losses = row["severity"], [math.nan, math.nan]
    if of_loss:
        severity = of_loss["of_norms"]
        losses = decode_losses(np.stack([of_loss["loss"], of_loss["usual"]])).tolist()
    with np.errstate(over="ignore"):
        return incident, Peak(float(np.exp(float(severity))), path, *losses)


def _largest(
    memory: History, rows: Rows, incidents: list[tuple[Incident, Peak]]
) -> tuple[float, int | None]:
    known = [(x.norm, x.step) for x, _ in incidents]
    known += zip(rows.norms.tolist(), rows.steps.tolist(), strict=True)
    if timeline := memory.get("timeline"):
        step = int(timeline["step_of_largest_norm"])
        known.insert(0, (float(timeline["largest_norm"]), step))
    finite = (each for each in known if math.isfinite(each[0]))
    norm, step = max(finite, key=lambda each: each[0], default=(0.0, 0))
    counts = memory["histogram"]
    top = float(bin_middles(counts).max(where=counts > 0, initial=0))
    return (norm, step) if norm >= top / 1.05 else (top, None)


def decode(memory: History, length: int, nonfinite_steps: int, paths: list[str]) -> Run:
    """`memory` is a watcher's `history["watch"]`, in NumPy arrays."""
    rows, window = _window(memory, length)
    peaks, usual_norms = None, np.zeros((0, 1 + len(paths)))
    if timeline := memory.get("timeline"):
        rows = _merged([_samples(timeline, length), rows])
        peaks, usual_norms = _peaks(timeline, length), timeline["usual_norms"]

    of_losses = _table(memory["loss"]["incidents"]) if "loss" in memory else {}
    incidents = [
        _incident(row, of_losses.get(step), paths)
        for step, row in sorted(_table(memory["incidents"]).items())
    ]
    is_idle = (memory["levels"]["seen"] == 0) & (window == 0).all(axis=0)
    return Run(
        length=length,
        nonfinite_steps=nonfinite_steps,
        paths=paths,
        rows=rows,
        window=window,
        incidents=incidents,
        incident_count=int(memory["incidents"]["total"]),
        histogram=memory["histogram"],
        without_gradient=[paths[i] for i in np.flatnonzero(is_idle[1:])],
        largest=_largest(memory, rows, incidents),
        peaks=peaks,
        usual_norms=usual_norms.astype(float),
    )
