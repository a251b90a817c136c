"""Turns a log's columns into one norm and one loss for each logged step."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optax_clip._reporting._files import _columns
from optax_clip._reporting._files._columns import LOSS, NORM, STEP, Flags, Kind
from optax_clip._reporting._files._tables import Table, read_text
from optax_clip._reporting._words import counted, listed, quoted

_MISSING = {"", "-", "none", "null", "na", "n/a", "#n/a", "<na>"}


class Log(NamedTuple):
    steps: np.ndarray
    """Increasing integers."""
    norms: np.ndarray
    losses: np.ma.MaskedArray | None
    """Masked where a step has no loss."""
    notes: list[str]
    """Which columns were taken, and what was passed over."""


def _named(table: Table, pattern: str) -> list[pd.Series]:
    return [x for name, x in table.columns.items() if _columns.fits(name, pattern)]


def _widened(table: Table) -> Table:
    """Gives each metric a column, if each value has a row, as in MLflow's exports."""
    metrics, values = _named(table, _columns.METRIC), _named(table, _columns.VALUE)
    if not (metrics and values):
        return table
    names = metrics[0].astype(str).str.strip()
    for runs in _named(table, _columns.RUN)[:1]:
        if runs.astype(str).nunique() > 1:
            names = runs.astype(str) + " - " + names
    columns = dict(iter(values[0].groupby(names)))
    others = [x for x in table.names if not _columns.fits(x, _columns.VALUE)]
    return table._replace(
        names=list(dict.fromkeys([*others, *columns])), columns=columns | table.columns
    )


def _refusal(table: Table, name: str, row: Any, reason: str) -> ValueError:
    cell = quoted(table.columns[name].astype(object)[row])
    return ValueError(
        f"In {table.row} {row}, {quoted(name)} is {cell}, which {reason}."
    )


def _numbers(table: Table, name: str) -> pd.Series:
    """A column's numbers, NaN among them, without the rows in which it has none."""
    if (cells := table.columns[name]).dtype == float:
        return cells
    rows, numbers = [], []
    for row, cell in zip(cells.index.tolist(), cells.tolist(), strict=True):
        try:
            if isinstance(cell, bool):
                raise TypeError
            numbers.append(float(cell))
            rows.append(row)
        except (OverflowError, TypeError, ValueError):
            if str(cell).strip().lower() not in _MISSING:
                reason = "is no number such as 1234.5, 1e-3 or nan"
                raise _refusal(table, name, row, reason) from None
    return pd.Series(numbers, np.array(rows, np.int64), float)


def _measurements(table: Table, name: str) -> pd.Series:
    """JSON has no NaN, so a null stands for one where a count of bad steps rises."""
    numbers, cells = _numbers(table, name), table.columns[name]
    nulls = cells.index.difference(numbers.index)
    for counts in _named(table, _columns.COUNTER):
        counts = pd.to_numeric(counts.astype(str), errors="coerce").dropna()
        rises = counts.index[counts > counts.shift(fill_value=0)]
        numbers = numbers.reindex(numbers.index.union(nulls.intersection(rises)))
    return numbers


def _steps(table: Table, name: str) -> pd.Series:
    if _columns.fits(name, ".*/max_steps"):  # ms-swift writes "5/300".
        table.columns[name] = table.columns[name].astype(str).str.partition("/")[0]
    steps = _numbers(table, name)
    is_valid = (steps >= 0) & (steps < 2**53) & (steps == steps.round())
    if not is_valid.all():
        raise _refusal(table, name, is_valid.idxmin(), "is no whole number from 0 up")
    return steps.astype(np.int64)


def _surviving(steps: pd.Series) -> pd.Series:
    """`steps` in order, without the rows that a resumed run has replaced or undone."""
    is_restart = steps.duplicated() & (steps < steps.shift())
    next_restart = steps.where(is_restart, math.inf)[::-1].cummin()[::-1]
    steps = steps[steps < next_restart.shift(-1, fill_value=math.inf)]
    return steps.drop_duplicates(keep="last").sort_values()


