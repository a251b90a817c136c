"""Reads the scalars in TensorBoard's event files."""

import array
import itertools
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import pandas as pd
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from optax_clip._reporting._files._messages import check_size
from optax_clip._reporting._files._tables import (
    MOST_BYTES,
    MOST_ROWS,
    Filter,
    Table,
    check_count,
    column_of,
    progress,
)
from optax_clip._reporting._words import quoted

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")
_FLOATS = {DT_FLOAT: struct.Struct("<f"), DT_DOUBLE: struct.Struct("<d")}


def checksum(data: bytes) -> int:
    """The masked CRC-32C of the TFRecord format."""
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _records(path: Path) -> Iterator[bytes]:
    """The records of a file, less a last one that is still being written.

    TensorBoard's loader takes a damaged record for the end of the run, and without
    TensorFlow it computes checksums in Python, which takes most of its time.
    """
    content, start = path.read_bytes(), 0
    while (body := start + _HEADER.size) <= len(content):
        length, of_length = _HEADER.unpack_from(content, start)
        if (end := body + length + _CHECKSUM.size) <= len(content):
            record = content[body : body + length]
            if (checksum(record),) == _CHECKSUM.unpack_from(content, body + length):
                start = end
                yield record
                continue
        elif checksum(content[start : start + 8]) == of_length:
            return
        raise ValueError(
            f"{quoted(path.name)} is damaged from byte {start:,}, or is no event file."
        )


def _scalar(value: Any) -> float | None:
    """PyTorch and tensorboardX write a number, and TensorFlow 2 and Flax a tensor."""
    if value.HasField("simple_value"):
        return value.simple_value
    # TensorBoard's `make_ndarray` would take longer than all the rest of the reading.
    tensor = value.tensor
    if (layout := _FLOATS.get(tensor.dtype)) is None:
        return None
    if len(content := tensor.tensor_content) == layout.size:
        return layout.unpack(content)[0]
    numbers = tensor.float_val or tensor.double_val
    return numbers[0] if len(numbers) == 1 else None


def read_events(files: Sequence[Path], keep: Filter) -> Table:
    """`files` are those of one run, in the order in which they were begun."""
    size = sum(path.stat().st_size for path in files)
    check_size(size, MOST_BYTES, "Its events take", "Export the scalars as CSV.")
    records = itertools.chain.from_iterable(map(_records, files))
    steps = array.array("q")
    # A tag that is not needed has `None`, and the others their events and scalars.
    scalars: dict[str, tuple[array.array, array.array] | None] = {}
    for number, record in enumerate(progress("Events read", None, records)):
        try:
            event = Event.FromString(record)
        except DecodeError:
            raise ValueError(f"Record {number} is no TensorBoard event.") from None
        steps.append(event.step)
        for value in event.summary.value[:]:  # A slice is quicker to iterate over.
            if (tag := value.tag) not in scalars:
                scalars[tag] = (
                    (array.array("q"), array.array("d")) if keep(tag) else None
                )
            if (column := scalars[tag]) and (x := _scalar(value)) is not None:
                column[0].append(number)
                column[1].append(x)
                check_count(len(column[1]), MOST_ROWS, "rows")

    columns = {tag: column_of(x[0], np.array(x[1])) for tag, x in scalars.items() if x}
    columns["step"] = pd.Series(np.array(steps, float))
    return Table(list(dict.fromkeys([*scalars, "step"])), columns, "event")
