"""Says how a run ended. A state and a log go through the same rules.

Each rule looks for one kind of trouble. Where a healthy run may well look the same, it
says "unclear".
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from optax_clip._reporting._losses import (
    LARGE_FACTOR,
    LASTING_STEPS,
    ROUNDING,
    Course,
    course,
    finite_losses,
    is_harmless,
    why_unsure,
)
from optax_clip._reporting._rises import (
    LEAST_ROWS,
    LEVEL_ROWS,
    NEAR,
    SLIGHT,
    Rise,
    find_rise,
    mostly_from,
    tail_length,
)
from optax_clip._reporting._run import Rows, Run
from optax_clip._reporting._words import apart, counted, number, percent
from optax_clip._watcher._incidents import WARMUP

Status = Literal["healthy", "recovered", "diverged", "stalled", "unclear"]

# A loss scaler skips far less than this share of the steps.
_MANY_SKIPPED = 1 / 4
# A gradient is as good as gone at this share of its first level.
_GONE = 1e-4

_DEAD_UNITS = "Look for dead units, a `stop_gradient` or a loss that underflows."
_WAIT = "Ask again after more steps."
_SEE_LOSS = "Only the loss can tell whether that did harm."
_EVALUATE = "A held-out metric or the return would settle it."


class Verdict(NamedTuple):
    status: Status
    reason: str
    advice: str = ""
    onset: int | None = None
    is_sudden: bool = True


class Skips(NamedTuple):
    """The steps in a row that a guard has skipped at the end of the run."""

    steps: int
    cause: str
    in_accumulator: bool
    """Whether a NaN stays in a `MultiSteps` around the guard, and not in weights."""


def _lasts(run: Run, first: int) -> bool:
    """Whether the steps from `first` on are enough to judge. A log may have gaps."""
    if run.length - first < LEAST_ROWS:
        return False
    return run.step(run.length - 1) - run.step(first) + 1 >= LASTING_STEPS


def _after(rows: Rows, row: int) -> int:
    """The first step that may be like a row, since those between rows are unknown."""
    return int(rows.steps[row - 1]) + 1 if row else 0


def _last(run: Run, first: int) -> str:
    count, noun = run.length - first, "step" if run.log_steps is None else "row"
    return f"the last {noun if count == 1 else counted(count, noun)}"


def _nonfinite(run: Run, rows: Rows, skips: Skips | None) -> Verdict | None:
    is_bad, loss = rows.is_nonfinite, rows.losses[-1]
    start = mostly_from(is_bad, _MANY_SKIPPED)
    if not is_bad[start:][-LEVEL_ROWS:].any():
        return None
    since = course(rows.take(slice(start, None)))
    if not skips and np.isfinite(loss) and since and since.has_fallen:
        return None  # A mean over steps of which a loss scaler skipped some.
    onset = _after(rows, start)
    unbroken = _after(rows, len(is_bad) - tail_length(is_bad))
    unbroken = max(unbroken, run.length - run.nonfinite_steps)
    onset = unbroken if is_bad[start:].all() else onset
    what = "loss" if np.isinf(loss) else "gradient"
    reason = f"the {what} was not finite in {_last(run, unbroken)}"
    if _lasts(run, unbroken):
        if skips and (np.isfinite(loss) or skips.in_accumulator):
            advice = "The backward pass may have overflowed."
            return Verdict("stalled", f"{reason}, which were skipped", advice, onset)
        if np.isfinite(loss) and np.isinf(rows.norms[-1]):
            advice = "A loss scaler may have skipped all steps, or one in each row."
            return Verdict("unclear", f"{reason}, but the loss was", advice, onset)
    elif _lasts(run, onset) or not is_bad[-1]:
        reason = f"{percent(is_bad[start:].mean())} of the latest steps were not finite"
        return Verdict("unclear", reason, "Look at any loss scale.", onset)
    elif any(
        run.length - onset <= x.length < run.length - x.step
        and (peak.loss == math.inf if what == "loss" else peak.is_nonfinite)
        for x, peak in run.incidents
    ):
        return None  # It has come back from as many such steps before.
    elif skips or np.isfinite(loss) or (np.isnan(loss) and np.isinf(rows.norms[-1])):
        return Verdict("unclear", f"{reason}, so it is too early to tell", _WAIT, onset)
    return Verdict("diverged", reason, onset=onset)


def _skipped(run: Run, rows: Rows, skips: Skips | None) -> Verdict | None:
    if not (skips and _lasts(run, onset := run.length - skips.steps)):
        return None
    if rows.is_nonfinite[-len(run.window) :].all():
        return None  # The timeline knows better when those steps began.
    reason = f"the guard skipped {_last(run, onset)}, because {skips.cause}"
    return Verdict("stalled", reason, "If they are healthy, loosen the guard.", onset)


def _vanished(run: Run, rows: Rows, loss: Course | None) -> Verdict | None:
    first = rows.norms[(rows.norms > 0) & np.isfinite(rows.norms)][:LEVEL_ROWS]
    usual = np.median(first) * (loss.share_left if loss else 1) if len(first) else 0
    is_gone = rows.norms <= _GONE * usual
    start = mostly_from(is_gone)
    if start == len(is_gone) or not _lasts(run, onset := _after(rows, start)):
        return None
    size = np.median(rows.norms[start:][is_gone[start:]])
    if not rows.norms[start:].any():  # The histogram counts zeros between the rows too.
        onset = max(onset, run.length - int(run.histogram[0]))
    how = f"about {number(size)}" if size else "exactly zero"
    most = "" if is_gone[start:].all() else "most of "
    reason = f"the gradient was {how} in {most}{_last(run, onset)}"
    is_sudden = not start or rows.norms[start - 1] > SLIGHT * usual
    is_final = 2 * tail_length(is_gone) > len(is_gone) - start
    if loss and onset and abs(loss.first) <= ROUNDING:
        is_sure = False  # A policy has no gradient while its rewards are all alike.
    elif loss and not loss.has_fallen:
        is_sure = is_final or 2 * onset < run.length
    else:
        is_sure = is_final and (is_sudden or not size)  # Or else it has converged.
    if is_sure and size <= ROUNDING * usual:
        return Verdict("stalled", reason, _DEAD_UNITS, onset, is_sudden)
    advice = f"{_DEAD_UNITS[:-1]}, unless nothing was left to learn."
    return Verdict("unclear", reason, advice, onset, is_sudden)


def _zero_loss(run: Run, rows: Rows) -> Verdict | None:
    """A loss that fell to zero by itself was small before, and its norm still moves."""
    start = len(rows.steps) - tail_length(rows.losses == 0)
    if len(rows.steps) - start < LEAST_ROWS or not _lasts(run, _after(rows, start)):
        return None
    onset, norms = _after(rows, start), rows.norms[start:]
    has_dropped = start and rows.losses[start - 1] > NEAR * rows.losses[0] > 0
    if not (has_dropped or np.allclose(norms, norms[-1], atol=0)):
        return None
    reason = f"the loss was exactly 0 in {_last(run, onset)}"
    advice = "Some trainers log NaN like that. Look at the weights."
    return Verdict("unclear", reason, advice, onset)


def _risen_loss(run: Run, rows: Rows) -> Verdict | None:
    steps, norms, losses = finite_losses(rows)
    if not (rise := find_rise(steps, losses)) or is_harmless(run, rise):
        return None
    reason = "the loss rose from {} to {}".format(*apart(rise.best, rise.last))
    verdict = Verdict("unclear", reason, _EVALUATE, rise.onset, rise.is_sudden)
    if not _lasts(run, steps[rise.start]):
        return verdict._replace(reason=f"{reason}, but only just now", advice=_WAIT)
    if doubt := why_unsure(run, rise, norms):
        return verdict._replace(reason=f"{reason}, but {doubt}")
    return verdict._replace(status="diverged", advice="")


def norm_rise(rows: Rows) -> Rise | None:
    """It is measured in the logarithm of the norm."""
    steps, norms, _ = rows.take(np.isfinite(rows.norms) & (rows.norms > 0))
    return find_rise(steps, np.log(norms), math.log(LARGE_FACTOR))


def _risen_norm(run: Run, rows: Rows, loss: Course | None) -> Verdict | None:
    """A norm may grow as a run learns, so this looks only at the steps after that."""
    rise = norm_rise(rows.take(rows.steps >= (loss.improved_until if loss else 0)))
    was, now = run.earlier_and_last_norms()
    if rise and rise.gap >= rise.scale and not rise.has_precedent:
        (was, now), when = np.exp([rise.best, rise.last]), (rise.onset, rise.is_sudden)
    elif now / LARGE_FACTOR >= was > 0:
        when = 0, False
    else:
        return None
    if loss and loss.share_left < SLIGHT and now < rows.norms[0]:
        return None  # It is still small, as is the loss.
    reason = f"the norm rose from {number(was)} to {number(now)} and stayed there"
    reason += ", while the loss stood still or ran away" * bool(loss)
    return Verdict("unclear", reason, _EVALUATE if loss else _SEE_LOSS, *when)


def early_jump(run: Run) -> str | None:
    """Describes a spike that came before the watcher knew the usual norm, if any."""
    if run.incident_count or not run.is_whole:
        return None
    steps, norms, _ = run.rows.take(run.rows.norms > 0)
    for row in range(1, min(WARMUP, len(norms))):
        before = norms[:row].max()
        # A norm that rises to its usual level in a warm-up is no spike.
        if norms[row] * SLIGHT > before and norms[row] * SLIGHT > run.quantile(0.75):
            return (
                f"norm jumped from {number(before)} to {number(norms[row])} in step "
                f"{run.step(steps[row]):,}, too early to count as an incident"
            )
    return None


def _too_little(run: Run, loss: Course | None) -> Verdict | None:
    if run.length < 2 * LEAST_ROWS or not _lasts(run, 0):
        return Verdict("unclear", "the run is too short to tell")
    advice = "A log may leave NaN out, so the run may have failed there."
    if run.log_end is not None:
        reason = f"the log goes on to step {run.log_end:,}, but its norms end here"
        return Verdict("unclear", reason, advice, run.length)
    if loss and run.log_rows:
        given = np.flatnonzero(~np.isnan(run.log_rows.losses))
        missing = run.length - (onset := int(given[-1]) + 1)
        if missing >= 2 * np.diff(given[-10:]).max(initial=1):
            reason = f"{_last(run, onset)} have no loss"
            return Verdict("unclear", reason, advice, onset)
    for incident, peak in run.incidents[-1:]:
        if incident.step + incident.length == run.length and not peak.is_nonfinite:
            reason = "the run ends in an incident, so it is too early to tell"
            return Verdict("unclear", reason, _WAIT, incident.step)
    if not loss and (jump := early_jump(run)):
        return Verdict("unclear", f"the {jump}", _SEE_LOSS)
    return None


def _with_incidents(run: Run, onset: int) -> int:
    """Moves an onset to the start of the incidents that lead up to it."""
    for incident, _ in reversed(run.incidents):
        if incident.step < onset < incident.step + incident.length + LASTING_STEPS:
            onset = incident.step
    return onset


def judge(run: Run, loss: Course | None, skips: Skips | None = None) -> Verdict:
    """The first rule that is sure gives the status, and the earliest the onset."""
    if not run.length:
        return Verdict("unclear", "no step has been recorded")
    rows = run.evidence()
    found = (
        _nonfinite(run, rows, skips),
        _vanished(run, rows, loss),
        _skipped(run, rows, skips),
        _risen_loss(run, rows),
        _zero_loss(run, rows),
    )
    if verdicts := [*filter(None, found)]:
        verdict = min(verdicts, key=lambda x: x.status == "unclear")
        first = min(verdicts, key=lambda x: x.onset or 0)
        before = rows.take(rows.steps < first.onset)
        # A norm that ran away may have led up to it.
        run_up = run.is_whole and _risen_norm(run, before, course(before))
        *_, onset, is_sudden = run_up or first
        onset = _with_incidents(run, onset or 0)
        return verdict._replace(onset=onset, is_sudden=is_sudden)
    if doubt := _risen_norm(run, rows, loss) or _too_little(run, loss):
        return doubt
    if count := run.incident_count:
        reason = f"the run went on as before after {counted(count, 'incident')}"
        return Verdict("recovered", reason)
    return Verdict("healthy", "there was no incident, and no lasting trouble")
