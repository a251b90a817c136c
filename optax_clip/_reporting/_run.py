"""What is known of a run, in NumPy arrays."""

import dataclasses
import math
import sys
from typing import NamedTuple

import numpy as np

from optax_clip._reporting._rises import ERRORS, LEAST_ROWS, mostly_from, noise
from optax_clip._watcher._incidents import BINS_PER_DOUBLING

# An incident's usual norm and loss are means over about this many steps before it.
_USUAL_STEPS = 16
_NEARLY_ALL = 0.9


class Layer(NamedTuple):
    """One layer in the first step of an incident.

    Attributes:
        path: The leaf's path, with the layer's index if the leaf is a stack.
        norm: Its norm in that step.
        usual: The geometric mean of its recent norms, or 0 if it had none.
    """

    path: str
    norm: float
    usual: float


class Incident(NamedTuple):
    """Unusual steps in a row, with the norms of the first.

    Attributes:
        step: The number of earlier updates.
        length: How many steps it lasted.
        norm: The global norm in its first step.
        usual: The geometric mean of the recent global norms, or 0 if there were none.
        layers: Those that are not finite first, then by `norm / usual`.
    """

    step: int
    length: int
    norm: float
    usual: float
    layers: tuple[Layer, ...]

    def prominence(self, layer: Layer) -> float:
        """`norm / usual`. A layer without a usual norm is held to the whole tree's."""
        if not math.isfinite(layer.norm):
            return math.inf
        return min(layer.norm / (layer.usual or self.usual or 1), sys.float_info.max)

    def ranked(self) -> "Incident":
        """The same incident, with its most prominent layers first."""
        layers = sorted(self.layers, key=self.prominence, reverse=True)
        return self._replace(layers=tuple(layers))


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
    log_end: int | None = None
    """A log's last step, if it goes on well past its last norm."""
    is_clipped: bool = False
    """Whether a log's norms are from after clipping."""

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

    def last_raised(self, incident: Incident, peak: Peak) -> int:
        """The last step of an incident, with hindsight.

        The watcher takes a rise that lasts for a new level, and ends the incident.
        """
        end = incident.step + incident.length
        steps, norms, losses = self.rows.take(self.rows.steps >= end)
        is_up = np.zeros(len(steps), bool)
        if incident.norm > 2 * incident.usual > 0:
            is_up |= norms > math.sqrt(incident.norm) * math.sqrt(incident.usual)
        jump = peak.loss - peak.usual_loss
        if jump > ERRORS * noise(np.clip(losses[np.isfinite(losses)], -1e300, 1e300)):
            is_up |= losses > peak.usual_loss + jump / 2
        count = len(is_up) - mostly_from(is_up[::-1])
        is_sure = count >= LEAST_ROWS and is_up[0]
        return int(steps[count - 1]) if is_sure else end - 1

    def quantile(self, q: float, counts: np.ndarray | None = None) -> float:
        """That of all finite norms, or of other `counts` for the histogram's bins."""
        if self.log_rows is not None:
            norms = self.log_rows.norms[np.isfinite(self.log_rows.norms)]
            return float(np.quantile(norms, q)) if len(norms) else math.nan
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
        return merged(parts)


def bin_middles(counts: np.ndarray) -> np.ndarray:
    """The norm that each bin of a histogram stands for."""
    bins = np.arange(counts.size)
    return np.where(
        bins, np.exp2((bins - counts.size // 2 + 0.5) / BINS_PER_DOUBLING), 0
    )


def merged(parts: list[Rows]) -> Rows:
    """Of two rows for the same step, the first is kept."""
    rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))
    return rows.take(np.unique(rows.steps, return_index=True)[1])
