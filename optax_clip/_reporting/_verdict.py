"""Says how a run ended. A state and a log go through the same rules."""

import math
from typing import Literal, NamedTuple

import numpy as np

from optax_clip._reporting._rises import (
    LEAST_ROWS,
    Rise,
    find_rise,
    noise_of,
    tail_length,
)
from optax_clip._reporting._run import Rows, Run
from optax_clip._reporting._words import counted, number, percent
from optax_clip._watcher._incidents import WARMUP

Status = Literal["healthy", "recovered", "diverged", "stalled", "unclear"]

# Trouble that has lasted this many steps is taken to stay.
LASTING_STEPS = 20
# A rise of the loss of the first size is a divergence, and one of the second is so even
# if the loss is falling again.
_LARGE_RISE, _HOPELESS_RISE = 1 / 3, 3.0
_LARGE_NORM_RISE = 10.0
# A loss has jumped if it stays above its earlier values by this many times its noise.
_LEAST_JUMP = 4.0
# Early in a run, a norm stands out only at this many times all before it.
_EARLY_JUMP = 100.0

GO_BACK = "Go back to a checkpoint from before step {onset:,}"
_LOWER_RATE = f"{GO_BACK}, and try a lower learning rate."
_UNLESS_CHANGED = (
    f"Unless the data or the schedule changed there: {_LOWER_RATE.lower()}"
)
_WAIT = "Keep the older checkpoints, and ask again after more steps."


class Verdict(NamedTuple):
    status: Status
    reason: str
    advice: str = ""
    """It may hold `{onset}`."""
    onset: int | None = None


class Skips(NamedTuple):
    """The steps in a row that a guard has skipped at the end of the run."""

    steps: int
    cause: str
    in_accumulator: bool
    """Whether a NaN stays in a `MultiSteps` around the guard, and not in weights."""


def _lasts(run: Run, rows: int) -> bool:
    """Whether so many last rows are enough to judge. A log may leave steps out."""
    rows = min(rows, run.length)
    if rows < LEAST_ROWS:
        return False
    return run.step(run.length - 1) - run.step(run.length - rows) + 1 >= LASTING_STEPS


def _tail(run: Run, rows: Rows, flags: np.ndarray, most: int) -> int:
    """For how many last steps `flags` may hold, given that `most` steps have them."""
    count = tail_length(flags)
    start = int(rows.steps[-count - 1]) + 1 if count < len(flags) else 0
    return min(run.length - start, most) if count else 0


def _last(run: Run, count: int) -> str:
    noun = "step" if run.log_steps is None else "row"
    return f"the last {noun if count == 1 else counted(count, noun)}"


def norm_rise(rows: Rows) -> Rise | None:
    """It is measured in the logarithm of the norm."""
    rows = rows.take(np.isfinite(rows.norms) & (rows.norms > 0))
    return find_rise(rows.steps, np.log(rows.norms), is_loss=False)


def early_jump(run: Run) -> str | None:
    """Describes a spike that came before the watcher knew the usual norm, if any."""
    if run.incident_count or not run.is_whole:
        return None
    steps, norms, _ = run.rows.take(run.rows.norms > 0)
    for row in range(1, min(WARMUP, len(norms))):
        before = norms[:row].max()
        # A norm that rises to its usual level in a warm-up is no spike.
        if norms[row] / _EARLY_JUMP > max(before, run.quantile(0.75)):
            return (
                f"norm jumped from {number(before)} to {number(norms[row])} in step "
                f"{run.step(steps[row]):,}, too early to count as an incident"
            )
    return None


def _finite_losses(rows: Rows) -> Rows:
    rows = rows.take(np.isfinite(rows.losses))
    # This keeps their sums and differences finite.
    return rows._replace(losses=np.clip(rows.losses, -1e300, 1e300))


def _usable_losses(rows: Rows) -> Rows:
    """The rows with a finite loss, or none if the loss is no measure of progress."""
    rows = _finite_losses(rows)
    sizes = np.abs(rows.losses)
    # A policy's objective starts at zero, up to rounding, and healthy ones rise.
    if len(sizes) and sizes[0] <= min(1e-6, 1e-3 * np.median(sizes)):
        return rows.take(slice(0))
    return rows


