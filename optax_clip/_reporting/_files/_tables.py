"""Reads the columns of a log in CSV or JSON."""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pandas as pd
from tqdm import tqdm

from optax_clip._reporting._files._messages import FORMS, check_size, first_line
from optax_clip._reporting._words import listed, quoted

MOST_BYTES = 10**9
MOST_LINES = 20_000_000
_CELLS_AT_A_TIME = 1_000_000

Filter = Callable[[str], bool]


class Table(NamedTuple):
    """A log's columns, before any is chosen or turned into numbers."""

    names: list[str]
    columns: dict[str, pd.Series]
    """Those that may be needed. Each has its values under the numbers of their rows."""
    row: str
    """What a message calls a row."""
    notes: tuple[str, ...] = ()


def progress(task: str, total: int | None, items: Iterable[Any] | None = None) -> tqdm:
    """A bar on standard error, which appears only once the work has taken a while."""
    layout = "{desc}: {n:,}" if total is None else "{l_bar}{bar:30}| {remaining} left"
    is_brief = total is not None and total < 10
    return tqdm(
        items, task, total, leave=False, delay=3, bar_format=layout, disable=is_brief
    )


def _collect(
    rows: Iterable[tuple[int, dict[str, Any]]], keep: Filter, row: str
) -> Table:
    """From numbered rows. A nested key is named as in `train/loss`."""
    is_kept = functools.cache(keep)
    names: dict[str, None] = {}
    columns: dict[str, dict[int, Any]] = collections.defaultdict(dict)

    def add(number: int, values: dict[str, Any], prefix: str) -> None:
        for key, value in values.items():
            name = prefix + key
            if isinstance(value, dict):
                add(number, value, f"{name}/")
                continue
            names[name] = None
            if is_kept(name):
                columns[name][number] = value

    for number, values in rows:
        add(number, values, "")
    series = {
        name: pd.Series([*values.values()], [*values], object)
        for name, values in columns.items()
    }
    return Table(list(names), series, row)


def _read_csv(file: TextIO, header: str, keep: Filter, lines: int) -> Table:
    """`header` is the first line that is not blank."""
    blank = sum(1 for _ in itertools.takewhile(str.isspace, file))
    file.seek(0)
    separator = max(",;\t", key=header.count)
    parse = functools.partial(
        pd.read_csv,
        file,
        sep=separator,
        header=None,  # Else pandas would rename a repeated name.
        skiprows=blank,
        dtype=object,
        na_filter=False,  # An empty cell and NaN must stay apart.
        skip_blank_lines=False,  # The index then counts the lines.
        skipinitialspace=True,
    )
    parts = []
    try:
        names = [name.strip() for name in parse(nrows=1).iloc[0]]
        if not (kept := [i for i, name in enumerate(names) if keep(name)]):
            raise ValueError(
                f"Its first line must name the columns, but has no usual name: "
                f"{listed(filter(None, names), 5)}. Remove any lines above the header, "
                f"or choose a column with --norm. {FORMS}"
            )
        file.seek(0)
        rows = 1 + _CELLS_AT_A_TIME // len(names)
        with parse(chunksize=rows) as chunks, progress("Reading", lines) as bar:
            for chunk in chunks:
                parts.append(chunk[kept])
                bar.update(len(chunk))
    except pd.errors.ParserError as error:
        cause = first_line(error).rpartition("error: ")[2]
        raise ValueError(
            f"Its rows do not fit the header {quoted(header)}: {cause}. {FORMS}"
        ) from None

    cells = pd.concat(parts)
    cells.index += 1 + blank
    # A resumed run may write the header again.
    cells = cells[(cells != cells.iloc[0]).any(axis=1)]
    for name, count in collections.Counter(names[i] for i in kept).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {quoted(name)}. Rename one.")
    columns = {names[i]: cells[i][cells[i] != ""] for i in kept}
    return Table(list(filter(None, names)), columns, "line")


def _objects(values: Iterable[tuple[int, Any]], row: str) -> Iterator[tuple[int, Any]]:
    for number, value in values:
        if not isinstance(value, dict):
            raise ValueError(f"{row.title()} {number} is no JSON object. {FORMS}")
        yield number, value


def _invalid_json(error: json.JSONDecodeError, line: int) -> ValueError:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return ValueError(
        f"Line {line} is not valid JSON near {quoted(near)}: {error.msg}. {FORMS}"
    )


def _read_json_lines(file: TextIO, keep: Filter, lines: int) -> Table:
    notes = []

    def values() -> Iterator[tuple[int, Any]]:
        for number, line in progress("Reading", lines, enumerate(file, 1)):
            if line.isspace():
                continue
            try:
                yield number, json.loads(line)
            except json.JSONDecodeError as error:
                if re.search(r"}\W*$", line) or not all(map(str.isspace, file)):
                    raise _invalid_json(error, number) from None
                notes.append(f"Passed over line {number}, the last, which is cut off.")

    return _collect(_objects(values(), "line"), keep, "line")._replace(notes=(*notes,))


def _read_json(file: TextIO, keep: Filter) -> Table:
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        raise _invalid_json(error, error.lineno) from None
    rows = document.get("log_history") if isinstance(document, dict) else document
    if not isinstance(rows, list):
        raise ValueError(f"It is JSON, but has no list of rows or log_history. {FORMS}")
    entries = progress("Reading", len(rows), enumerate(rows, 1))
    return _collect(_objects(entries, "entry"), keep, "entry")


def _count_lines(path: Path) -> int:
    """Raises past the limits, before anything is parsed."""
    advice = "Leave out other columns, or keep every n-th row."
    check_size(path.stat().st_size, MOST_BYTES, "It has", advice)
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, 2**20), b"")
        lines = sum(block.count(b"\n") for block in blocks)
    if lines > MOST_LINES:
        raise ValueError(
            f"It has {lines:,} lines, and the limit is {MOST_LINES:,}. Keep every n-th."
        )
    return lines


def read_text(path: Path, keep: Filter) -> Table:
    """Goes by the first line, since trainers also write JSON Lines to a `.json`."""
    lines = _count_lines(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            first = next(filter(None, map(str.strip, file)), "")
            file.seek(0)
            if not first:
                raise ValueError("It is empty.")
            is_one_object = first.startswith("{") and first.rstrip(",").endswith("}")
            if is_one_object and '"log_history"' not in first:
                return _read_json_lines(file, keep, lines)
            if re.match(r"{|\[\s*({|$)", first) or ".json" in path.suffix.lower():
                return _read_json(file, keep)
            return _read_csv(file, first, keep, lines)
    except UnicodeDecodeError:
        raise ValueError(f"It is not text in UTF-8. {FORMS}") from None
    except RecursionError:
        raise ValueError("Its JSON is nested too deeply.") from None
