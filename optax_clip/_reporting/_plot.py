"""Draws a whole run. This is the only module that imports Matplotlib."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from optax_clip._reporting._cuts import held_back
from optax_clip._reporting._run import Run
from optax_clip._reporting._state import Clipping, Cut
from optax_clip._reporting._verdict import Verdict
from optax_clip._reporting._words import printable, shortened
from optax_clip._watcher._timeline import LAYERS

_MOST_ROWS = 40
_MOST_BARS = 16
_MOST_COLUMNS = 150
_LONGEST_LABEL = 50
_RANGE = 100.0
_TICKS = 5
# A limit of zero would stretch the axis of the bars over all floats.
_LEAST_SCALE = 1e-12
# About this many digits of a step's number fit side by side above the plot.
_DIGITS_ACROSS = 80


def _by_block(path: str) -> list[Any]:
    """Sorts numbers by value, and puts the leaves of one scanned layer together."""
    indices = [int(x) for x in re.findall(r"\[(\d+)\]", path)]
    parts = [int(x) if x.isdecimal() else x for x in re.split(r"(\d+)", path)]
    return [indices, parts]


def _own_steps(run: Run, indices: np.ndarray) -> np.ndarray:
    indices = np.minimum(indices, run.length - 1)
    return indices if run.log_steps is None else run.log_steps[indices]


def _set_scale(axes: Axes, values: np.ndarray, is_loss: bool) -> None:
    """Logarithmic for a norm, and for a loss that spans a wide range."""
    values = values[np.isfinite(values) & (is_loss | (values > 0))]
    if not values.size:
        return
    usual = np.median(np.abs(values))
    if values.min() > 0 and (not is_loss or values.max() / 20 > values.min()):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        # Powers of ten alone would give a narrow range one label, or none.
        if values.max() / 5 < values.min():
            axes.yaxis.set_major_locator(MaxNLocator(_TICKS))
        elif values.max() / 300 < values.min():
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=_TICKS))
    elif np.abs(values).max() / 100 > usual:
        axes.set_yscale("symlog", linthresh=usual or 1)


def _draw_series(axes: Axes, run: Run, clipped: Sequence[float], is_loss: bool) -> None:
    """The sampled steps, the largest values between them, and those of incidents."""
    rows = run.rows.take(~np.isnan(run.rows.losses) if is_loss else slice(None))
    values = rows.losses if is_loss else rows.norms
    steps, width = _own_steps(run, rows.steps), 1 if len(values) < 500 else 0.5
    axes.plot(steps, np.where(np.isfinite(values), values, np.nan), "k", lw=width)
    axes.set_ylabel("loss" if is_loss else "global norm")

    if run.peaks and len(run.rows.steps) < run.length:
        tops = run.peaks.losses if is_loss else run.peaks.norms
        edges, label = _own_steps(run, run.peaks.edges), "largest between samples"
        axes.step(edges, np.r_[tops[:1], tops], color="0.7", zorder=1, label=label)
        values = np.r_[values, tops]
    if run.incidents:
        dots = [peak.loss if is_loss else x.norm for x, peak in run.incidents]
        starts = [run.step(x.step) for x, _ in run.incidents]
        axes.plot(starts, np.ma.masked_invalid(dots), "o", color="tab:red", ms=3)
        values = np.r_[values, dots]
    if clipped and not is_loss:
        ends, label = [steps[-1]] * len(clipped), "last step, after clipping"
        axes.plot(ends, clipped, "v", color="tab:green", label=label)
        values = np.r_[values, clipped]
    _set_scale(axes, values, is_loss)


def _mark(panels: Sequence[Axes], run: Run, onset: int | None, span: float) -> None:
    """Shades each incident, and numbers those whose numbers would not overlap."""
    top, free = panels[0], -math.inf
    for incident, peak in run.incidents:
        first, last = run.step(incident.step), run.step(run.last_raised(incident, peak))
        for axes in panels:
            edges = first - 0.5, last + 0.5
            axes.axvspan(
                *edges, color="tab:red", linewidth=2, alpha=0.25, label="incident"
            )
        if first >= free:
            place = top.get_xaxis_transform()
            top.text(first, 1.02, str(first), transform=place, ha="center", size=8)
            free = first + span * len(str(first)) / _DIGITS_ACROSS
    if run.peaks and (is_bad := run.peaks.nonfinite_steps > 0).any():
        steps = _own_steps(run, run.peaks.edges[:-1][is_bad])
        place, label = panels[-1].get_xaxis_transform(), "not finite"
        panels[-1].plot(
            steps, np.full(len(steps), 0.96), "kx", ms=4, transform=place, label=label
        )
    if onset is not None:
        for axes in panels:
            axes.axvline(onset, color="tab:blue", linestyle="--", label="onset")


def _cells(run: Run, start: int, stride: int) -> np.ndarray:
    """Each layer's norm in cells of `stride` steps: NaN if unknown, inf if not finite.

    A cell holds its largest norm in the window or an incident, or else the usual one.
    """
    steps = np.arange(start, run.length, stride)
    cells = np.full((len(steps), len(run.paths)), np.nan)
    window_steps = np.arange(run.length - len(run.window), run.length)
    if len(run.usual_norms):
        # A bin keeps the usual norm at its end, which is that at the start of the next.
        ends = run.usual_norms[:, 1:]
        bins = np.searchsorted(LAYERS.edges(), steps, "right") - 1
        usual = np.pad(ends, [(1, 0), (0, 0)])[bins]
        is_known = (usual > 0) & (steps < window_steps[0])[:, None]
        # A norm of zero leaves the usual one as it was.
        is_zero = (usual == ends[bins]) & run.dead_layers()
        cells = np.where(is_known, np.where(is_zero, 0, usual), np.nan)

    def add(steps: np.ndarray, norms: Any) -> None:
        norms = np.where(np.isnan(norms), np.inf, norms)
        np.fmax.at(cells, (steps - start) // stride, norms)

    add(window_steps, run.window[:, 1:])
    for incident, _ in run.incidents:
        norms = {layer.path: layer.norm for layer in incident.layers}
        add(np.array([incident.step]), [[norms[path] for path in run.paths]])
    return cells.T


def _draw_layers(axes: Axes, run: Run, start: int) -> Any:
    # A row or a column thinner than a pixel would vanish. So show the layers that
    # stood out, and the largest of neighbouring steps.
    stride = math.ceil((run.length - start) / _MOST_COLUMNS)
    cells = _cells(run, start, stride)
    usable = np.ma.masked_equal(np.ma.masked_invalid(cells), 0)
    ratios = cells / np.ma.median(usable, axis=1, keepdims=True).filled(1)
    order = np.argsort(-np.nanmax(ratios, axis=1), kind="stable")
    shown = sorted(order[:_MOST_ROWS], key=lambda i: _by_block(run.paths[i]))

    # Finite ratios stay within the scale, so that only the others are drawn as over it.
    clipped = np.clip(ratios[shown], 1 / _RANGE, _RANGE)
    image = axes.imshow(
        np.where(np.isinf(ratios[shown]), 2 * _RANGE, clipped),
        cmap=colormaps["RdBu_r"].with_extremes(bad="0.8", over="black"),
        norm=LogNorm(1 / _RANGE, 1.01 * _RANGE),
        extent=(
            start - 0.5,
            start - 0.5 + stride * cells.shape[1],
            len(shown) - 0.5,
            -0.5,
        ),
        aspect="auto",
        interpolation="nearest",
    )
    if (first_in_window := run.length - len(run.window)) > start:
        axes.axvline(first_in_window - 0.5, color="k", linestyle=":", linewidth=1)
    labels = [shortened(printable(run.paths[i]), _LONGEST_LABEL) for i in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=8, parse_math=False)
    if len(shown) < len(run.paths):
        title = f"the {len(shown)} of {len(run.paths):,} layers that stood out most"
        axes.set_title(title, size=10)
    return image


def _draw_cuts(axes: Axes, name: str, cuts: Sequence[Cut]) -> None:
    """Each bar reaches from all of a layer's norm down to the share that was kept."""
    shown, held = sorted(cuts, key=lambda x: x.scale)[:_MOST_BARS], held_back(cuts)
    scales = np.maximum([x.scale for x in shown], _LEAST_SCALE)
    colors = ["tab:red" if x in held else "0.6" for x in shown]
    axes.barh(range(len(shown)), 1 - scales, left=scales, color=colors)
    labels = [shortened(printable(x.layer), _LONGEST_LABEL) for x in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlim=(min(scales[0] / 2, 0.05), 1), ylim=(len(shown), -1))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("share of the norm kept, on average (red: cut hard in most steps)")
    title = f"{printable(name)}: the {len(shown)} of {len(cuts):,} layers cut hardest"
    axes.set_title(title, size=10, parse_math=False)


