"""Compiles rival steps, checks that they agree, times them in turn, and reports."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HEADER = (
    "| case | rival | ms | spread | ÷ no clip | ÷ Optax | differs from Optax "
    "| compile s | temporaries MB |\n|---|---|--:|--:|--:|--:|--:|--:|--:|"
)
_FLOAT32_TOLERANCE = 1e-2


@dataclasses.dataclass
class Rival:
    """A step from `(carried, own, given)` to `(carried, own)`, which are donated.

    The rivals of a case pass one `carried` on, so that they touch the same memory. A
    rival named "x, y" is compared with the one named "x, Optax".
    """

    step: Callable[[Any, Any, Any], tuple[Any, Any]]
    own: Any = ()
    is_jax: bool = True
    calls: int = 1
    """How many steps are timed as one, such as the micro-batches of an update."""
    compile_seconds: float | None = None
    temporaries: int | None = None

    def compile(self, carried: Any, given: Any) -> None:
        jax.clear_caches()
        start = time.perf_counter()
        jitted = jax.jit(self.step, donate_argnums=(0, 1))
        lowered = jitted.lower(carried, self.own, given)
        self.step = compiled = lowered.compile()
        self.compile_seconds = time.perf_counter() - start
        memory = compiled.memory_analysis()
        self.temporaries = memory.temp_size_in_bytes if memory else None

    def run(self, carried: Any, given: Any) -> Any:
        for _ in range(self.calls):
            carried, self.own = self.step(carried, self.own, given)
        return jax.block_until_ready((carried, self.own))[0]


def copy(tree: Any) -> Any:
    return jax.block_until_ready(jax.device_put(tree, may_alias=False))


def _baseline(name: str) -> str:
    return f"{name.split(',')[0]}, Optax"


def _differences(
    rivals: Mapping[str, Rival], start: Any, given: Any
) -> dict[str, float]:
    """How far each rival's first step is from Optax's, in its worst leaf."""
    samples = {}
    for name, rival in rivals.items():
        if _baseline(name) in rivals:
            leaves = jax.tree.leaves(rival.run(copy(start), given))
            samples[name] = [np.asarray(x).ravel()[:4096].astype(float) for x in leaves]
    differences = {}
    for name in samples:
        pairs = zip(samples[name], samples[_baseline(name)], strict=True)
        errors = [np.linalg.norm(a - b) / (np.linalg.norm(b) or 1) for a, b in pairs]
        differences[name] = worst = float(np.max(errors))
        # In bfloat16 Optax's own sums are wrong, so the difference is only reported.
        is_narrow = any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves(start))
        if not (is_narrow or worst <= _FLOAT32_TOLERANCE):
            raise RuntimeError(f"{name!r} differs from Optax by {worst:.2g}.")
    return differences


def _interleave(
    rivals: Mapping[str, Rival], start: Any, given: Any, repeats: int, restart: bool
) -> dict[str, list[float]]:
    names, carried = list(rivals), copy(start)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(repeats + 1):
        first = round_number % len(names)
        for name in names[first:] + names[:first]:
            carried = copy(start) if restart else carried
            began = time.perf_counter()
            carried = rivals[name].run(carried, given)
            if round_number:  # The first round warms up.
                seconds[name].append(time.perf_counter() - began)
    return seconds


def _cell(value: float | None, spec: str, unit: float = 1.0) -> str:
    return "" if value is None else format(value / unit, spec)


def race(
    case: str,
    rivals: Mapping[str, Rival],
    start: Any,
    given: Any,
    repeats: int,
    *,
    restart: bool = False,
) -> None:
    """Prints a row per rival. The spread is the interquartile range over the median.

    With `restart`, each step begins from `start` rather than from the step before.
    """
    for rival in rivals.values():
        if rival.is_jax and rival.compile_seconds is None:
            rival.compile(start, given)
    differences = _differences(rivals, start, given)
    seconds = _interleave(rivals, start, given, repeats, restart)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, rival in rivals.items():
        low, median, high = statistics.quantiles(seconds[name], method="inclusive")
        baselines = ("no clip", _baseline(name))
        ratios = (median / medians[b] if b in medians else None for b in baselines)
        cells = [
            case,
            name,
            f"{median * 1e3:.2f}",
            f"{(high - low) / median:.0%}",
            *(_cell(ratio, ".2f") for ratio in ratios),
            _cell(differences.get(name), ".0e"),
            _cell(rival.compile_seconds, ".1f"),
            _cell(rival.temporaries, ".1f", 1e6),
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
