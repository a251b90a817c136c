"""Lays out the table of incidents for a terminal."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from optax_clip._reporting._run import Incident, Layer, Peak, Run
from optax_clip._reporting._words import (
    WIDTH,
    number,
    printable,
    shortened,
    wrapped,
)

_LINES_OF_LAYERS = 3
# With more incidents than this, each gets one line for its layers, and single steps
# that were not finite share one line.
_MOST_IN_FULL = 3

Row = tuple[str, ...]


def _row(step: str, where: str, layer: Layer) -> Row:
    has_ratio = layer.usual and math.isfinite(layer.norm)
    usual = number(layer.usual) if layer.usual else "-"
    ratio = number(layer.norm / layer.usual) if has_ratio else "-"
    return step, where, number(layer.norm), usual, ratio


def _remark(text: str) -> Row:
    return "", f"  {text}"


def _place(layers: Sequence[Layer]) -> str:
    """What the paths have in common, as in ` in blocks/*[2]`, if anything."""
    levels = zip(*(layer.path.split("/")[:-1] for layer in layers), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    pattern = "".join(f"{names[0]}/" for names in shared) + "*"
    indices = {"".join(re.findall(r"\[\d+\]", layer.path)) for layer in layers}
    if len(indices) == 1:
        pattern += indices.pop()
    return "" if pattern == "*" else f" in {pattern}"


def _layer_rows(incident: Incident, *, in_full: bool) -> Iterator[Row]:
    """The layers that stood out most, and how many others did."""
    if len(incident.layers) < 2:
        return
    # Those that rose at least half as far as the first, on a log scale, and doubled.
    least = max(math.sqrt(incident.prominence(incident.layers[0])), 2)
    notable = [x for x in incident.layers if incident.prominence(x) >= least]
    count, total = len(notable), len(incident.layers)
    if count > max(_LINES_OF_LAYERS, total / 2):
        # To name a few would single them out.
        how = "rose" if math.isfinite(notable[0].norm) else "not finite"
        yield _remark(f"{count:,} of {total:,} layers {how}{_place(notable)}")
    elif in_full and count > _LINES_OF_LAYERS:
        shown = notable[: _LINES_OF_LAYERS - 1]
        yield from (_row("", f"  {layer.path}", layer) for layer in shown)
        yield _remark(f"and {count - len(shown):,} more{_place(notable)}")
    elif in_full or count < 2:
        yield from (_row("", f"  {layer.path}", layer) for layer in notable)
    else:
        yield _row("", f"  {notable[0].path} (worst of {count})", notable[0])


def _loss(value: float) -> str:
    return "-" if math.isnan(value) else number(value).replace("inf", "nan")


def _rows(incident: Incident, peak: Peak, steps: str, in_full: bool) -> Iterator[Row]:
    """The whole tree and the loss, the layers, and how much worse later steps were."""
    whole = Layer("global norm", incident.norm, incident.usual)
    losses = () if math.isnan(peak.loss) else (peak.loss, peak.usual_loss)
    is_calm = peak.ratio == 1 and incident.prominence(whole) < 2
    where = "only the loss" if losses and is_calm else whole.path
    yield *_row(steps, where, whole), *map(_loss, losses)
    yield from _layer_rows(incident, in_full=in_full)

    first = max(incident.prominence(x) for x in (whole, *incident.layers[:1]))
    if incident.length > 1 and peak.ratio > 1.5 * max(first, 1):
        if math.isfinite(peak.ratio):
            path = "some norm" if peak.path is None else peak.path or whole.path
            yield *_remark(f"worst later: {path}"), "", "", number(peak.ratio)
        else:
            yield _remark("later not finite")


def _steps(run: Run, incident: Incident, peak: Peak, onset: int | None) -> str:
    first, last = run.step(incident.step), run.step(run.last_raised(incident, peak))
    is_over = incident.step + incident.length < run.length
    if is_over and incident.step == onset:
        return f"{first} (onset)"
    return f"{first}-{last}" if last > first else f"{first}"


def _aligned(rows: list[Row]) -> Iterator[str]:
    rows = [tuple(map(printable, row)) for row in rows]
    # A remark without numbers may run on into their columns.
    columns = itertools.zip_longest(*(row for row in rows if row[2:]), fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    room = min(widths[1], WIDTH - (sum(widths) - widths[1]) - 2 * (len(widths) - 1))
    line = WIDTH - widths[0] - 2
    for step, where, *numbers in rows:
        if numbers and room < len(where) <= line:  # It stays whole on its own line.
            yield f"{step.rjust(widths[0])}  {where}"
            step = where = ""
        where = shortened(where, room if numbers else line)
        labels = step.rjust(widths[0]), where.ljust(room)
        yield "  ".join([*labels, *map(str.rjust, numbers, widths[2:])]).rstrip()


def incident_table(run: Run, onset: int | None) -> list[str]:
    overflows = [x.step for x, p in run.incidents if x.length == 1 and p.is_nonfinite]
    if len(overflows) <= _MOST_IN_FULL:
        overflows = []
    shown = [(x, peak) for x, peak in run.incidents if x.step not in overflows]
    lines: list[str] = []
    if shown:
        has_loss = any(not math.isnan(peak.loss) for _, peak in shown)
        header = ("step", "where", "norm", "usual", "ratio")
        rows: list[Row] = [header + ("loss", "usual loss") * has_loss]
        for incident, peak in shown:
            steps = _steps(run, incident, peak, onset)
            rows += _rows(incident, peak, steps, len(shown) <= _MOST_IN_FULL)
        lines += _aligned(rows)
    if overflows:
        first, second = map(run.step, overflows[:2])
        lines += wrapped(
            f"Single steps were not finite, as under a loss scaler: {first}, {second}, "
            "and so on."
        )
    return lines
