"""Reads the columns of a log in JSON or JSON Lines."""

import array
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import numpy as np

from optax_clip._reporting._files._messages import FORMS
from optax_clip._reporting._files._tables import (
    MOST_ROWS,
    MOST_VALUES,
    Filter,
    Table,
    check_count,
    column_of,
    progress,
)
from optax_clip._reporting._words import quoted


def _collect(rows: Iterable[tuple[int, Any]], keep: Filter, row: str) -> Table:
    """From numbered objects. A nested key is named as in `train/loss`."""
    # A column that is not needed has `None`, and the others their rows and cells.
    found: dict[str, tuple[array.array, list[Any]] | None] = {}

    def add(number: int, values: dict[str, Any], prefix: str) -> None:
        for key, value in values.items():
            name = prefix + key
            if isinstance(value, dict):
                add(number, value, f"{name}/")
                continue
            if name not in found:
                found[name] = (array.array("q"), []) if keep(name) else None
            if column := found[name]:
                column[0].append(number)
                column[1].append(value)

    for number, values in rows:
        if not isinstance(values, dict):
            raise ValueError(f"{row.title()} {number} is no JSON object. {FORMS}")
        add(number, values, "")
        if not number % 10_000:
            count = sum(len(x[1]) for x in found.values() if x)
            check_count(count, MOST_VALUES, "norms, losses and steps")
    columns = {
        name: column_of(x[0], np.fromiter(x[1], object))
        for name, x in found.items()
        if x
    }
    return Table(list(found), columns, row)


def _invalid(error: json.JSONDecodeError, line: int) -> ValueError:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return ValueError(
        f"Line {line} is not valid JSON near {quoted(near)}: {error.msg}. {FORMS}"
    )


def _looks_whole(line: str) -> bool:
    is_braced = re.fullmatch(r"\s*{.*}\W*", line) is not None
    return is_braced and line.count("{") == line.count("}")


def read_json_lines(file: TextIO, keep: Filter, lines: int) -> Table:
    notes, decode = [], json.JSONDecoder().decode

    def values() -> Iterator[tuple[int, Any]]:
        for number, line in progress("Reading", lines, enumerate(file, 1)):
            try:
                if not line.isspace():
                    yield number, decode(line)
            except json.JSONDecodeError as error:
                if _looks_whole(line) or any(x.startswith('{"') for x in file):
                    raise _invalid(error, number) from None
                notes.append(
                    f"Passed over the end, from line {number}, which is cut off or is "
                    "no JSON."
                )

    return _collect(values(), keep, "line")._replace(notes=(*notes,))


def _lists(value: Any, name: str) -> Iterator[tuple[str, list[Any]]]:
    """The lists in an object. pandas writes one as an object with numbered keys."""
    if isinstance(value, list):
        yield name, value
    elif isinstance(value, dict) and value and all(map(str.isdigit, value)):
        yield name, list(value.values())
    elif isinstance(value, dict):
        for key, x in value.items():
            yield from _lists(x, f"{name}/{key}" if name else key)


def read_json(file: TextIO, keep: Filter) -> Table:
    """One document, which has a list of rows or a list for each column."""
    try:
        document = json.load(file)
    except json.JSONDecodeError as error:
        raise _invalid(error, error.lineno) from None
    lists = dict(_lists(document, ""))
    tables = [name for name, x in lists.items() if x and isinstance(x[0], dict)]
    for name, values in lists.items():
        if name in ("", "log_history") or [name] == tables:
            entries = progress("Reading", len(values), enumerate(values, 1))
            return _collect(entries, keep, "entry")
    if not lists:
        return _collect([(1, document)], keep, "entry")
    check_count(max(map(len, lists.values())), MOST_ROWS, "rows")
    columns = {
        name: column_of(range(1, len(x) + 1), np.fromiter(x, object))
        for name, x in lists.items()
        if keep(name)
    }
    return Table(list(lists), columns, "item")
