"""Finds, with hindsight, whether a series ends above a level that it once had.

A level is the median of consecutive rows. The more rows, the less noise hides a lasting
shift, but the later that shift shows. So several widths are tried.
"""

import dataclasses
import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# They are odd, so that each level is a value that the run really had.
_WIDTHS = LEAST_ROWS, LEVEL_ROWS, _, _ = 5, 21, 81, 321
# Noise changes as a run goes on, so it is measured in this many neighbouring values.
NEIGHBOURS = 12
# Even the lowest of thousands of levels is within this many errors of the truth.
ERRORS = 5
# A leap is this many times the larger of the usual changes between two rows.
_LEAP = 4
# A difference of this share does not matter, and one of this share does not even show.
NEAR, SLIGHT = 0.1, 0.01


def tail_length(flags: np.ndarray) -> int:
    """How many of the last flags are set."""
    return int(np.argmin(np.r_[flags[::-1], False]))


def mostly_from(flags: np.ndarray, share: float = 0.5) -> int:
    """The row from which the flags that are set exceed their `share` by most."""
    leads = np.cumsum(np.r_[0, flags[::-1] - share])
    return len(flags) - int(np.argmax(leads))


def levels(values: np.ndarray, width: int) -> np.ndarray:
    """The level of the `width` rows from each row on."""
    return np.median(sliding_window_view(values, min(width, len(values))), axis=1)


def noise(values: np.ndarray, width: int = 1) -> float:
    """About the standard deviation, whatever a trend and a few spikes do.

    With a `width`, it is that of the levels of so many independent rows.
    """
    if len(values) < 3:
        return 0
    first, second = (np.median(np.abs(np.diff(values, n))) for n in (1, 2))
    # A median is less exact than a mean.
    return float(min(first, second / math.sqrt(3)) / math.sqrt(max(width / 1.75, 1)))


@dataclasses.dataclass(frozen=True)
class Rise:
    """How a series ends, compared with its best level."""

    steps: np.ndarray
    values: np.ndarray
    best: float
    best_row: int
    last: float
    width: int
    """That of the last level."""
    scale: float
    """A rise of half of this is large."""

    @property
    def gap(self) -> float:
        return self.last - self.best

    @property
    def height(self) -> float:
        """From this far above its best level, the series counts as up."""
        return min(self.gap, self.scale) / 2

    @functools.cached_property
    def start(self) -> int:
        """The row from which it has stayed up."""
        high = self.best + self.height
        row = np.flatnonzero(levels(self.values, self.width) <= high).max(initial=0)
        row = max(row, self.best_row)
        row += mostly_from(self.values[row : row + self.width + 1] > high)
        return int(np.clip(row, 1, len(self.values) - 1))

    @property
    def _lead_up(self) -> np.ndarray:
        end = max(self.start, LEVEL_ROWS)
        return self.values[max(end - NEIGHBOURS * LEAST_ROWS, 0) : end]

    @property
    def is_leap(self) -> bool:
        """Whether it went up within three rows, far faster than it usually moves."""
        before, after = np.split(self.values, [self.start])
        usual = np.quantile(np.abs(np.diff(self._lead_up)), 1 - NEAR, method="lower")
        jump = np.median(after[:3]) - np.median(before[-3:])
        return bool(jump >= max(self.height, _LEAP * usual))

    @functools.cached_property
    def onset(self) -> int:
        """The step after the last that is surely not part of the rise."""
        before = self.values[: self.start]
        each = levels(before, LEVEL_ROWS)
        slack = max(noise(self._lead_up), SLIGHT * self.height)
        if self.is_leap and each[-1] < self.best + self.height / 2:
            # It began a little before it could be seen.
            row = self.start - 2 * tail_length(before > each[-1] + 3 * slack)
        else:
            row = np.flatnonzero(each <= max(self.best, each.min()) + slack)[-1]
        return int(self.steps[max(row, 1) - 1]) + 1

    @property
    def is_sudden(self) -> bool:
        """Whether it was at its best level until a level or two before it was up."""
        rows = self.start - np.searchsorted(self.steps, self.onset)
        return bool(rows <= 2 * LEVEL_ROWS and (self.is_leap or self.start > rows + 1))

    @property
    def has_precedent(self) -> bool:
        """Whether it has come back from a rise at least half as high and as long."""
        each = levels(self.values, min(self.width, LEVEL_ROWS))
        near = max(self.best + NEAR * 2 * self.height, each.min())
        first, last = np.flatnonzero(each <= near)[[0, -1]]
        is_up = each[first : last + 1] > self.best + self.gap / 2
        edges = self.steps[first + np.flatnonzero(np.diff(is_up))]
        longest = (edges[1::2] - edges[:-1:2]).max(initial=-1)
        return bool(2 * longest >= self.steps[-1] - self.steps[last])

    @property
    def is_receding(self) -> bool:
        """Whether at its latest pace it would be back after twice as long again."""
        thirds = np.linspace(self.steps[self.start], self.steps[-1], 4)
        first, second = np.searchsorted(self.steps, thirds[1:3])
        earlier, later = (
            np.median(self.values[first : second + 1]),
            self.values[second:],
        )
        is_lower = np.quantile(later, 0.75) < earlier
        return bool(is_lower and 6 * (earlier - np.median(later)) > self.gap)


