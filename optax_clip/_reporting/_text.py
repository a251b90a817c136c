"""Words the verdict, and what else a report says about the norms."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from optax_clip._reporting._clock import Clock
from optax_clip._reporting._losses import LASTING_STEPS, Course
from optax_clip._reporting._run import Run
from optax_clip._reporting._verdict import Verdict, early_jump, norm_rise
from optax_clip._reporting._words import counted, number, percent, rounded, wrapped
from optax_clip._watcher._timeline import LAYERS

# A norm that ends this many times above an earlier level has drifted.
_DRIFT = 2.0
_MOST_NAMED = 3


def headline(run: Run, verdict: Verdict) -> str:
    since = f" from step {run.earliest(verdict.onset):,}" if verdict.onset else ""
    return f"{verdict.status.capitalize()}{since}: {verdict.reason}."


def loss_sentence(loss: Course | None) -> str:
    if loss is None:
        return ""
    first, best, last = map(number, loss[:3])
    if not loss.has_fallen:
        return (
            f"The loss did not clearly fall: it began at {first}, and ended at {last}."
        )
    if best == last:
        return f"The loss fell from {first} to {last}."
    return f"The loss fell from {first} to {best} at best, and ended at {last}."


def way_back(
    run: Run, verdict: Verdict, rewind_to: int | None, clock: Clock | None
) -> str:
    """Which checkpoint is safe, and what to change after going back to it."""
    if verdict.onset is None or rewind_to is None:
        return ""
    when = f"from step {rewind_to:,} or earlier"
    if run.log_steps is None:
        when = f"made after at most {counted(rewind_to, 'update')}"
    if clock and clock.steps_per_update > 1:
        when += f" ({rewind_to * clock.steps_per_update:,} micro-batches)"
    if verdict.status == "unclear":
        return f"Keep a checkpoint {when}." if rewind_to else ""
    if not rewind_to:
        return "Start again, with a lower learning rate if the data is sound."
    if not verdict.is_sudden:
        return (
            f"Go back to a checkpoint {when}. It began gradually, so lower the "
            "learning rate."
        )
    return (
        f"Go back to a checkpoint {when}. It began suddenly. Unless the schedule "
        f"changed there, look at the batches from step {run.earliest(verdict.onset):,} "
        "on, and skip them. Lower the learning rate only if it comes back."
    )


def how_steps_count(clock: Clock | None) -> str:
    """Checkpoints go by updates, which may not be the watcher's steps."""
    if clock and clock.steps_per_update > 1:
        return (
            "The report's steps are micro-batches. The optimizer has made "
            f"{counted(clock.updates, 'update')} in all."
        )
    if clock and (earlier := clock.updates - clock.steps) > 0:
        return (
            f"The watcher was added after {counted(earlier, 'step')} of the optimizer, "
            f"so add {earlier:,} to the report's steps."
        )
    return ""


def summary(name: str, run: Run) -> list[str]:
    steps = counted(run.length, "step")
    if run.log_steps is not None:
        span = f"steps {run.step(0):,} to {run.step(run.length - 1):,}"
        steps = f"{counted(run.length, 'row')} for {span}"
    count, kept = run.incident_count, len(run.incidents)
    found = counted(count, "incident")
    if kept < count:
        found += f" (the worst {kept} below)" if kept else " (none kept)"
    return wrapped(f"{name}: {steps}, {run.nonfinite_steps:,} not finite, {found}")


def _distribution(run: Run) -> str:
    largest, step = run.largest
    median, high = (rounded(min(run.quantile(q), largest)) for q in (0.5, 0.99))
    top = f"about {rounded(largest)}"
    if step is not None:
        top = f"{number(largest)}, in step {run.step(step):,}"
    most = f", and 99% of steps were under {high}" * (run.length >= 100)
    return f"The global norm had a median of {median}{most}. The largest was {top}."


def _grew_most(run: Run, step: int, now: np.ndarray) -> str:
    """Compares each layer's level at `step` with its level `now`."""
    if len(run.paths) < 2 or not now.any():
        return ""
    row = np.searchsorted(LAYERS.edges(), step, "right") - 1
    then = run.usual_norms[max(row - 1, 0) : max(row, 1), 1:].sum(axis=0)
    if not then.any():
        return f" {run.paths[np.argmax(now)]} then had the largest norm."
    growth = now / np.where(then > 0, then, np.inf)
    most = np.argmax(growth)
    return f" {run.paths[most]} grew most, {rounded(growth[most])}-fold."


def _drift(run: Run, onset: int | None) -> str | None:
    """A lasting rise of the norm, up to the end of the run or to a sudden failure."""
    rows, end = run.evidence(), "at the end"
    finite = run.window[np.isfinite(run.window).all(axis=1), 1:][-LASTING_STEPS:]
    layers = np.median(finite, axis=0) if len(finite) else np.zeros(0)
    was, now = run.earlier_and_last_norms()
    if incident := run.incident_at(onset):
        rows, end = rows.take(rows.steps < incident.step), "before the onset"
        usual = {layer.path: layer.usual for layer in incident.layers}
        layers, now = np.array([usual[path] for path in run.paths]), math.nan

    rise, start, step = norm_rise(rows), "", 0
    if rise and rise.gap >= math.log(_DRIFT) and not rise.has_precedent:
        (was, now), step = np.exp([rise.best, rise.last]), rise.steps[rise.best_row]
        start = f" near step {run.step(step):,}"
    is_slow = run.step(rows.steps.max(initial=0)) - run.step(step) >= LASTING_STEPS
    if not (is_slow and now >= _DRIFT * was > 0):
        return None
    text = f"The norm drifted from {rounded(was)}{start} to {rounded(now)} {end}."
    return text + _grew_most(run, step, layers)


def _names(paths: list[str]) -> str:
    more = len(paths) - _MOST_NAMED
    return ", ".join(paths[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)


def remarks(run: Run, verdict: Verdict) -> Iterator[str]:
    """Sentences about the norms of the whole run."""
    if not run.histogram[1:].any():
        return
    yield _distribution(run)
    if (jump := early_jump(run)) and jump not in verdict.reason:
        yield f"The {jump}."
    if drift := _drift(run, verdict.onset):
        yield drift
    if idle := run.without_gradient:
        yield f"{counted(len(idle), 'layer')} never got a gradient: {_names(idle)}."
    dead = sorted({*itertools.compress(run.paths, run.dead_layers())} - {*idle})
    if dead and run.window[-LASTING_STEPS:, 0].any():
        yield (
            f"{counted(len(dead), 'layer')} had no gradient in nearly all of the last "
            f"{len(run.window)} steps: {_names(dead)}."
        )
    if run.peaks is not None and np.isnan(run.rows.losses).all():
        yield "This report saw no loss, so it misses a divergence that spares the norm."
    elif not run.is_whole and run.peaks is None:
        yield (
            f"Beyond its incidents, this watcher keeps only the last {len(run.window)} "
            "steps, so it can miss a slow divergence. `protect` keeps the whole run."
        )


def limits_sentence(limits: dict[float, float], onset: int | None) -> str:
    (share, limit), *rarer = limits.items()
    steps = "recent steps" if onset is None else f"the steps before {onset:,}"
    text = f"A limit of {number(limit)} would clip {percent(share)} of {steps}"
    others = " and ".join(f"{percent(each)} at {number(x)}" for each, x in rarer)
    return text + f" ({others})" * bool(rarer) + "."
