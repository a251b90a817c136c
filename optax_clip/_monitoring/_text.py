"""Words a report, and lays it out for a terminal."""

import decimal
import itertools
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optax_clip._monitoring._incidents import Incident, Layer, bin_end

_WIDTH = 80
_LINES_OF_LAYERS = 3
# With more incidents than this, each gets one line for its layers.
_MOST_IN_FULL = 3
# A guard that skips more than this share of the steps is suspect.
_MOST_SKIPPED = 0.01
# So is a clipper that clips this share, once it has seen these many steps.
_NEARLY_ALL, _LEAST_STEPS = 0.9, 50
# A limit is offered for each of these shares that makes at least these many steps.
_SHARES, _LEAST_CLIPPED = (0.1, 0.01, 0.001), 10

Row = tuple[str, ...]


class Peak(NamedTuple):
    """The worst of an incident's steps."""

    ratio: float
    """The largest of a high norm over its usual one: 1 if none was, inf for NaN."""
    loss: tuple[float, float] | None
    """The largest loss (NaN if one was not finite) and the usual one, if watched."""


class Guard(NamedTuple):
    """What a guard's state tells. It holds no count of all its steps."""

    name: str
    skipped: int
    watched: int
    """The steps that have come its way since the watcher began."""
    witnessed: frozenset[int]
    """Its steps according to each counter within it. `migrate` may restart any."""


class Clipper(NamedTuple):
    """What a clipper's state tells."""

    name: str
    steps: int
    metrics: Mapping[str, float]
    running: tuple[float, float] | None
    """For `zclip`, the mean and the deviation of the norms."""
    is_auto_clip: bool


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shortened(path: str, room: int) -> str:
    """Keeps both ends, since a layer's number may stand at either."""
    head = (room - 3) // 2
    return path if len(path) <= room else f"{path[:head]}...{path[head + 3 - room :]}"


def _number(x: float) -> str:
    return f"{x:.0f}" if 100 <= abs(x) < 1e5 else f"{x:.3g}"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{_rounded(100 * share)}%"


def _rounded(x: float) -> str:
    """For a number that is known within a few percent."""
    return _number(float(f"{x:.2g}"))


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent="  ")


def _warning(text: str) -> list[str]:
    return wrapped(f"Warning: {text}", indent="  ")


def guard_lines(guard: Guard, nonfinite_steps: int) -> list[str]:
    """`nonfinite_steps` is the watcher's count."""
    name, skipped, steps, witnessed = guard
    if not skipped:
        return [f"{name}: skipped no step"]
    if skipped > steps or (witnessed and steps not in witnessed):
        text = f"{counted(skipped, 'step')}, but may not have begun with the watcher"
        steps = max(steps, *witnessed, skipped)
    else:
        text = f"{skipped:,} of {counted(steps, 'step')} ({_percent(skipped / steps)})"
        text += ", if it began with the watcher" * (not witnessed)
    lines = wrapped(f"{name}: skipped {text}")
    if skipped <= _MOST_SKIPPED * steps:
        return lines
    if nonfinite_steps > skipped / 2:
        advice = (
            "Most were not finite. Look at their batches and at any loss scale, or go "
            "back to a checkpoint from before the first."
        )
    else:
        advice = (
            "If those batches are healthy and their losses finite, pass "
            "`num_stds=None`, raise any `max_norm` or `max_loss`, and leave large "
            "steps to a clipper."
        )
    return lines + _warning(f"it drops over {_MOST_SKIPPED:.0%} of the steps. {advice}")


def clipper_lines(clipper: Clipper) -> list[str]:
    name, steps, metrics, running, is_auto_clip = clipper
    clipped, fraction = int(metrics["clipped_steps"]), metrics["clipped_fraction"]
    if not clipped:
        return [f"{name}: clipped no step"]
    share = clipped / max(steps, clipped)
    text = f"{clipped:,} of {counted(steps, 'step')} ({_percent(share)})"
    # One leaf, unit or element over its limit is enough for a step to count.
    is_partial = "limit" not in metrics or 0 < fraction < 1
    if is_partial:
        text = f"something in {text}, and {_percent(fraction)} of all in the last"
    lines = wrapped(f"{name}: clipped {text}")

    # Only the cap keeps zclip's limit under the mean, or lastingly just above it.
    if running and metrics["limit"] < running[0] + running[1] * (share > 0.25):
        # In the one step in which its statistics restart, it looks the same.
        verb = "is" if share > 0.25 else "seems"
        return lines + _warning(
            f"it {verb} held at its cap of {_number(metrics['limit'])}, while its "
            f"norms are near {_rounded(running[0])}. Raise `max_norm` well above them, "
            "or pass `None`."
        )
    if steps < _LEAST_STEPS or min(share, fraction if is_partial else 1) < _NEARLY_ALL:
        return lines
    setting = "`percentile`" if is_auto_clip else "`max_norm`" if running else "limit"
    return lines + _warning(
        "it clips nearly all steps, and so sets their size. To hold only the spikes, "
        f"raise its {setting}."
    )


