"""Bytes to train on, and windows of them."""

from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from examples.common.run import UsageError


def read(path: Path | None) -> np.ndarray:
    """A file's bytes in any encoding, or the text behind Python's `help`."""
    if path is None:
        # Some topics repeat others, which would leak into the held-out text.
        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        content = "\n\n".join(dict.fromkeys(paragraphs)).encode()
    else:
        try:
            content = path.expanduser().read_bytes()
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    return np.frombuffer(content, np.uint8)


def split(text: np.ndarray, context: int) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out rows of `context + 1` bytes. Every tenth is held out."""
    length = context + 1
    if len(text) < 10 * length:
        raise UsageError(
            f"The text has {len(text)} bytes, but context={context} needs at least "
            f"{10 * length}."
        )
    rows = text[: len(text) // length * length].reshape(-1, length)
    return np.delete(rows, np.s_[9::10], 0), rows[9::10]
