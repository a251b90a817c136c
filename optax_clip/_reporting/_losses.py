"""What the course of a loss says about a run."""

from typing import NamedTuple

import numpy as np

from optax_clip._reporting._rises import (
    ERRORS,
    LEAST_ROWS,
    LEVEL_ROWS,
    NEAR,
    NEIGHBOURS,
    SLIGHT,
    Rise,
    fall_to,
    find_rise,
    levels,
    noise,
)
from optax_clip._reporting._run import Rows, Run

# Trouble that has lasted this many steps is taken to stay.
LASTING_STEPS = 20
# A value has leapt, or run away, once it has grown by this factor.
LARGE_FACTOR = 10
# A loss has settled once it has stayed low for this many steps.
_SETTLED_STEPS = 100
# A random walk seldom moves by this many times the noise of its levels.
_WANDER = 20
# Levels wander if they are this many times noisier than those of independent rows.
_CORRELATED = 3
# A loss is low while it is within this share of its fall from its best.
_LOW = 1 / 4
# Rows of some height are nothing new if more than this share were as high.
_COMMON = 0.02
# This share of a value is lost in the rounding of float32.
ROUNDING = 1e-6


class Course(NamedTuple):
    """The levels that a user can find in a chart of the loss."""

    first: float
    best: float
    last: float
    has_fallen: bool
    improved_until: int
    """The step from which it has been about as good as at its end."""

    @property
    def share_left(self) -> float:
        """Of the first loss. A healthy gradient may shrink as much."""
        return self.last / self.first if 0 < self.last < self.first else 1


def finite_losses(rows: Rows) -> Rows:
    rows = rows.take(np.isfinite(rows.losses))
    # This keeps their sums and differences finite.
    return rows._replace(losses=np.clip(rows.losses, -1e300, 1e300))


def course(rows: Rows) -> Course | None:
    steps, _, losses = finite_losses(rows)
    if not len(losses):
        return None
    # A level spans at most a fifth of the run.
    width = max(
        (x for x in (LEAST_ROWS, LEVEL_ROWS) if 5 * x <= len(losses)), default=1
    )
    each = levels(losses, width)
    first, best, last, row = losses[0], each.min(), each[-1], int(np.argmin(each))
    if rise := find_rise(steps, losses):
        best, last, row = rise.best, rise.last, rise.best_row
    fall = fall_to(losses, best, row)
    is_clear = fall > ERRORS * noise(losses[: row + width]) or find_rise(steps, -losses)
    has_fallen = bool(is_clear and first - best > SLIGHT * abs(first))
    # A loss that runs away downwards is no progress.
    progress = abs(first - last) if last > -abs(first) / SLIGHT else np.inf
    is_as_good = each <= each[-1] + NEAR / 2 * progress
    return Course(first, best, last, has_fallen, int(steps[np.argmax(is_as_good)]))


def is_harmless(run: Run, rise: Rise) -> bool:
    """Whether a rise is too small to matter, and no lasting effect of an incident."""
    if abs(rise.best) < rise.gap < SLIGHT * rise.scale:
        return rise.has_precedent  # A fitted model loses and regains its last digits.
    follows_incident = run.incident_at(rise.steps[rise.start] - LEAST_ROWS)
    is_small = rise.gap < NEAR * abs(rise.best)
    return is_small and (rise.is_receding or not follows_incident)


def _bursts(run: Run, rise: Rise, norms: np.ndarray) -> tuple[bool, bool]:
    """Whether within a few steps the norm grew tenfold with the loss, and the loss did.

    The loss must then be as high as it ends, which one that grows evenly is not.
    """
    own = rise.steps if run.log_steps is None else run.log_steps[rise.steps]
    first, end = np.searchsorted(own, own[rise.start] + LASTING_STEPS * np.r_[-1, 1])
    before, after = np.split(rise.values[first:end], [rise.start - first])
    if not len(before) or np.median(after) <= before.max():
        return False, False
    was, now = np.split(np.fmin(norms[:end], 1e300), [rise.start])
    height = np.median(after) - rise.best
    return (
        levels(now, LEAST_ROWS).max() / LARGE_FACTOR > np.quantile(was, 0.75) > 0,
        height > max(LARGE_FACTOR * rise.scale, (1 - NEAR) * rise.gap)
        and rise.start < LEAST_ROWS <= len(after)
        and rise.values[-LEAST_ROWS:].min() > rise.best,
    )


