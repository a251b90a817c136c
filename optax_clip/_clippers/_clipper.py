"""The driver of the norm clippers: it rescales to their limits and records metrics."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import optax

from optax_clip._arguments import Limit, as_limit, known_number
from optax_clip._clippers._details import details
from optax_clip._norms._rescale import Comparison, Summary, rescale, summarize
from optax_clip._state import DETAILS, DetailedStats, History, Recorder
from optax_clip._transformation import Outcome, Step, transformation
from optax_clip._tree._selection import Selector


class Limits(NamedTuple):
    """The limits that a clipper sets for one step."""

    comparisons: Sequence[Comparison]
    limit: jax.Array | None = None
    """The `limit` metric, for a clipper whose groups all have the same limit."""
    history: History | None = None
    floored: Sequence[jax.Array] | None = None
    """For each comparison of AGC, which units have weights below `eps`."""


def scheduled(name: str, value: Limit, step: Step) -> Any:
    """Evaluates `value` at this step if it is a schedule, and else returns it."""
    if callable(value):
        value = value(step.state.step)
        known_number(name, value)
    return value


def current_limit(name: str, limit: Limit, step: Step) -> jax.Array:
    return as_limit(scheduled(name, limit, step), step.dtype)


def clip_recorder(
    name: str, stats: DetailedStats, has_one_limit: bool, is_per_leaf: bool = False
) -> Recorder:
    floats = ("norm", "clipped_norm", "clipped_fraction") + ("limit",) * has_one_limit
    recorder = Recorder(name, stats, floats, ("clipped_steps", "nonfinite_steps"))
    recorder = recorder.checked([True, False, "leaves", *["details"] * is_per_leaf])
    return recorder._replace(tables=DETAILS) if stats == "details" else recorder


def clip_metrics(summary: Summary, limit: jax.Array | None) -> dict[str, Any]:
    return summary._asdict() | {
        "clipped_steps": summary.clipped_fraction > 0,
        "nonfinite_steps": summary.is_nonfinite,
        "limit": limit,
    }


def clipper(
    limit_fn: Callable[[Step], Limits],
    selector: Selector,
    stats: DetailedStats,
    name: str,
    *,
    ord: float = 2.0,
    has_one_limit: bool = True,
    is_per_leaf: bool = False,
    **options: Any,
) -> optax.GradientTransformationExtraArgs:
    """Scales groups down to `limit_fn`'s limits. `options` go to `transformation`."""
    nonfinite = selector.nonfinite
    recorder = clip_recorder(name, stats, has_one_limit, is_per_leaf)

    def advance(step: Step) -> Outcome:
        comparisons, limit, history, floored = limit_fn(step)

        def metrics() -> dict[str, Any]:
            values = clip_metrics(summarize(comparisons, ord, nonfinite), limit)
            record = step.state.clip_metrics[name]
            if is_per_leaf and isinstance(record.get("_trace"), Mapping):
                # A leaf that was masked when the state was made has no place in it.
                traces = {path: record["_trace"][path] for path in record["leaf_norm"]}
                values |= details(comparisons, floored, traces, ord, nonfinite)
            return values

        clipped = step.tree.rebuild(rescale(comparisons, nonfinite))
        return Outcome(clipped, history or {}, metrics)

    return transformation(advance, selector, recorder, ord=ord, **options)
