"""Words what each guard and clipper did, and warns of one that does too much."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np

from optax_clip._metrics import Found
from optax_clip._reporting._chain import Chain
from optax_clip._reporting._cuts import LEAST_STEPS, NEARLY_ALL, cut_lines
from optax_clip._reporting._state import is_within, scalar
from optax_clip._reporting._words import counted, number, percent, rounded, wrapped

# A guard that skips more than this share of the steps is suspect.
_MOST_SKIPPED = 0.01
# So is a clipper that keeps less of the norm. AGC kept over 10% in sound runs.
_LEAST_KEPT = 0.01


def _warning(text: str) -> list[str]:
    return wrapped(f"Warning: {text}", indent="  ")


def _guard_steps(chain: Chain, guard: Found, skipped: int) -> tuple[int, set[int]]:
    """Its steps since the watcher began, and in all by each counter within it.

    A guard does not count the steps that it takes, and `migrate` may have added
    either it or the watcher in mid-run.
    """
    around, watched = chain.state.accumulators(guard.root), chain.run.length
    if chain.watcher and (
        between := around - chain.state.accumulators(chain.watcher.root)
    ):
        watched = chain.state.value(*max(between, key=len), "gradient_step")
    totals = {
        skipped + scalar(value)
        for keys, value in chain.state.counters.items()
        if is_within(keys, guard.root)
        and keys[-1] in ("step", "count")
        and chain.state.accumulators(keys) == around
    }
    # `stats="details"` counts all steps, but may be younger than the guard.
    if "_step" in guard.scalars and scalar(guard.scalars["_step"]) != watched:
        totals = (totals - {watched}) | {scalar(guard.scalars["_step"])}
    return watched, totals


def _finds_outliers(chain: Chain, guard: Found) -> bool:
    """Whether `num_stds` is surely set, which a state shows only by a capped value."""
    # In its first window, a guard caps spikes whatever `num_stds` is.
    series = functools.partial(chain.state.series, guard)
    return chain.run.length > 2 * len(series("norms", "raw")) and any(
        np.any(series(x, "raw") != series(x, "capped")) for x in ("norms", "losses")
    )


def _guard_lines(chain: Chain, name: str, guard: Found) -> list[str]:
    if not (skipped := scalar(guard.scalars["skipped_steps"])):
        return wrapped(f"{name}: skipped no step")
    steps, totals = _guard_steps(chain, guard, skipped)
    if skipped > steps or (totals and steps not in totals):
        text = counted(skipped, "step")
        text += ", but may not have begun with the watcher" * bool(chain.watcher)
        steps = max(steps, *totals, skipped)
    else:
        share = percent(skipped / steps)
        text = f"{skipped:,} of {counted(steps, 'step')} ({share})"
    lines = wrapped(f"{name}: skipped {text}")
    if not chain.watcher or chain.is_ruined_by_accumulation(guard):
        return lines

    run = chain.run
    in_incidents = sum(x.length for x, _ in run.incidents)
    saw_losses = chain.state.series(guard, "losses", "filled") > 0
    is_blind = saw_losses and np.isnan(run.rows.losses[-1:]).all()
    if run.nonfinite_steps > skipped / 2:
        cause = "Most were not finite. Look at their batches and at any loss scale."
    elif _finds_outliers(chain, guard):
        cause = (
            "If those batches are healthy, pass `num_stds=None`, and leave large "
            "steps to a clipper."
        )
    elif is_blind and in_incidents < skipped / 2 and not chain.skips():
        return lines + wrapped(
            "Their gradients were finite and did not stand out, so most likely the "
            "loss caused the skips. This watcher keeps no losses, but that of "
            "`protect` does.",
            indent="  ",
        )
    else:
        cause = "If those batches are healthy, loosen the guard."
    if skipped <= _MOST_SKIPPED * steps:
        return lines
    return lines + _warning(f"it skips over {_MOST_SKIPPED:.0%} of steps. {cause}")


def _clipper_lines(chain: Chain, name: str, clipper: Found) -> list[str]:
    metrics = jax.tree.map(scalar, clipper.scalars)
    clipped, fraction = int(metrics["clipped_steps"]), metrics["clipped_fraction"]
    if not clipped:
        return wrapped(f"{name}: clipped no step")
    steps = chain.state.value(*clipper.root, "step")
    share = clipped / max(steps, clipped)
    text = f"{clipped:,} of {counted(steps, 'step')} ({percent(share)})"
    # One leaf, unit or element over its limit is enough for a step to count.
    is_partial = "limit" not in metrics or 0 < fraction < 1
    if is_partial:
        text = (
            f"{percent(fraction)} of the units, leaves or values in the last step, "
            f"and at least one in {text}"
        )
    norm, kept = metrics["norm"], metrics["clipped_norm"]
    if kept < norm < math.inf:
        text += f". It kept {percent(kept / norm)} of the last step's norm."
    lines = wrapped(f"{name}: clipped {text}")

    history, setting = (
        (*clipper.root, "history"),
        "limit" if "limit" in metrics else "threshold",
    )
    if (*history, "recent") in chain.state.arrays:
        setting = "`percentile`"
    elif (*history, "running", "mean") in chain.state.arrays:
        setting = "`max_norm`"
        mean, std = (chain.state.value(*history, "running", k) for k in ("mean", "std"))
        # Only the cap keeps zclip's limit under the mean, or lastingly just above.
        if metrics["limit"] < mean + std * (share > 0.25):
            # In the one step in which its statistics restart, it looks the same.
            return lines + _warning(
                f"it {'is' if share > 0.25 else 'seems'} held at its cap of "
                f"{number(metrics['limit'])}, while its norms are near "
                f"{rounded(mean)}. Raise `max_norm` well above them, or pass "
                "`None`."
            )
    if steps < LEAST_STEPS or share < NEARLY_ALL:
        return lines
    # The last norm may be a spike, of which a sound clipper keeps next to nothing too.
    if is_partial and kept < _LEAST_KEPT * np.fmin(norm, chain.run.quantile(0.5)):
        return lines + _warning(
            f"it keeps next to nothing of the gradient. Raise its {setting}."
        )
    if cuts := list(cut_lines(*chain.state.cuts(clipper))):
        return lines + cuts
    if "limit" not in metrics and "leaf_scale" not in clipper.tables:
        lines.append('  For AGC, `stats="details"` shows which layers it holds back.')
    if is_partial and fraction < NEARLY_ALL:
        return lines
    last = f" The last norm that it saw was {number(norm)}." * (not is_partial)
    return lines + _warning(
        "it clips nearly all steps, and not just the unusually large ones. If you did "
        f"not intend that, raise its {setting}.{last}"
    )


def activity_lines(chain: Chain) -> Iterator[str]:
    """What each guard and clipper did."""
    for name, record in chain.state.records.items():
        if name in chain.guards:
            yield from _guard_lines(chain, name, record)
        elif name in chain.clippers:
            yield from _clipper_lines(chain, name, record)
    if chain.state.has_guard_without_stats():
        yield "A guard with `stats=False` does not count the steps that it skips."
