"""Tells a log's format, and refuses one past the limits before anything is parsed."""

import csv
import functools
import os
import re
from pathlib import Path

from optax_clip._reporting._files import _csv, _json, _tables
from optax_clip._reporting._files._messages import FORMS, check_size
from optax_clip._reporting._files._tables import Filter, Table, check_count


def _count(path: Path, *characters: bytes) -> list[int]:
    with path.open("rb") as file:
        blocks = iter(functools.partial(file.read, 2**20), b"")
        counts = [[block.count(x) for x in characters] for block in blocks]
    return [sum(x) for x in zip(*counts, strict=True)]


def _last_byte(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1)


def _read_text(path: Path, keep: Filter) -> Table:
    """Goes by the first lines, since trainers also write JSON Lines to a `.json`."""
    size = path.stat().st_size
    check_size(size, _tables.MOST_BYTES, "It has", "Keep every n-th row.")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = [file.readline(2**20) for _ in range(100)]
        first, *others = [x for x in head if x.strip()] or [""]
        if not first:
            raise ValueError("It is empty.")
        if any("\ufffdNUMPY" in x for x in head):
            raise ValueError(
                "It holds NumPy's arrays, as from Equinox's `tree_serialise_leaves`, "
                "which keeps no names. Deserialise the optimizer's state, and pass "
                "that to `optax_clip.report`."
            )
        if "\0" in first:
            raise ValueError(f"It is not text in UTF-8. {FORMS}")
        file.seek(0)

        is_json_lines = others and re.fullmatch(r"\s*{.*}[,\s]*\n", first)
        is_json = (
            re.match(r"\s*({|\[\s*({|$))", first) or ".json" in path.suffix.lower()
        )
        if is_json and not is_json_lines:
            objects, commas = _count(path, b"{", b",")
            # A trainer's state has a few objects and values besides its rows.
            check_count(objects - 100, _tables.MOST_ROWS, "objects")
            check_count(commas - 100, _tables.MOST_VALUES, "values")
            return _json.read_json(file, keep)
        is_ended = _last_byte(path) in b"\r\n"
        lines = max(_count(path, b"\n", b"\r")) + (not is_ended)
        check_count(lines - 1, _tables.MOST_ROWS, "rows")
        if is_json_lines:
            return _json.read_json_lines(file, keep, lines)
        return _csv.read_csv(file, head, keep, lines, is_ended)


def read_table(path: Path, keep: Filter) -> Table:
    """`path` is a text file, an event file, or a folder that has event files."""
    files = sorted(path.glob("*tfevents*")) if path.is_dir() else [path]
    if "tfevents" in files[0].name and path.suffix != ".csv":
        from optax_clip._reporting._files._events import read_events

        return read_events(files, keep)
    try:
        return _read_text(path, keep)
    except csv.Error as error:
        raise ValueError(f"It is no table: {error}. {FORMS}") from None
    except RecursionError:
        raise ValueError("Its JSON is nested too deeply.") from None
