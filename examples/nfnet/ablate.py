"""The paper's experiment on batch size and threshold, at a size for one CPU core."""

import collections
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import optax_clip as oc
from examples.common.run import Record, Run
from examples.nfnet import data
from examples.nfnet.batches import Batch, training_batches
from examples.nfnet.evaluate import make_evaluator
from examples.nfnet.parallel import Devices
from examples.nfnet.recipe import (
    FIRST_RELEASE_SETTINGS,
    Clipper,
    Recipe,
    make_optimizer,
    make_schedule,
)
from examples.nfnet.step import Network, accumulate, update

THRESHOLDS = (0.01, 0.02, 0.04, 0.08, 0.16)
_GRID = ("no clipping", *(f"AGC {t}" for t in THRESHOLDS))
_WHOLE_LEAF = {"se/*/kernel": (0, 1), "head/kernel": (0, 1), "kernel": (0, 1, 2, 3)}
# What the report on a run of AGC 0.01 at batch 1024 says to exclude.
_ADVISED = [
    "head/kernel",
    "skip_gain",
    "shortcut/bias",
    "final_conv/bias",
    "head/bias",
    "stem/*/bias",
]
PART = 64  # Gradients always cover this many images, so they compile once.


class Method(NamedTuple):
    clip: Clipper = "adaptive_grad_clip"
    options: dict[str, Any] | None = None
    warmup: float = 0.25
    """The warm-up's share of the run."""


METHODS = {
    "no clipping": Method("none"),
    "no clipping, long warm-up": Method("none", warmup=0.75),
    **{f"AGC {t}": Method(options={"clipping": t}) for t in THRESHOLDS},
    "AGC 0.01, classifier too": Method(options={"mask": None}),
    "AGC 0.01, skip gains free": Method(
        options={"mask": oc.select(exclude=["head/kernel", "skip_gain"])}
    ),
    "AGC 0.01, the report's mask": Method(
        options={"mask": oc.select(exclude=_ADVISED)}
    ),
    "AGC 0.01, leaf-wise": Method(options={"axis": _WHOLE_LEAF}),
    **{
        f"global norm {t}": Method("clip_by_global_norm", {"max_norm": t, "mask": None})
        for t in (0.1, 0.3, 1.0)
    },
}
_RIVALS_AT_FOCUS = (
    "no clipping, long warm-up",
    "AGC 0.08",
    "AGC 0.01, classifier too",
    "AGC 0.01, skip gains free",
    "AGC 0.01, the report's mask",
    "AGC 0.01, leaf-wise",
    "global norm 0.3",
)
_RIVALS_AT_LARGEST = ("no clipping, long warm-up", "AGC 0.04", "AGC 0.16")


class Cell(NamedTuple):
    method: str
    batch_size: int
    seed: int


def plan(batch_sizes: Sequence[int], focus: int, seeds: int) -> list[Cell]:
    """Lists the runs: one seed of each setting, and all seeds of the decisive ones."""
    cells = [Cell(method, size, 0) for method in _GRID for size in batch_sizes]
    cells += [Cell(method, focus, 0) for method in METHODS]
    repeated = [(method, size) for size in batch_sizes for method in _GRID[:2]]
    repeated += [(method, focus) for method in _RIVALS_AT_FOCUS]
    repeated += [(method, max(batch_sizes)) for method in _RIVALS_AT_LARGEST]
    cells += [Cell(*each, seed) for each in repeated for seed in range(seeds)]
    return list(dict.fromkeys(cells))


def ablate(base: Recipe, cells: Iterable[Cell], out: Path) -> list[Record]:
    """Runs the cells that `out` does not hold yet, and gives all its results."""
    images, held_out = data.load(base.data)
    network = Network(base, len(images.classes))
    gradient = jax.jit(network.gradient)
    evaluate = make_evaluator(network, held_out, Devices("jit", 1), 100, tqdm.write)
    run = Run(out)
    run.claim(dataclasses.asdict(base), assumed=FIRST_RELEASE_SETTINGS)
    with run.lock():
        run.rewind()
        done = {Cell(*(r[name] for name in Cell._fields)) for r in run.records()}
        for cell in cells:
            if cell not in done:
                start = time.process_time()
                result = _run_cell(cell, network, images, gradient, evaluate)
                seconds = round(time.process_time() - start)
                run.log({**cell._asdict(), **result, "cpu_seconds": seconds})
                done.add(cell)
        return run.records()