def _longest_overflow(run: Run, of_loss: bool) -> int:
    """The longest incident that was not finite, and from which the run came back."""
    lengths = (
        incident.length
        for incident, peak in run.incidents
        if incident.step + incident.length < run.length
        and (peak.loss == math.inf if of_loss else peak.is_nonfinite)
    )
    return max(lengths, default=0)


def _nonfinite(run: Run, rows: Rows, skips: Skips | None) -> Verdict | None:
    count = _tail(run, rows, rows.is_nonfinite, run.nonfinite_steps)
    if not count:
        return None
    onset, loss = run.length - count, rows.losses[-1]
    what = "loss" if np.isinf(loss) else "gradient"
    reason = f"the {what} was not finite in {_last(run, count)}"
    if _lasts(run, count):
        if skips and (np.isfinite(loss) or skips.in_accumulator):
            advice = f"{GO_BACK}, or look for an overflow in the backward pass."
            return Verdict("stalled", f"{reason}, which were skipped", advice, onset)
    elif count <= _longest_overflow(run, of_loss=what == "loss"):
        return None
    elif skips or np.isfinite(loss):
        return Verdict("unclear", f"{reason}, so it is too early to tell", _WAIT, onset)
    return Verdict("diverged", reason, _LOWER_RATE, onset)


def _mostly_nonfinite(run: Run, rows: Rows) -> Verdict | None:
    """A few finite steps among many that are not finite are no recovery."""
    is_bad = rows.is_nonfinite
    start = len(is_bad) - 1 - np.argmax(np.cumsum(np.where(is_bad, 1, -1)[::-1]))
    onset = int(rows.steps[start - 1]) + 1 if start else 0
    share = is_bad[start:].mean()
    is_mostly_bad = is_bad[-LASTING_STEPS:].mean() > 0.5
    if not is_mostly_bad or share == 1 or not _lasts(run, run.length - onset):
        return None
    reason = f"about {percent(share)} of the latest steps were not finite"
    advice = f"Look at any loss scale. If it goes on: {_LOWER_RATE.lower()}"
    return Verdict("unclear", reason, advice, onset)


def _stall(run: Run, rows: Rows, skips: Skips | None) -> Verdict | None:
    zeros = _tail(run, rows, rows.norms == 0, int(run.histogram[0]))
    if _lasts(run, zeros):
        advice = "Look for dead units, a `stop_gradient` or a loss that underflows."
        if zeros < run.length:
            advice += f" {GO_BACK}."
        reason = f"the gradient was exactly zero in {_last(run, zeros)}"
        return Verdict("stalled", reason, advice, run.length - zeros)
    if skips and _lasts(run, skips.steps):
        reason = f"the guard skipped {_last(run, skips.steps)}, because {skips.cause}"
        advice = f"{GO_BACK}, or loosen the guard if those steps are healthy."
        return Verdict("stalled", reason, advice, run.length - skips.steps)
    return None


def _loss_verdict(run: Run, rows: Rows, has_large_norm: bool) -> Verdict | None:
    rise = find_rise(rows.steps, rows.losses, is_loss=True)
    if rise is None:
        return None
    reason = f"the loss rose from {number(rise.best)} and ended at {number(rise.last)}"
    once_trained = rise.onset > run.length / 4
    if not _lasts(run, rise.rows):
        doubt = "but it is too early to tell whether it will come back"
    elif rise.has_precedent:
        doubt = "but it has come back from such a rise before"
    elif rise.is_receding and rise.size < _HOPELESS_RISE and once_trained:
        doubt = "but it is falling again"
    elif rise.size < _LARGE_RISE and not has_large_norm:
        reason += ", which is not far"
        return Verdict("unclear", reason, _UNLESS_CHANGED, rise.onset)
    else:
        return Verdict("diverged", reason, _LOWER_RATE, rise.onset)
    return Verdict("unclear", f"{reason}, {doubt}", _WAIT, rise.onset)