def _progress(rise: Rise) -> float:
    """How far the loss fell, if it then settled as a supervised one does, or else 0.

    Those of reinforcement learning and GANs also fall and rise. But they wander or
    spike, turn without settling, fall to about zero, or start there and stay below it.
    """
    losses = rise.values[: rise.start]
    fall = fall_to(losses, rise.best, rise.best_row)
    width = max(len(losses) // NEIGHBOURS, 2 * LEAST_ROWS)
    wander = noise(levels(losses, width)[::width])
    is_wandering = wander > _CORRELATED * noise(losses, width)
    if is_wandering and min(fall, rise.gap) < _WANDER * wander:
        return 0
    if np.mean(losses[rise.best_row :] > LARGE_FACTOR * abs(rise.last) + fall) > SLIGHT:
        return 0
    nearest_zero = rise.best if rise.last > 0 else np.abs(losses[:LEAST_ROWS]).min()
    low = rise.steps[
        np.flatnonzero(levels(losses, LEVEL_ROWS) <= rise.best + _LOW * fall)
    ]
    if 0 <= nearest_zero < NEAR * fall or fall < NEAR * abs(rise.best) or not len(low):
        return 0
    climb = rise.steps[rise.start] - low[-1]
    return fall if np.ptp(low) >= max(_SETTLED_STEPS, 2 * climb) else 0


def _is_far(rise: Rise, with_norm: bool, fall: float) -> bool:
    """Harder data can cost nearly half of the scale. With other signs, less will do."""
    if with_norm or NEAR * rise.scale < rise.best < rise.gap:  # Or the loss doubled.
        return rise.gap >= rise.scale / 4
    is_back_at_start = fall and rise.gap >= (1 - _LOW) * fall
    return rise.gap >= rise.scale / (3 if is_back_at_start else 2)


def _is_abrupt(rise: Rise) -> bool:
    """Whether the loss alone rose as no moving target would make it."""
    if abs(rise.values[0]) <= ROUNDING:
        return False  # A policy's objective starts at zero, and rises from there.
    if rise.gap * ROUNDING > rise.scale:
        return True
    # A log's first row may just be too low, if the loss falls from the second on.
    learns = rise.start == 1 and find_rise(rise.steps[1:], -rise.values[1:])
    return rise.is_leap and not learns


def why_unsure(run: Run, rise: Rise, norms: np.ndarray) -> str | None:
    """Why a lasting rise of the loss may be no divergence, if there is a reason."""
    if rise.has_precedent:
        return "it has come back from such a rise before"
    # Little is lost with a run that failed in its first quarter, or is worse than new.
    if rise.gap < rise.scale and rise.is_receding and 4 * rise.onset > run.length:
        return "it is falling again"
    age = run.step(run.length - 1) - run.step(rise.steps[rise.start])
    if rise.gap < rise.scale and rise.is_sudden and age < _SETTLED_STEPS:
        return "it may yet adapt, as after a change of data"
    (with_norm, exploded), fall = _bursts(run, rise, norms), _progress(rise)
    if not _is_far(rise, with_norm, fall):
        return "a change of data or a restart of the schedule could do as much"
    # Each new target of Q-learning gives a leap, like many before it.
    earlier = rise.values[rise.best_row // 2 : rise.start]
    is_new = np.mean(earlier >= rise.last - NEAR * rise.gap) <= _COMMON
    if fall or (is_new and (with_norm or exploded or _is_abrupt(rise))):
        return None
    return (
        "that may be a failure, or be normal for a loss whose targets move, as in "
        "reinforcement learning or a GAN"
    )
