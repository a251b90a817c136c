"""Puts a log's rows in the order of its run. Each series is indexed by row."""

import math

import numpy as np
import pandas as pd

from optax_clip._reporting._words import counted


def across_epochs(
    steps: pd.Series, epochs: pd.Series, rows: pd.Index
) -> tuple[pd.Series, list[str]]:
    """Counts on, if the step starts over with most epochs. `rows` have a norm."""
    epochs, own = epochs.astype(np.int64), steps[rows]
    # An evaluation may have a counter of its own.
    seen = rows if epochs[rows].nunique() > 1 else steps.index
    changes = steps[seen].diff()[epochs[seen].diff() > 0]
    if 2 * (changes <= 0).sum() <= len(changes):
        return steps, []
    length, first = own.max() + (own.min() == 0), min(epochs.min(), 1)
    epoch = "epoch" if first == 0 else f"(epoch - {first})"
    note = f"It starts over in each epoch, so {epoch} * {length} is added to it."
    return (epochs - first) * length + steps.clip(upper=length), [note]


def counted_within(epochs: pd.Series) -> pd.Series:
    """Numbers the rows, so that the number goes back where the epoch does."""
    within = epochs.groupby((epochs.diff() != 0).cumsum()).cumcount()
    lengths = within.groupby(epochs).max() + 1
    return epochs.map(lengths.cumsum() - lengths) + within


def _is_shuffled(steps: pd.Series) -> bool:
    """Whether the rows were sorted by something else, or have the newest first."""
    if (backs := (steps.diff() < 0).sum()) < 2:
        return False
    gaps = np.diff(np.sort(steps))
    return backs > 0.4 * len(steps) or gaps.min() == gaps.max()


def _is_resume(steps: pd.Series) -> pd.Series:
    """Where the step goes back and then on. No two neighbours may be equal."""
    before, after = steps.shift(), steps.shift(-1)
    # After a row that is merely late, the step leaps ahead to where it was.
    reach = np.fmax(before, steps + steps.diff().abs().median())
    return (steps < before) & (steps < after) & (after <= reach)


def launches(steps: pd.Series) -> pd.Index:
    """The rows in which the run began, and began again from its first step."""
    if steps.is_monotonic_increasing or _is_shuffled(steps):
        return steps.index[:1]
    steps = steps[steps != steps.shift()]
    return steps.index[:1].union(
        steps.index[_is_resume(steps) & (steps <= steps.iloc[0])]
    )


def surviving(steps: pd.Series) -> tuple[pd.Series, list[str]]:
    """`steps` in order, without the rows that later ones replace, and what was done."""
    if (np.diff(steps) > 0).all():
        return steps, []
    notes, count = [], len(steps)
    if _is_shuffled(steps):
        steps = steps.sort_values(kind="stable")
    steps = steps[steps != steps.shift(-1)]
    if repeated := count - len(steps):
        notes.append(
            f"Steps are repeated, and later rows replace {counted(repeated, 'row')}."
        )
    is_resume = _is_resume(steps)
    next_resume = steps.astype(float).where(is_resume, math.inf)[::-1].cummin()[::-1]
    live = steps[steps < next_resume.shift(-1, fill_value=math.inf)]
    if undone := len(steps) - len(live):
        notes.append(
            f"The run was resumed at step {steps[is_resume].iloc[-1]}, and later rows "
            f"replace {counted(undone, 'row')}."
        )
    # The step of the last row may be cut off.
    kept = live.iloc[:-1] if (live.diff().iloc[-1:] < 0).any() else live
    if strays := len(live) - len(kept := kept.drop_duplicates().sort_values()):
        notes.append(
            f"Passed over {counted(strays, 'row')} whose step goes back but not on."
        )
    if not kept.index.is_monotonic_increasing:
        notes.append("The rows were sorted by step.")
    return kept, notes


def is_well_past(step: int, steps: np.ndarray) -> bool:
    """Whether two more of `steps` were due by `step`."""
    return step - steps[-1] >= 2 * np.diff(steps[-10:]).max(initial=1)