def _run_cell(
    cell: Cell,
    network: Network,
    images: data.Split,
    gradient: Callable[..., Any],
    evaluate: Callable[..., Record],
) -> Record:
    method, base = METHODS[cell.method], network.recipe
    recipe = dataclasses.replace(
        base,
        seed=cell.seed,
        batch_size=cell.batch_size,
        clip=method.clip,
        warmup_epochs=method.warmup * base.epochs,
    )
    schedule = make_schedule(recipe, len(images))
    optimizer = make_optimizer(recipe, schedule, **(method.options or {}))
    state = Network(recipe, network.num_classes).init(optimizer)
    apply = jax.jit(functools.partial(update, optimizer, recipe.ema_decay))
    steps = range(recipe.steps(len(images)))
    label = f"{cell.method}, batch {cell.batch_size}, seed {cell.seed}"
    batches = training_batches(images, recipe, steps)
    for batch, _ in tqdm(batches, label, len(steps)):
        parts = [
            Batch(*(x[None, start : start + PART] for x in batch))
            for start in range(0, cell.batch_size, PART)
        ]
        state, metrics = apply(state, accumulate(gradient, state, parts), len(parts))
        if not np.isfinite(metrics["loss"]):
            return {"top1": None, "steps": int(state.step)}
    return {"top1": round(evaluate({"": state.params})["top1"], 4), "steps": len(steps)}


def _by_cell(results: Iterable[Record]) -> dict[tuple[str, int], list[float | None]]:
    scores = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: result["seed"]):
        scores[result["method"], result["batch_size"]].append(result["top1"])
    return dict(scores)


def table(results: Iterable[Record]) -> str:
    """Held-out accuracy in percent for each seed, as Markdown."""
    scores = _by_cell(results)
    sizes = sorted({size for _, size in scores})
    rows = [["", *(f"batch {size}" for size in sizes)], ["---"] * (1 + len(sizes))]
    for method in METHODS:
        cells = [
            ", ".join("NaN" if x is None else f"{100 * x:.1f}" for x in seeds)
            for seeds in (scores.get((method, size), []) for size in sizes)
        ]
        if any(cells):
            rows.append([method, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: Iterable[Record], focus: int, path: Path) -> None:
    """Lines and bars are means, dots are seeds, and a diverged run counts as 0."""
    scores = {
        cell: [100 * (x or 0) for x in seeds]
        for cell, seeds in _by_cell(results).items()
    }
    sizes = sorted({size for _, size in scores})
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for method in _GRID:
        if own := [size for size in sizes if (method, size) in scores]:
            means = [statistics.mean(scores[method, size]) for size in own]
            (line,) = left.plot(own, means, label=method)
            for size in own:
                seeds = scores[method, size]
                left.plot([size] * len(seeds), seeds, ".", color=line.get_color())
    left.set(xscale="log", xlabel="batch size B, at rate 0.1·B/256", ylim=(-3, 100))
    left.set_xticks(sizes, [*map(str, sizes)])
    left.set_xticks([], minor=True)
    left.set(ylabel="test accuracy, % (diverged: 0)", title="Batch size and threshold")
    left.grid(alpha=0.3)
    left.legend()
    for method in reversed(METHODS):
        if seeds := scores.get((method, focus), []):
            right.barh(method, statistics.mean(seeds), color="lightsteelblue")
            right.plot(seeds, [method] * len(seeds), "k.")
    right.set(xlim=(-3, 100), xlabel="test accuracy, %", title=f"Batch {focus}")
    figure.savefig(path, dpi=110)
