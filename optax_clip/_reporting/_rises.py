"""Finds, with hindsight, whether a series ends above a level that it once had."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A level is the median of this many rows, or of a third of a shorter run.
_LEVEL_ROWS = 20
# A rise must show in this many last rows, and exceed the noise by this factor.
LEAST_ROWS, _LEAST_DEVIATIONS = 5, 4.0
# Within this share of its scale, a series is back at its level.
_NEAR = 0.1


class Rise(NamedTuple):
    """How a series ends, compared with its best level."""

    best: float
    best_step: int
    last: float
    size: float
    """How far even the lower of the last values are above `best`, in its scale."""
    onset: int
    """The step after the last that is surely not part of the rise."""
    rows: int
    """For how many rows the series has been away from `best`."""
    has_precedent: bool
    """Whether the series has come back from a rise about as high and as long."""
    is_receding: bool
    """Whether at its latest pace it would be back after twice as long again."""


class _Level(NamedTuple):
    gap: float
    """How far the end of the series is above it."""
    value: float
    row: int
    noise: float = 0.0


def tail_length(flags: np.ndarray) -> int:
    """How many of the last flags are set."""
    return int(np.argmin(np.r_[flags[::-1], False]))


def stretches(flags: np.ndarray) -> np.ndarray:
    """A row with the start and the end of each stretch of set flags."""
    return np.flatnonzero(np.diff(np.r_[False, flags, False])).reshape(-1, 2)


def _medians(values: np.ndarray, rows: int) -> np.ndarray:
    return np.median(sliding_window_view(values, rows), axis=1)


def noise_of(values: np.ndarray) -> float:
    """About the standard deviation, whatever the trend and a few spikes do."""
    return float(np.median(np.abs(np.diff(values)))) if len(values) > 1 else 0.0


def _best_level(values: np.ndarray, width: int, is_from_start: bool) -> _Level | None:
    """The lowest level that the end of the series is clearly above."""
    end = max(np.quantile(values[-width:], 0.25), values[-LEAST_ROWS:].min())
    levels = _medians(values, width)
    row = int(np.argmin(levels))
    noise = noise_of(values[max(row - 2 * width, 0) : row + width])
    found = []
    if end - levels[row] > _LEAST_DEVIATIONS * noise:
        found.append(_Level(end - levels[row], levels[row], row, noise))
    if is_from_start:
        # A run that fails at once never holds a level for long. A shorter one counts if
        # nearly all later rows are above it, and the first row alone if all are.
        head = min(5 * width, len(values) // 2)
        short = _medians(values[:head], LEAST_ROWS)
        if short.min() < np.quantile(values[head:], 0.02):
            found.append(_Level(end - short.min(), short.min(), int(short.argmin())))
        found.append(_Level(values[width:].min() - values[0], values[0], 0))
    return max((level for level in found if level.gap > 0), default=None)


def _loss_scale(steps: np.ndarray, losses: np.ndarray, best: _Level) -> float:
    """The best loss, or how far the loss fell to reach it, whichever is larger."""
    # The first few steps often remove most of a loss, and say little about the rest.
    first = np.searchsorted(steps, steps[best.row] / 50)
    early = np.median(losses[first : best.row + 1][:LEAST_ROWS])
    return max(early - best.value, abs(best.value)) or best.gap


def _onset(values: np.ndarray, start: int, best: _Level, near: float) -> int:
    """The first row of a rise that has left the best level by row `start`."""
    before = values[max(start - _LEVEL_ROWS, 0) : start]
    noise = max(best.noise, noise_of(values[max(start - 3 * _LEVEL_ROWS, 0) : start]))
    usual, after = np.median(before), np.median(values[start : start + LEAST_ROWS])
    jump = after - usual
    raised = tail_length(before > usual + max(3 * noise, near / 10))
    if jump > max(6 * noise, near, 8 * (before[-1] - usual)):
        return max(start - 2 * raised, 1)
    # A gradual rise began before it could be seen, so go well back.
    levels = _medians(values[:start], min(start, _LEVEL_ROWS))
    is_near = levels <= max(best.value, levels.min()) + max(noise, near / 10)
    return max(int(np.flatnonzero(is_near)[-1]), 1)


def _is_receding(steps: np.ndarray, values: np.ndarray, gap: float) -> bool:
    """Compares the last third of a rise with the third before it."""
    first, second = np.searchsorted(steps, np.linspace(steps[0], steps[-1], 4)[1:3])
    earlier, later = np.median(values[first : second + 1]), values[second:]
    is_lower = np.quantile(later, 0.75) < earlier
    return bool(is_lower and 6 * (earlier - np.median(later)) > gap)


def find_rise(steps: np.ndarray, values: np.ndarray, *, is_loss: bool) -> Rise | None:
    """The rise in which losses, or logarithms of norms, end. `values` are finite.

    The scale of a norm is a factor of ten.
    """
    if len(values) < 2 * LEAST_ROWS:
        return None
    width = min(len(values) // 3, _LEVEL_ROWS)
    if not (best := _best_level(values, width, is_loss and steps[0] == 0)):
        return None
    scale = _loss_scale(steps, values, best) if is_loss else math.log(10)
    if best.gap < _NEAR * scale:
        return None

    near = min(max(_NEAR * scale, 3 * best.noise), best.gap / 2)
    smooth = _medians(np.pad(values, LEAST_ROWS // 2, "edge"), LEAST_ROWS)
    is_away = (smooth > best.value + near) & (np.arange(len(values)) > best.row)
    is_away[-LEAST_ROWS:] = True
    *earlier, (start, end) = stretches(is_away)
    return Rise(
        best=float(best.value),
        best_step=int(steps[best.row]),
        last=float(np.median(values[max(start, end - width) :])),
        size=float(best.gap / scale),
        onset=int(steps[_onset(values, start, best, near) - 1]) + 1,
        rows=int(end - start),
        has_precedent=any(
            2 * (steps[b - 1] - steps[a] + 1) >= steps[-1] - steps[start] + 1
            and 2 * (np.median(values[a:b]) - best.value) >= best.gap
            and smooth[b:start].min() <= best.value + near / 3
            for a, b in earlier
        ),
        is_receding=_is_receding(steps[start:], values[start:], best.gap),
    )
