"""Draws a watcher's window. This is the only module that imports Matplotlib."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from optax_clip._monitoring._incidents import Incident
from optax_clip._monitoring._text import counted, shortened

_MOST_ROWS = 40
_MOST_COLUMNS = 150
_LONGEST_LABEL = 50
_RANGE = 100.0
# About this many digits of a step's number fit side by side above the plot.
_DIGITS_ACROSS = 80


def _by_block(path: str) -> list[Any]:
    """Sorts numbers by value, and puts the leaves of one scanned layer together."""
    indices = [int(x) for x in re.findall(r"\[(\d+)\]", path)]
    parts = [int(x) if x.isdecimal() else x for x in re.split(r"(\d+)", path)]
    return [indices, parts]


def _draw_line(axes: Axes, steps: np.ndarray, values: np.ndarray, label: str) -> None:
    axes.plot(steps, values, color="black", linewidth=1 if len(steps) < 2000 else 0.5)
    axes.set_ylabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)


def _mark(
    panels: Sequence[Axes], steps: np.ndarray, incidents: Sequence[Incident]
) -> None:
    """Shades each incident, and numbers those whose numbers would not overlap."""
    top, free = panels[0], -math.inf
    for step, length, *_ in incidents:
        start = max(step, steps[0])
        for axes in panels:
            span = start - 0.5, step + length - 0.5
            axes.axvspan(*span, color="tab:red", linewidth=2, alpha=0.25)
        if start >= free:
            place = top.get_xaxis_transform()
            top.text(start, 1.02, str(step), transform=place, ha="center", size=8)
            free = start + len(steps) * len(str(step)) / _DIGITS_ACROSS


def _draw_layers(
    axes: Axes, steps: np.ndarray, norms: np.ndarray, paths: Sequence[str]
) -> Any:
    layers = np.ma.masked_invalid(norms.T.astype(float))
    medians = np.ma.median(np.ma.masked_equal(layers, 0), axis=1, keepdims=True)
    ratios = layers / medians.filled(1)
    # A row or a column thinner than a pixel would vanish. So show the layers that
    # stood out, and the largest of neighbouring steps.
    order = np.lexsort((-ratios.filled(0).max(axis=1), ratios.count(axis=1)))
    shown = sorted(order[:_MOST_ROWS], key=lambda i: _by_block(paths[i]))
    stride = math.ceil(len(steps) / _MOST_COLUMNS)
    starts = np.arange(0, len(steps), stride)
    cells = np.maximum.reduceat(ratios[shown].filled(np.nan), starts, axis=1)

    left = steps[0] - 0.5
    image = axes.imshow(
        np.maximum(cells, 1 / _RANGE),
        cmap=colormaps["RdBu_r"].with_extremes(bad="black"),
        norm=LogNorm(1 / _RANGE, _RANGE),
        extent=(left, left + stride * len(starts), len(shown) - 0.5, -0.5),
        aspect="auto",
        interpolation="nearest",
    )
    labels = [shortened(paths[i], _LONGEST_LABEL) for i in shown]
    axes.set_yticks(range(len(shown)), labels, fontsize=8, parse_math=False)
    axes.set_xlabel("step" + f" (a cell is the largest of {stride})" * (stride > 1))
    if len(shown) < len(paths):
        title = f"the {len(shown)} of {len(paths):,} layers that stood out most"
        axes.set_title(title, size=10)
    return image


def plot(
    name: str,
    steps: np.ndarray,
    norms: np.ndarray,
    losses: np.ndarray | None,
    paths: Sequence[str],
    incidents: Sequence[Incident],
) -> Figure:
    """`norms` has a row for each step: the global norm, then that of each path."""
    if not (len(steps) and paths):
        raise ValueError("There is nothing to plot: the watcher has seen no gradient.")
    heights = {"loss": 1.5} if losses is not None else {}
    heights["norm"] = 2
    if len(paths) > 1:
        heights["layers"] = max(2, 0.15 * min(len(paths), _MOST_ROWS))
    figure = Figure((10, 1 + sum(heights.values())), layout="constrained")
    panels = figure.subplot_mosaic(
        [[key] for key in heights], sharex=True, height_ratios=[*heights.values()]
    )

    if losses is not None:
        _draw_line(panels["loss"], steps, losses, "loss")
    _draw_line(panels["norm"], steps, norms[:, 0], "global norm")
    if np.any(np.isfinite(norms[:, 0]) & (norms[:, 0] > 0)):
        panels["norm"].set_yscale("log", nonpositive="mask")
    lines = [axes for key, axes in panels.items() if key != "layers"]
    shown = [x for x in incidents if x.step + x.length > int(steps[0])]
    _mark(lines, steps, shown)
    if "layers" in panels:
        image = _draw_layers(panels["layers"], steps, norms[:, 1:], paths)
        label = "norm over the layer's median\n(black: not finite)"
        figure.colorbar(
            image, ax=panels["layers"], label=label, format="%g", extend="both"
        )
    else:
        panels["norm"].set_xlabel("step")

    title = f"{name}: steps {steps[0]} to {steps[-1]}"
    if earlier := len(incidents) - len(shown):
        title += f" (not shown: {counted(earlier, 'earlier incident')})"
    lines[0].set_title(title, pad=18)
    return figure
