"""A log's cells, before any column is chosen."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from optax_clip._reporting._files._columns import fits
from optax_clip._reporting._words import quoted

# Within these, reading takes under 4 GB of memory.
MOST_BYTES, MOST_ROWS, MOST_VALUES = 10**9, 5_000_000, 25_000_000
_MISSING = {"", "-", "none", "null", "na", "n/a", "#n/a", "<na>"}

Filter = Callable[[str], bool]


class Table(NamedTuple):
    names: list[str]
    columns: dict[str, pd.Series]
    """Those that may be needed. Each has its cells under the numbers of their rows."""
    row: str
    """What a message calls a row."""
    notes: tuple[str, ...] = ()
    decimal: str = "."

    def named(self, pattern: str) -> list[str]:
        return [name for name in self.columns if fits(name, pattern)]

    def only(self, rows: pd.Index) -> "Table":
        columns = {name: x[x.index.isin(rows)] for name, x in self.columns.items()}
        return self._replace(columns=columns)

    def filled(self, name: str) -> pd.Series:
        """A column without its empty cells and nulls."""
        if (cells := self.columns[name]).dtype == float:
            return cells
        values = cells.to_numpy()
        is_filled = values.astype(bool)
        is_filled[~is_filled] = values[~is_filled] == 0
        return cells if is_filled.all() else cells[is_filled]

    def text(self, name: str) -> pd.Series:
        cells = self.filled(name)
        return pd.Series([*map(str, cells.to_numpy())], cells.index, object)

    def refusal(self, name: str, row: Any, reason: str) -> ValueError:
        cell = quoted(self.columns[name].astype(object)[row])
        return ValueError(
            f"In {self.row} {row}, {quoted(name)} is {cell}, which {reason}."
        )

    def numbers(self, name: str, *, is_strict: bool = True) -> pd.Series:
        """A column's numbers, NaN among them, without the rows in which it has none."""
        cells = self.filled(name)
        try:
            if cells.dtype == float or bool not in map(type, cells.to_numpy()):
                return cells.astype(float)
        except (OverflowError, TypeError, ValueError):
            pass
        numbers, is_given = np.zeros(len(cells)), np.ones(len(cells), bool)
        for i, text in enumerate(map(str, cells.to_numpy())):
            try:
                numbers[i] = float(text.replace(self.decimal, "."))
            except ValueError:
                is_given[i] = False
                if is_strict and text.strip().lower() not in _MISSING:
                    reason = "is no number such as 1234.5, 1e-3 or nan"
                    raise self.refusal(name, cells.index[i], reason) from None
        return pd.Series(numbers, cells.index)[is_given]


def column_of(rows: Sequence[int], cells: np.ndarray) -> pd.Series:
    """Of two cells in one row, the later is kept."""
    column = pd.Series(cells, np.array(rows, np.int64), cells.dtype)
    return (
        column if column.index.is_unique else column[~column.index.duplicated("last")]
    )


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(
            f"It has over {limit:,} {what}, which is the limit. Keep every n-th row, "
            "or leave out other columns."
        )


def progress(task: str, total: int | None, items: Iterable[Any]) -> tqdm:
    """A bar on standard error, which appears only once the work has taken a while."""
    layout = "{desc}: {n:,}" if total is None else "{l_bar}{bar:30}| {remaining} left"
    is_brief = total is not None and total < 10
    return tqdm(
        items, task, total, leave=False, delay=3, bar_format=layout, disable=is_brief
    )