def _row(step: str, where: str, layer: Layer) -> Row:
    has_ratio = layer.usual and math.isfinite(layer.norm)
    usual = _number(layer.usual) if layer.usual else "-"
    ratio = _number(layer.norm / layer.usual) if has_ratio else "-"
    return step, where, _number(layer.norm), usual, ratio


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
        yield _remark(f"{count:,} of {total:,} layers alike{_place(notable)}")
    elif in_full and count > _LINES_OF_LAYERS:
        shown = notable[: _LINES_OF_LAYERS - 1]
        yield from (_row("", f"  {layer.path}", layer) for layer in shown)
        yield _remark(f"and {count - len(shown):,} more{_place(notable)}")
    elif in_full or count < 2:
        yield from (_row("", f"  {layer.path}", layer) for layer in notable)
    else:
        yield _row("", f"  {notable[0].path} +{count - 1} more", notable[0])


def _rows(incident: Incident, peak: Peak, *, in_full: bool) -> Iterator[Row]:
    """The whole tree and the loss, the layers, and how much worse later steps were."""
    last = f"-{incident.step + incident.length - 1}" * (incident.length > 1)
    whole = Layer("global norm", incident.norm, incident.usual)
    is_calm = peak.ratio == 1 and incident.prominence(whole) < 2
    where = "only the loss" if peak.loss and is_calm else whole.path
    yield *_row(f"{incident.step}{last}", where, whole), *map(_number, peak.loss or ())
    yield from _layer_rows(incident, in_full=in_full)

    first = max(incident.prominence(x) for x in (whole, *incident.layers[:1]))
    if incident.length > 1 and peak.ratio > 1.5 * max(first, 1):
        if math.isfinite(peak.ratio):
            yield *_remark("then up to"), "", "", _number(peak.ratio)
        else:
            yield _remark("then not finite")


def incident_table(incidents: Sequence[Incident], peaks: Sequence[Peak]) -> list[str]:
    if not incidents:
        return []
    of_loss = ("loss", "usual") if any(peak.loss for peak in peaks) else ()
    rows: list[Row] = [("step", "where", "norm", "usual", "ratio", *of_loss)]
    for incident, peak in zip(incidents, peaks, strict=True):
        rows += _rows(incident, peak, in_full=len(incidents) <= _MOST_IN_FULL)
    widths = [max(map(len, x)) for x in itertools.zip_longest(*rows, fillvalue="")]
    room = min(widths[1], _WIDTH - (sum(widths) - widths[1]) - 2 * (len(widths) - 1))
    lines = []
    for step, where, *numbers in rows:
        labels = step.rjust(widths[0]), shortened(where, room).ljust(room)
        lines.append(
            "  ".join([*labels, *map(str.rjust, numbers, widths[2:])]).rstrip()
        )
    return lines


def distribution(quantile: Callable[[float], float]) -> str:
    shares = {"median": 0.5, "90%": 0.9, "99%": 0.99, "largest": 1}
    norms = (f"{label} {_rounded(quantile(q))}" for label, q in shares.items())
    return "global norm: " + ", ".join(norms)


def limits(counts: np.ndarray) -> list[str]:
    """The least limits that would have clipped no more than some round shares."""
    ends = np.cumsum(counts, dtype=np.int64)
    upwards = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)
    offers = []
    for share in _SHARES:
        if share * ends[-1] >= _LEAST_CLIPPED:
            edge = bin_end(counts, np.searchsorted(ends, (1 - share) * ends[-1]))
            limit = float(upwards.create_decimal(edge))
            offers.append(f"{100 * share:g}% at {_number(limit)}")
    return [f"a limit would clip at most: {', '.join(offers)}"] if offers else []
