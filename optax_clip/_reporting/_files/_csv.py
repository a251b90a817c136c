"""Reads a table of text. Unlike pandas, `csv` tells a short row from an empty cell."""

import array
import collections
import csv
import itertools
import re
from typing import TextIO

import numpy as np
import pandas as pd

from optax_clip._reporting._files._messages import FORMS
from optax_clip._reporting._files._tables import (
    MOST_VALUES,
    Filter,
    Table,
    check_count,
    progress,
)
from optax_clip._reporting._words import listed, quoted

# A comma that cannot separate thousands.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))([eE].*)?")


def _header(head: list[str], keep: Filter) -> tuple[int, str, list[str]]:
    """The index, separator and names of the line that names the most needed columns."""
    options = []
    for i, line in enumerate(head):
        separator = max(",;\t", key=line.count)
        (row,) = csv.reader(
            [line.lstrip("# ")], delimiter=separator, skipinitialspace=True
        )
        names = [name.strip() for name in row]
        needed = sum(keep(x) for x in names if not re.fullmatch(r"[-+.,\de]*", x))
        rank = needed, not line.startswith("#"), len(names), -i
        options.append((rank, i, separator, names))
    return max(options)[1:]


def _looks_cut(cells: np.ndarray) -> bool:
    """Whether a column's last cell is shorter than each of the few before it."""
    *earlier, last = cells[-20:]
    is_word = last.strip().lower().lstrip("-") in ("nan", "inf")
    lengths = (len(x) for x in earlier if x or not last)
    return len(last) < min(lengths, default=0) and not is_word


def read_csv(
    file: TextIO, head: list[str], keep: Filter, lines: int, is_ended: bool
) -> Table:
    """`head` has the first lines. `is_ended` says if the last has its line break."""
    start, separator, names = _header(head, keep)
    if not (kept := [i for i, name in enumerate(names) if keep(name)]):
        raise ValueError(
            f"It has no header with a usual name: {listed(filter(None, names), 5)}. If "
            f"that is its header, choose a column with --norm. {FORMS}"
        )
    for name, count in collections.Counter(names[i] for i in kept).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {quoted(name)}. Rename one.")
    check_count((lines - start - 1) * len(kept), MOST_VALUES, "norms, losses and steps")

    body = itertools.islice(file, start, None)
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    numbers, flat, width = array.array("q"), list[str](), len(names)
    number, length, is_cut = start, width, False
    try:
        header = next(reader)
        for row in progress("Reading", lines, reader):
            number, length = start + reader.line_num, len(row)
            if length != width:
                if not "".join(row).strip() or row[0].startswith("#"):
                    continue
                if any(row[width:]):
                    raise csv.Error(f"it has {length} cells, and not {width}")
                row += [""] * (width - length)
            if row != header:  # A resumed run may write it again.
                numbers.append(number)
                flat += [row[i] for i in kept]
    except csv.Error as error:
        if is_ended or number + 1 != lines or "end of data" not in str(error):
            raise ValueError(
                f"Line {start + reader.line_num} does not fit the header "
                f"{quoted(head[start].strip())}: {error}. {FORMS}"
            ) from None
        is_cut = True

    rows, cells = (
        pd.Index(np.array(numbers)),
        np.array(flat, object).reshape(-1, len(kept)),
    )
    is_open = not is_ended and lines in numbers[-1:]
    if is_open and (length < width or (width - 1 in kept and _looks_cut(cells[:, -1]))):
        rows, cells, is_cut = rows[:-1], cells[:-1], True
    columns = {
        names[i]: pd.Series(column, rows, object, copy=False)
        for i, column in zip(kept, cells.T, strict=True)
    }
    notes = (f"Passed over line {lines}, the last, which is cut off.",) * is_cut
    has_commas = separator == ";" or any(map(_DECIMAL_COMMA.fullmatch, flat[:1000]))
    return Table([*filter(None, names)], columns, "line", notes, ".,"[has_commas])
