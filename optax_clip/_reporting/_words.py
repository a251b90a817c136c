"""Spells numbers and names for a terminal."""

import math
import textwrap
from collections.abc import Iterable

WIDTH = 80


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(x: float) -> str:
    return f"{x:.0f}" if 100 <= abs(x) < 1e5 else f"{x:.3g}"


def apart(a: float, b: float) -> tuple[str, str]:
    """Two numbers, with enough digits to show how far apart they are."""
    if not 0 < abs(a - b) < abs(a) / 10:
        return number(a), number(b)
    digits = 1 + math.ceil(math.log10(abs(a / (a - b))))
    return f"{a:.{digits}g}", f"{b:.{digits}g}"


def rounded(x: float) -> str:
    """For a number that is known within a few percent."""
    return number(float(f"{x:.2g}"))


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{rounded(100 * share)}%"


def printable(text: str) -> str:
    """Escapes control characters, which a layer's or a column's name may hold."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def shortened(path: str, room: int) -> str:
    """Keeps both ends, since a layer's number may stand at either."""
    head = (room - 3) // 2
    return path if len(path) <= room else f"{path[:head]}...{path[head + 3 - room :]}"


def quoted(text: object) -> str:
    """A user's name or value, short and with its control characters escaped."""
    return shortened(repr(text), 70)


def listed(names: Iterable[object], most: int = 8) -> str:
    every = list(names)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(map(quoted, every[:most])) + rest


def wrapped(text: str, indent: str = "", later: str = "  ") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=later,
        break_on_hyphens=False,
    )
