"""Turns a log's columns into one norm and one loss for each logged step."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from optax_clip._reporting._files import _columns, _runs, _steps
from optax_clip._reporting._files._columns import LOSS, NORM, STEP, Flags, Kind
from optax_clip._reporting._files._formats import read_table
from optax_clip._reporting._files._tables import Table
from optax_clip._reporting._words import counted, listed, quoted

_MAY_BE_NAN = "If null or an empty cell stands for NaN, the run failed there."


class Log(NamedTuple):
    steps: np.ndarray
    """Increasing integers."""
    norms: np.ndarray
    losses: np.ma.MaskedArray | None
    """Masked where a step has no loss."""
    notes: list[str]
    """Which columns were taken, and what was passed over."""
    end: int | None = None
    """The last step, if the log goes on well past its last norm."""
    is_clipped: bool = False


def _names(table: Table) -> list[str]:
    """Those of the columns that are not known to be empty."""
    return [x for x in table.names if x not in table.columns or len(table.filled(x))]


def _norm(table: Table, flag: str | None) -> str:
    if (norm := _columns.choose(NORM, names := _names(table), flag)) is not None:
        return norm
    if empty := _columns.candidates(NORM, [x for x in table.names if x not in names]):
        raise ValueError(f"No row has a value for {listed(empty)}.")
    if not table.names:
        raise ValueError("It has no rows with values.")
    raise ValueError(
        "No column has a usual name of the gradient norm. Choose one of "
        f"{listed(_columns.candidates(NORM, names) or table.names)} with {NORM.flag}."
    )


def _one_run(table: Table, flags: Flags) -> tuple[Table, str | None]:
    """Also gives back --run if it named no run, since it may number a launch."""
    run = flags.run or _columns.run_of(flags.norm or "") or None
    one = _runs.by_columns(table, run)
    one = one or _runs.by_rows(table, _norm(table, flags.norm), run)
    return (one, None) if one else (table, flags.run)


def _beside(table: Table, norm: str, notes: list[str]) -> Table:
    """Without the lists of another length, whose items cannot be matched to norms."""
    length = len(table.columns[norm])
    others = [x for x, cells in table.columns.items() if len(cells) != length]
    if table.row != "item" or not others:
        return table
    notes.append(f"Passed over {listed(others)}, whose length is not {length:,}.")
    columns = {x: cells for x, cells in table.columns.items() if x not in others}
    return table._replace(
        names=[x for x in table.names if x not in others], columns=columns
    )


def _choose(
    kind: Kind, names: list[str], flag: str | None, notes: list[str]
) -> str | None:
    if (name := _columns.choose(kind, names, flag)) is not None:
        notes.append(f"The {kind.noun} is {quoted(name)}.")
        return name
    text = "No loss was found" if kind is LOSS else "Steps count the rows from 0"
    if offers := _columns.candidates(kind, names):
        text += f"; {kind.flag} chooses among {listed(offers, 4)}"
    notes.append(f"{text}.")
    return None


def _measurements(table: Table, name: str, notes: list[str]) -> pd.Series:
    numbers = table.numbers(name)
    # A row of W&B's charts is a mean over several steps, which hides a spike.
    if (most := f"{name}__MAX") in table.columns:
        means, numbers = numbers, table.numbers(most).combine_first(numbers)
        if not numbers.equals(means):
            notes.append(f"Rows span several steps, so {quoted(most)} was read.")
    # JSON has no NaN, so a null stands for one where a count of bad steps rises.
    for counter in table.named(_columns.COUNTER):
        nulls = table.columns[name].index.difference(numbers.index)
        counts = table.numbers(counter, is_strict=False)
        rises = counts.index[counts > counts.shift(fill_value=0)]
        numbers = numbers.reindex(numbers.index.union(nulls.intersection(rises)))
    # MLflow's SQL store keeps an infinity as the largest float.
    return numbers.mask(numbers.abs() >= 1.797e308, np.copysign(np.inf, numbers))


def _counts(table: Table, name: str, *, is_strict: bool = True) -> pd.Series:
    """A counter may be written with its total, as in "5/300"."""
    if "/" in str(table.filled(name).iloc[:1].tolist()):
        table = table._replace(columns={name: table.text(name).str.partition("/")[0]})
    return table.numbers(name, is_strict=is_strict)


def _epochs(table: Table, rows: pd.Index) -> pd.Series:
    for name in table.named(_columns.EPOCH):
        epochs = _counts(table, name, is_strict=False)
        if (epochs := epochs[np.isfinite(epochs)].reindex(rows)).count():
            return epochs.ffill().bfill()
    return pd.Series(0.0, rows)


def _logged_steps(
    table: Table, name: str, rows: pd.Index, notes: list[str]
) -> pd.Series:
    """The step of each row that has one. `rows` are those with a norm."""
    steps = _counts(table, name)
    is_valid = (steps >= 0) & (steps < 2**53) & (steps == steps.round())
    if not is_valid.all():
        raise table.refusal(name, is_valid.idxmin(), "is no whole number from 0 up")
    # The last row may be a summary.
    if len(stepless := rows[:-1].difference(steps.index)):
        raise ValueError(
            f"{table.row.title()} {stepless[0]} has a norm, but no {quoted(name)}."
        )
    if not len(rows := rows.intersection(steps.index)):
        raise ValueError(f"No row has both a norm and a value for {quoted(name)}.")
    steps = steps.astype(np.int64)
    if (np.diff(steps) <= 0).any():
        steps, how = _steps.across_epochs(steps, _epochs(table, steps.index), rows)
        notes += how
    return steps


def _losses_at(
    steps: pd.Series, losses: pd.Series, every: pd.Series, notes: list[str]
) -> np.ma.MaskedArray | None:
    """The loss in the rows of `steps`, or if it has its own rows, the latest since."""
    positions = losses.index.get_indexer(steps.index)
    if (positions < 0).all():
        own, _ = _steps.surviving(every[every.index.intersection(losses.index)])
        losses = losses[own.index]
        ends = np.searchsorted(own, steps, side="right")
        positions = np.where(np.diff(ends, prepend=0) > 0, ends - 1, -1)
    if not len(known := steps.to_numpy()[positions >= 0]):
        notes.append("No step with a norm has a value for the loss.")
        return None
    if _steps.is_well_past(steps.iloc[-1], known):
        notes.append(f"The log has no loss after step {known[-1]}. {_MAY_BE_NAN}")
    return np.ma.array(np.append(losses, 0.0)[positions], mask=positions < 0)


def _end(
    steps: pd.Series,
    logged: pd.Series,
    every: pd.Series,
    rows: pd.Index,
    notes: list[str],
) -> int | None:
    """Notes the steps without a norm. `rows` have a cell for the norm or the loss."""
    last_row = steps.index.max()
    # A step that ran ahead of the norm's all along counts samples or tokens.
    if every.loc[:last_row].max() > logged.max():
        every = every[every.index.intersection(rows)]
    later = every.loc[last_row:] if steps.index.is_monotonic_increasing else every
    if _steps.is_well_past(end := int(later.max()), steps.to_numpy()):
        notes.append(
            f"The log goes on to step {end}, but has no norm after step "
            f"{steps.iloc[-1]}. {_MAY_BE_NAN}"
        )
        return end
    own = every[every.index.intersection(rows)]
    if count := own[~own.isin(logged)].nunique():
        notes.append(f"Passed over {counted(count, 'step')} without a norm.")
    return None


def _sit_at_their_maximum(norms: np.ndarray) -> bool:
    """Clipping piles norms up at its limit. Rounding or equal spikes do not."""
    norms = norms[np.isfinite(norms)]
    is_top = norms > norms.max(initial=0) * (1 - 1e-4)
    if (count := is_top.sum()) < max(5, len(norms) / 100) or is_top.all():
        return count >= 5 and is_top.all()
    below = norms[~is_top].max()
    is_piled = count > 2 * np.sum(norms[~is_top] >= below * (1 - 1e-4))
    is_near = 2 * below > norms.max() or 2 * count > len(norms)
    # A run that fails may log one value from then on.
    return is_piled and is_near and not is_top[-count:].all()


def read_log(path: Path, flags: Flags) -> Log:
    table, launch = _one_run(_runs.widened(read_table(path, flags.may_need)), flags)
    norm = _norm(table, flags.norm)
    notes = [f"The {NORM.noun} is {quoted(norm)}."]
    table = _beside(table, norm, notes)
    norms = _measurements(table, norm, notes)
    if (norms < 0).any():
        raise table.refusal(norm, (norms < 0).idxmax(), "is negative")
    if not len(norms):
        raise ValueError(f"No row has a value for {quoted(norm)}.")

    names = [
        x for x in _names(table) if _columns.run_of(x) in ("", _columns.run_of(norm))
    ]
    loss = _choose(LOSS, names, flags.loss, notes)
    if loss is None and (empty := table.named("|".join(LOSS.usual))):
        notes.append(f"No row has a value for {listed(empty)}. {_MAY_BE_NAN}")
    # A metric such as `global_step`, logged in rows of its own, numbers no norm.
    apart = {
        x for x in table.columns if not norms.index.isin(table.filled(x).index).any()
    }
    step = _choose(STEP, [x for x in names if x not in apart], flags.step, notes)
    rows = table.columns[norm].index.union(table.columns[loss or norm].index)
    if step is None:
        every = _steps.counted_within(_epochs(table, rows))
        every, changes = _steps.surviving(_runs.by_steps(every, every, launch, notes))
        every = pd.Series(range(len(every)), every.index).sort_index()
        notes += changes
    else:
        every = _logged_steps(table, step, norms.index, notes)
        every = _runs.by_steps(every, norms, launch, notes)
    if not len(logged := every[every.index.intersection(norms.index)]):
        raise ValueError(f"That launch has no value for {quoted(norm)}.")
    steps, changes = _steps.surviving(logged)
    notes += changes
    end = _end(steps, logged, every, rows, notes)

    losses = None
    if loss is not None:
        losses = _losses_at(steps, _measurements(table, loss, notes), every, notes)
    values = norms[steps.index].to_numpy()
    is_clipped = _columns.fits(norm, _columns.AFTER_CLIPPING) or _sit_at_their_maximum(
        values
    )
    if is_clipped:
        notes.append(
            "The norms seem to be logged after clipping, so they hide spikes, and no "
            "limit is offered."
        )
    notes += table.notes
    return Log(steps.to_numpy(), values, losses, notes, end, bool(is_clipped))
