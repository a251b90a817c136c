"""Names the layers that a clipper holds back, and gives a mask that frees them."""

import re
from collections.abc import Collection, Iterator, Sequence

from optax_clip._reporting._state import Cut
from optax_clip._reporting._words import WIDTH, percent, printable, shortened, wrapped
from optax_clip._tree._masks import compile_pattern

# A share of the steps means little before this many, and "nearly all" is this share.
LEAST_STEPS, NEARLY_ALL = 50, 0.9
# In NFNets and Transformers, frozen layers kept at most 3.5%, and others at least 9%.
_LEAST_SCALE = 0.05
_MOST_ROWS = 10
_INDENT = " " * 4
_COLUMNS = "norm kept", "weights below `eps`"


def held_back(cuts: Sequence[Cut]) -> list[Cut]:
    """The layers that were cut hard in nearly every step, the hardest first."""
    held = (x for x in cuts if x.steps >= LEAST_STEPS and x.share >= NEARLY_ALL)
    return sorted((x for x in held if x.scale < _LEAST_SCALE), key=lambda x: x.scale)


def _patterns(path: str) -> Iterator[str]:
    """Patterns that may match `path`, the most general first."""
    keys = path.split("/")
    for start in reversed(range(len(keys))):
        ending = "/".join(keys[start:])
        yield from (re.sub(r"\d+", "*", ending), ending)
    yield f"/{path}"


def _literal(text: str) -> list[str]:
    """`text` as Python, in adjacent literals if it is too long for one line."""
    room = WIDTH - len(_INDENT * 2) - len("re.compile(),")
    if len(repr(text)) <= room:
        return [repr(text)]
    return _literal(text[: len(text) // 2]) + _literal(text[len(text) // 2 :])


def _exclude(paths: Sequence[str], others: Collection[str]) -> Iterator[str]:
    """The Python for a few patterns that match all `paths` and none of the `others`."""
    left = [*paths]
    while left:
        for pattern in _patterns(path := left[0]):
            search = compile_pattern(pattern).search
            if search(f"/{path}/") and not any(search(f"/{x}/") for x in others):
                left = [x for x in left if not search(f"/{x}/")]
                yield "\n".join(_literal(pattern))
                break
        else:  # A pattern cannot escape `*`, or be tied to the end of a path.
            regex = "\n".join(_literal(rf"^{re.escape(left.pop(0))}\Z"))
            yield f"re.compile({regex})"


def _mask_lines(paths: Sequence[str], others: Collection[str]) -> list[str]:
    patterns = ", \n".join(_exclude(paths, others)).split("\n")
    whole = f"{_INDENT}mask=oc.select(exclude=[{''.join(patterns)}])"
    if len(whole) <= WIDTH:
        return [whole]
    lines = [patterns[0]]
    for piece in patterns[1:]:
        if len(_INDENT * 2 + lines[-1] + piece) > WIDTH:
            lines.append("")
        lines[-1] += piece
    inner = (_INDENT * 2 + line.rstrip() for line in lines)
    return [f"{_INDENT}mask=oc.select(exclude=[", *inner, f"{_INDENT}])"]


def _table(held: Sequence[Cut]) -> Iterator[str]:
    shown = held[:_MOST_ROWS]
    rows = [("layer", *_COLUMNS)] + [
        (printable(x.layer), percent(x.scale), f"{x.floored:.0%} of steps")
        for x in shown
    ]
    columns = _COLUMNS[: 1 + any(x.floored for x in shown)]
    room = WIDTH - len(_INDENT + "  ".join(["", *columns]))
    room = min(room, max(len(name) for name, *_ in rows))
    for name, *cells in rows:
        if len(name) > room:  # A long name gets a line of its own.
            yield _INDENT + shortened(name, WIDTH - len(_INDENT))
            name = ""
        cells = [x.rjust(len(head)) for x, head in zip(cells, columns, strict=False)]
        yield _INDENT + "  ".join([name.ljust(room), *cells])
    if len(held) > len(shown):
        yield f"{_INDENT}and {len(held) - len(shown):,} more"


def cut_lines(cuts: Sequence[Cut], masked: Sequence[str]) -> Iterator[str]:
    """`masked` has the paths that the clipper leaves alone already."""
    if not (held := held_back(cuts)):
        return
    yield from wrapped(
        f"Warning: it cuts {len(held):,} of {len(cuts):,} layers hard in nearly every "
        "step.",
        indent="  ",
    )
    yield from _table(held)
    paths = dict.fromkeys([*masked, *sorted(x.path for x in held)])
    if not (others := {x.path for x in cuts} - paths.keys()):
        yield "  If you did not intend that, raise its threshold."
        return
    advice = "Raise its threshold, or leave them unclipped:"
    if any(x.floored for x in held):
        advice = "Under AGC, weights near zero grow slowly. To leave them unclipped:"
    yield from wrapped(advice, indent="  ")
    yield from _mask_lines([*paths], others)