def _best_level(values: np.ndarray, widths: list[int]) -> tuple[float, float, int]:
    """The lowest upper bound on any level, with that level and its row."""
    found = []
    for width in widths:
        each = levels(values, width)
        row = int(np.argmin(each))
        end = max(row + width, LEVEL_ROWS)
        around = values[max(end - NEIGHBOURS * width, 0) : end]
        # Levels that wander are noisier than their rows suggest.
        spaced = each[row::-width][:NEIGHBOURS]
        wander = noise(spaced) if len(spaced) > LEAST_ROWS else 0
        error = max(noise(around, width), wander)
        found.append((each[row] + ERRORS * error, each[row], row))
    # A run that fails at once has only its first row to show for its level.
    early = values[: NEIGHBOURS * LEAST_ROWS]
    steps_up = np.diff([values[0], np.median(early), levels(early, LEAST_ROWS).max()])
    is_clear = steps_up.max() > ERRORS * noise(early)
    if is_clear and values[0] < np.quantile(values[LEAST_ROWS:], NEAR / 2):
        found.append((values[0], values[0], 0))
    return min(found)


def _last_level(
    values: np.ndarray, widths: list[int]
) -> list[tuple[float, float, int]]:
    """For each width a lower bound on the last level, with that level and the width.

    The bounds go by rank, since noise can grow a thousandfold with a rise.
    """
    found, high = [], math.inf
    for width in widths:
        ranks = width // 2 + math.isqrt(width) * np.arange(-1, 2)
        # A wide level lags behind a series that has just come back, so cap it.
        low, level, high = np.minimum(np.sort(values[-width:])[ranks], high)
        found.append((low, level, width))
    return found


def fall_to(values: np.ndarray, level: float, row: int) -> float:
    """How far a series fell from its start to a level that begins in `row`."""
    return max(values[0], np.median(values[: row + 1][:LEAST_ROWS])) - level


def find_rise(
    steps: np.ndarray, values: np.ndarray, scale: float | None = None
) -> Rise | None:
    """The rise in which finite `values` end, if it is beyond their noise.

    The default `scale` is the fall to the best level, or that level if it is larger.
    """
    if not (widths := [x for x in _WIDTHS if 2 * x <= len(values)]):
        return None
    most, best, row = _best_level(values, widths)
    around = (
        values[: row + LEAST_ROWS][-NEIGHBOURS * LEAST_ROWS :] if row else values[:0]
    )
    least, last, width = max(
        (low - 2 * noise(around, width), level, width)
        for low, level, width in _last_level(values, widths)
    )
    if least <= most or row > len(values) - 2 * LEAST_ROWS:
        return None
    scale = scale or max(fall_to(values, best, row), abs(best)) or last - best
    return Rise(steps, values, float(best), row, float(last), width, scale)