def _rise(run: Run, rows: Rows) -> Verdict | None:
    """Where the loss is known, the loss decides."""
    rise, losses = norm_rise(rows), _usable_losses(rows)
    factor = math.exp(min(rise.last - rise.best, 700)) if rise else 1
    is_large = factor >= _LARGE_NORM_RISE
    if len(losses.steps) and (verdict := _loss_verdict(run, losses, is_large)):
        return verdict
    has_earlier_loss = rise and np.any(losses.steps < rise.onset)
    if rise and is_large and not rise.has_precedent and not has_earlier_loss:
        reason = (
            f"the norm rose {number(factor)}-fold and stayed there, and without an "
            "earlier loss to compare with, that may or may not be harmful"
        )
        advice = f"Look at the loss. If it rose too: {_LOWER_RATE.lower()}"
        return Verdict("unclear", reason, advice, rise.onset)
    return None


def _lasting_jump(run: Run) -> Verdict | None:
    """A run has not recovered if its loss stays up after an incident, even a little."""
    steps, _, losses = _finite_losses(run.rows)
    for incident, _ in run.incidents:
        before = losses[steps < incident.step][-LASTING_STEPS:]
        after = losses[steps >= incident.step]
        if len(before) < LEAST_ROWS or not _lasts(run, len(after)):
            continue
        noise = max(noise_of(before), noise_of(after))
        if after.min() - before.max() > _LEAST_JUMP * noise:
            reason = (
                f"the loss jumped from {number(np.median(before))} to "
                f"{number(np.median(after))} and did not come back"
            )
            return Verdict("unclear", reason, _UNLESS_CHANGED, incident.step)
    return None


def _too_little(run: Run) -> Verdict | None:
    if run.log_end is not None:
        reason = f"the log goes on to step {run.log_end:,}, but its norms end here"
        return Verdict("unclear", reason, "They may have been NaN.", run.length)
    if run.length < 2 * LEAST_ROWS or not _lasts(run, run.length):
        return Verdict("unclear", "the run is too short to tell")
    for incident, peak in run.incidents[-1:]:
        if incident.step + incident.length == run.length and not peak.is_nonfinite:
            reason = "the run ends in an incident, so it is too early to tell"
            return Verdict("unclear", reason, _WAIT, incident.step)
    was, now = run.earlier_and_last_norms()
    if now / _LARGE_NORM_RISE >= was > 0:
        reason = (
            f"the norm is {number(now / was)} times as high as it once was, and "
            "without a timeline the watcher cannot tell what that did to the loss"
        )
        return Verdict("unclear", reason, "Look at the loss.", 0)
    if np.isnan(run.rows.losses).all() and (jump := early_jump(run)):
        reason = f"the {jump}, and only the loss can tell whether that did harm"
        return Verdict("unclear", reason, "Look at the loss.")
    return None


def _with_incidents(run: Run, onset: int) -> int:
    """Moves an onset to the start of the incidents that lead up to it."""
    for incident, _ in reversed(run.incidents):
        if incident.step < onset < incident.step + incident.length + LASTING_STEPS:
            onset = incident.step
    return onset


def judge(run: Run, skips: Skips | None = None) -> Verdict:
    """The first rule that is sure gives the status, and the earliest the onset."""
    if not run.length:
        return Verdict("unclear", "no step has been recorded")
    rows = run.evidence()
    found = (
        _mostly_nonfinite(run, rows),
        _nonfinite(run, rows, skips),
        _stall(run, rows, skips),
        _rise(run, rows),
    )
    verdicts = sorted(filter(None, found), key=lambda x: x.status == "unclear")
    if verdicts:
        onset = min(x.onset for x in verdicts if x.onset is not None)
        return verdicts[0]._replace(onset=_with_incidents(run, onset))
    if verdict := _lasting_jump(run) or _too_little(run):
        return verdict
    if count := run.incident_count:
        reason = f"the run went on as before after {counted(count, 'incident')}"
        return Verdict("recovered", reason)
    return Verdict("healthy", "there was no incident, and no lasting trouble")
