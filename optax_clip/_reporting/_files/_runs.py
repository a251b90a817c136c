"""Takes one run's columns out of a table that may hold several runs."""

import functools

import pandas as pd

from optax_clip._reporting._files import _columns, _steps
from optax_clip._reporting._files._columns import NORM, STEP, run_of
from optax_clip._reporting._files._tables import Table
from optax_clip._reporting._words import counted, listed


def widened(table: Table) -> Table:
    """Gives each metric a column, if each value has a row, as in MLflow's exports."""
    metrics, values = table.named(_columns.METRIC), table.named(_columns.VALUE)
    if not (metrics and values):
        return table
    cells = table.columns[values[0]]
    for name in table.named(_columns.IS_NAN):
        is_nan = table.text(name).isin(["1", "t", "true", "True"])
        cells = cells.mask(is_nan.reindex(cells.index, fill_value=False), "nan")
    columns = {name.strip(): x for name, x in cells.groupby(table.text(metrics[0]))}
    others = [x for x in table.names if x not in values]
    return table._replace(
        names=list(dict.fromkeys([*others, *columns])), columns=columns | table.columns
    )


def _chosen(runs: list[str], run: str | None) -> str:
    if run is None or run not in runs:
        raise ValueError(
            f"It holds {counted(len(runs), 'run')}: {listed(runs, 40)}. Choose one "
            "with --run."
        )
    return run


def by_columns(table: Table, run: str | None) -> Table | None:
    """The table of `run`, if each of several runs has columns of its own."""
    owners = map(run_of, _columns.candidates(NORM, table.names))
    if len(runs := sorted(set(owners) - {""})) < 2 and run not in runs:
        return None
    run = _chosen(runs, run)
    names = [x for x in table.names if run_of(x) in ("", run)]
    columns = {x: table.columns[x] for x in names if x in table.columns}
    # The shared steps go on to the end of the longest run.
    ends = [end for x in columns if run_of(x) for end in table.filled(x).index[-1:]]
    columns = {name: x.loc[: max(ends, default=0)] for name, x in columns.items()}
    return table._replace(names=names, columns=columns)


def by_rows(table: Table, norm: str, run: str | None) -> Table | None:
    """The table of `run`, if columns say to which of several runs a row belongs."""
    names = table.named(_columns.RUN)
    # A run whose norms are all empty cells may be one of NaN.
    rows = (table.columns[norm] if names else table.filled(norm)).index
    # An ID comes first, since runs may share a name.
    names.sort(key=lambda x: not x.lower().endswith("id"))
    if settings := table.named(_columns.SETTING):
        steps = (table.text(x) for y in STEP.usual for x in table.named(y))
        names += settings * all(not x.reindex(rows).is_unique for x in steps)
    if not names:
        return None
    every = functools.reduce(pd.Index.union, (x.index for x in table.columns.values()))
    labels, count = pd.Series("", every, object), 1
    for name in names:
        # A logger may name the run only in its first row.
        own = table.text(name).reindex(every).ffill().fillna("")
        finer = labels + "/" + own if count > 1 else own
        distinct = finer[rows].nunique()
        numbers_rows = 2 * distinct > len(rows) and not _columns.fits(name, "run.*")
        if (distinct > count and not numbers_rows) or (own[rows] == run).all():
            labels, count = finer, distinct
    if len(runs := list(labels[rows].unique())) < 2 and run not in runs:
        return None
    return table.only(every[labels == _chosen(runs, run)])


def by_steps(
    every: pd.Series, norms: pd.Series, run: str | None, notes: list[str]
) -> pd.Series:
    """The steps of the `run`-th of the runs that only their steps tell apart."""
    steps = every[every.index.intersection(norms.index)]
    is_new = steps.diff() != 0
    if (is_new | (norms[steps.index].diff() != 0)).sum() > 2 * is_new.sum():
        turns = steps.groupby(is_new.cumsum()).cumcount() + 1
        if run is None or run not in map(str, turns.unique()):
            raise ValueError(
                f"A step has up to {turns.max():,} different norms, as if several runs "
                "took turns. Choose a finer --step-column, or the n-th of each step "
                "with --run n."
            )
        notes.append(f"Of each step's rows, this is number {run}.")
        return every.drop(turns.index[turns != int(run)])
    starts = _steps.launches(steps)
    runs = [str(i + 1) for i in range(len(starts))]
    if len(runs) > 1:
        notes.append(
            f"The log starts over, and this is launch {run or len(runs)} of "
            f"{len(runs)}. --run chooses one by its number."
        )
    if run is None:  # The last launch replaces the others, as any resume does.
        return every
    i = runs.index(_chosen(runs, run))
    return every.loc[starts[i] : starts[i + 1] - 1 if run != runs[-1] else None]
