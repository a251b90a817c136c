"""The study's tables and plot."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.choosing.methods import BASELINES, LIMITS
from benchmarks.choosing.study import (
    COLUMNS,
    CONDITIONS,
    REPORTED_SEEDS,
    Cell,
    Losses,
    choose,
    rank_candidates,
)
from benchmarks.choosing.workloads import WORKLOADS

Column = tuple[str, str]
_DIVERGED_AT = 3000  # Where the plot draws a diverged run, in percent.


def _seeds(losses: Losses, column: Column, method: str) -> np.ndarray:
    return np.array([losses[Cell(*column, method, seed)] for seed in REPORTED_SEEDS])


def _methods(losses: Losses) -> list[str]:
    return list(dict.fromkeys([*BASELINES, choose(losses)]))


def best_limit(losses: Losses, column: Column) -> str:
    """Picked with hindsight, on the reported seeds, which favours the limit."""
    return min(LIMITS, key=lambda method: _seeds(losses, column, method).mean())


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def loss_table(losses: Losses) -> str:
    """The mean and sample deviation over seeds, or how many of them diverged."""

    def entry(column: Column, method: str) -> str:
        each = _seeds(losses, column, method)
        if diverged := np.isinf(each).sum():
            return f"{diverged} diverged"
        text = f"{each.mean():.3f} ±{each.std(ddof=1):.3f}"
        return f"**{text}**" if method == best_limit(losses, column) else text

    return _markdown(
        ["method", *map(", ".join, COLUMNS)],
        ([m, *(entry(column, m) for column in COLUMNS)] for m in _methods(losses)),
    )


def goal_table(losses: Losses) -> str:
    """The recipe's gap to the best limit, with the standard error of paired seeds."""
    recipe, rows = choose(losses), []
    for column in COLUMNS:
        limit = best_limit(losses, column)
        ours, best = _seeds(losses, column, recipe), _seeds(losses, column, limit)
        gap = noise = "diverged"
        if np.isfinite(ours + best).all():
            gaps = (ours - best) / best.mean()
            gap = f"{gaps.mean():+.1%} ±{gaps.std(ddof=1) / math.sqrt(len(gaps)):.1%}"
            noise = f"{best.std(ddof=1) / best.mean():.1%}"
        rows.append([", ".join(column), f"{LIMITS[limit]:g}", gap, noise])
    return _markdown(["workload", "best limit", f"gap of {recipe}", "seed noise"], rows)


def candidate_table(losses: Losses) -> str:
    return _markdown(
        ["candidate", "worst gap to the best candidate"],
        (
            [method, f"{gap:.1%}" if math.isfinite(gap) else "diverged"]
            for method, gap in rank_candidates(losses).items()
        ),
    )


def plot(losses: Losses, path: Path) -> None:
    """Every reported run, against the mean of the best limit."""
    methods = _methods(losses)
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    axes = figure.subplots(1, len(WORKLOADS), sharex=True, sharey=True)
    for axis, workload in zip(axes, WORKLOADS, strict=True):
        for index, condition in enumerate(CONDITIONS):
            column = (workload, condition)
            best = _seeds(losses, column, best_limit(losses, column)).mean()
            runs = np.array([_seeds(losses, column, method) for method in methods])
            grid, ended = np.indices(runs.shape, float), np.isfinite(runs)
            rows, seeds = grid[0] + 0.36 * (index - 0.5), grid[1]
            colour, gaps = f"C{index}", 100 * (runs[ended] / best - 1)
            axis.plot(gaps, rows[ended], ".", color=colour, label=condition)
            axis.plot(
                _DIVERGED_AT * 1.5 ** (seeds[~ended] - 1.0), rows[~ended], f"x{colour}"
            )
        axis.axvspan(-1, 1, color="C2", alpha=0.2, linewidth=0, label="within 1%")
        axis.axhspan(
            *np.add(methods.index(choose(losses)), [-0.5, 0.5]), color="0.93", zorder=0
        )
        axis.set_xscale("symlog", linthresh=10)
        axis.set_xticks(
            [-10, 0, 10, 100, _DIVERGED_AT], ["-10", "0", "10", "100", "diverged"]
        )
        axis.set_yticks(range(len(methods)), methods)
        axis.set(title=workload, ylim=(len(methods) - 0.5, -0.5))
        axis.grid(alpha=0.3)
    figure.supxlabel("Held-out loss above that of the best fixed limit (%)", size=10)
    axes[0].legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