def _losses_at(
    steps: pd.Series, losses: pd.Series, every_step: pd.Series
) -> np.ma.MaskedArray:
    """The loss in the rows of `steps`, or if it has its own rows, the latest since."""
    positions = losses.index.get_indexer(steps.index)
    if (positions < 0).all():
        own = _surviving(every_step[every_step.index.intersection(losses.index)])
        losses = losses[own.index]
        ends = np.searchsorted(own, steps, side="right")
        positions = np.where(np.diff(ends, prepend=0) > 0, ends - 1, -1)
    return np.ma.array(np.append(losses, 0.0)[positions], mask=positions < 0)


def _no_norm(table: Table, names: list[str]) -> ValueError:
    if empty := _columns.candidates(NORM, [x for x in table.names if x not in names]):
        return ValueError(f"No row has a value for {listed(empty)}.")
    if not table.names:
        return ValueError("It has no rows with values.")
    return ValueError(
        "No column has a usual name of the gradient norm. Choose one of "
        f"{listed(_columns.candidates(NORM, names) or table.names)} with {NORM.flag}."
    )


def _taken(kind: Kind, name: str | None, names: list[str]) -> str:
    if name is not None:
        return f"The {kind.noun} is {quoted(name)}."
    text = "No loss was found" if kind is LOSS else "Steps count the rows from 0"
    if offers := _columns.candidates(kind, names):
        text += f"; {kind.flag} chooses among {listed(offers, 4)}"
    return f"{text}."


def _log_of(table: Table, flags: Flags) -> Log:
    table = _widened(table)
    is_empty = {name: not len(cells) for name, cells in table.columns.items()}
    names = [name for name in table.names if not is_empty.get(name)]
    if (norm := _columns.choose(NORM, names, flags.norm)) is None:
        raise _no_norm(table, names)
    names = [x for x in names if _columns.run_of(x) in ("", _columns.run_of(norm))]
    loss = _columns.choose(LOSS, names, flags.loss)
    # A metric such as `global_step`, logged in rows of its own, numbers no norm.
    has_norm = table.columns[norm].index.isin
    apart = {x for x, cells in table.columns.items() if not has_norm(cells.index).any()}
    step = _columns.choose(STEP, [x for x in names if x not in apart], flags.step)
    taken = zip((NORM, LOSS, STEP), (norm, loss, step), strict=True)
    notes = [_taken(kind, name, names) for kind, name in taken]

    norms = _measurements(table, norm)
    if (norms < 0).any():
        raise _refusal(table, norm, (norms < 0).idxmax(), "is negative")
    losses = None if loss is None else _measurements(table, loss)
    if step is None:
        rows = norms.index if losses is None else norms.index.union(losses.index)
        every_step = pd.Series(range(len(rows)), rows)
    else:
        every_step = _steps(table, step)
    # The last row may be a summary.
    if len(stepless := norms.index[:-1].difference(every_step.index)):
        raise ValueError(
            f"{table.row.title()} {stepless[0]} has a norm, but no {quoted(step)}."
        )
    logged = every_step[every_step.index.intersection(norms.index)]
    if not len(logged):
        raise ValueError(f"No row has both a step and a value for {quoted(norm)}.")

    steps = _surviving(logged)
    if replaced := len(logged) - len(steps):
        notes.append(
            f"Steps are repeated, and later rows replace {counted(replaced, 'row')}."
        )
    last, end = steps.iloc[-1], every_step.loc[logged.index[-1] :].max()
    if end - last > np.diff(steps).max(initial=1):
        notes.append(
            f"The log goes on to step {end}, but has no norm after step {last}. If it "
            "writes NaN as null or as an empty cell, the run may have failed there."
        )
    aligned = None if losses is None else _losses_at(steps, losses, every_step)
    if aligned is not None and not aligned.count():
        aligned, notes[1] = None, f"No step with a norm has a value for {quoted(loss)}."
    return Log(
        steps.to_numpy(), norms[steps.index].to_numpy(), aligned, [*notes, *table.notes]
    )


def read_log(path: Path, flags: Flags) -> Log:
    """`path` is a text file, an event file, or a folder that has event files."""
    files = sorted(path.glob("*tfevents*")) if path.is_dir() else [path]
    if "tfevents" not in files[0].name or path.suffix == ".csv":
        return _log_of(read_text(path, flags.may_need), flags)
    from optax_clip._reporting._files._events import read_events

    return _log_of(read_events(files, flags.may_need), flags)