def plot(name: str, run: Run, verdict: Verdict, clipping: Clipping) -> Figure:
    clipped, cuts = clipping
    if not run.length:
        raise ValueError("There is nothing to plot: the watcher has seen no gradient.")
    heights = {} if np.isnan(run.rows.losses).all() else {"loss": 2.0}
    heights["norm"] = 2
    if len(run.paths) > 1:
        heights["layers"] = max(2, 0.15 * min(len(run.paths), _MOST_ROWS))
    ratios = [
        *heights.values(),
        *(0.6 + 0.15 * min(len(x), _MOST_BARS) for x in cuts.values()),
    ]
    figure = Figure((10, 1.2 + sum(ratios)), layout="constrained")
    every = figure.subplots(len(ratios), squeeze=False, height_ratios=ratios)[:, 0]
    panels = dict(zip(heights, every, strict=False))
    *upper, bottom = panels.values()
    for axes in upper:
        axes.sharex(bottom)
        axes.tick_params(labelbottom=False)
    for axes, each in zip(every[len(panels) :], cuts.items(), strict=True):
        _draw_cuts(axes, *each)

    starts = [int(run.rows.steps[0]), *(x.step for x, _ in run.incidents)]
    start = min(*starts, run.length if verdict.onset is None else verdict.onset)
    first, last = run.step(start), run.step(run.length - 1)
    onset = None if verdict.onset is None else run.earliest(verdict.onset)
    lines = [axes for key, axes in panels.items() if key != "layers"]
    for axes in lines:
        _draw_series(axes, run, clipped, is_loss=axes is not panels["norm"])
    _mark(lines, run, onset, last - first)
    if "layers" in panels:
        image = _draw_layers(panels["layers"], run, start)
        label = "norm / the layer's median\nblack: not finite\ngrey: unknown"
        figure.colorbar(image, ax=panels["layers"], label=label, format="%g")

    margin = 0.5 + (last - first) / 100
    bottom.set(xlabel="step", xlim=(first - margin, last + margin))
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    bottom.ticklabel_format(axis="x", style="plain", useOffset=False)
    handles, labels = panels["norm"].get_legend_handles_labels()
    if legend := dict(zip(labels, handles, strict=True)):
        figure.legend(
            legend.values(), legend, loc="outside lower center", ncols=4, frameon=False
        )
    title = f"{printable(name)}, steps {first:,} to {last:,}: {verdict.status}"
    title += "" if onset is None else f" from step {onset:,}"
    lines[0].set_title(title, pad=18, parse_math=False)
    return figure
