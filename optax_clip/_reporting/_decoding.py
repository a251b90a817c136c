"""Decodes a watcher's history into a `Run`."""

import math

import numpy as np

from optax_clip._reporting._run import (
    Incident,
    Layer,
    Peak,
    Peaks,
    Rows,
    Run,
    bin_middles,
    merged,
)
from optax_clip._state import History
from optax_clip._watcher import _timeline
from optax_clip._watcher._incidents import NO_LOSS


def _norms(norms: np.ndarray) -> np.ndarray:
    return np.where(norms < 0, np.nan, norms.astype(float))


def _losses(losses: np.ndarray) -> np.ndarray:
    """NaN where no loss was given, and inf where it was not finite."""
    codes = [losses == NO_LOSS, losses == np.finfo(losses.dtype).max]
    return np.select(codes, [np.nan, np.inf], losses.astype(float))


def _window(memory: History, length: int) -> tuple[Rows, np.ndarray]:
    steps = np.arange(max(length - len(memory["recent"]), 0), length)
    norms = _norms(memory["recent"][steps % len(memory["recent"])])
    # A window that `migrate` began afresh holds zeros that the histogram never counted.
    unseen = max(np.sum(norms[:, 0] == 0) - memory["histogram"][0], 0)
    losses = np.full(len(steps), np.nan)
    if "loss" in memory:
        recent = memory["loss"]["recent"]
        losses = _losses(recent[steps % len(recent)])
    kept = slice(min(unseen, len(steps) - 1), None)
    return Rows(steps, norms[:, 0], losses).take(kept), norms[kept]


def _samples(timeline: History, length: int) -> Rows:
    steps, norms = _timeline.sampled_steps(), _norms(timeline["norms"])
    rows = Rows(steps, norms, _losses(timeline["losses"]))
    return rows.take((steps >= length - timeline["length"]) & (steps < length))


def _peaks(timeline: History, length: int) -> Peaks:
    edges = _timeline.PEAKS.edges()
    used = np.flatnonzero(
        (edges[1:] > length - timeline["length"]) & (edges[:-1] < length)
    )
    return Peaks(
        np.minimum(np.r_[edges[used], edges[used[-1:] + 1]], length),
        timeline["largest_norms"][used].astype(float),
        _losses(timeline["largest_losses"][used]),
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
    norm, *norms = _norms(row["norms"]).tolist()
    usual, *usuals = np.abs(row["usual"]).tolist()
    step, length = int(row["first_step"]), int(row["length"])
    layers = tuple(map(Layer, paths, norms, usuals))
    incident = Incident(step, length, norm, usual, layers).ranked()

    marked = np.flatnonzero(row["usual"] < 0)
    path = ["", *paths][marked[0]] if marked.size else None
    severity, losses = row["severity"], [math.nan, math.nan]
    if of_loss:
        severity = of_loss["of_norms"]
        losses = _losses(np.stack([of_loss["loss"], of_loss["usual"]])).tolist()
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
        rows = merged([_samples(timeline, length), rows])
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
