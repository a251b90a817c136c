"""The path that every clipper takes: select, measure, limit, rescale, record."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import Limit, Nonfinite, as_limit, known_number
from optax_clip._monitoring._metrics import Recorder, Stats, by_leaf
from optax_clip._norms._groups import layer_groups
from optax_clip._norms._rescale import Comparison, Summary, rescale, summarize
from optax_clip._norms._sharing import measured, norms_of
from optax_clip._state import ClipState, History, check_history, foreign_state
from optax_clip._tree._flat import FlatTree, PyTree, flatten
from optax_clip._tree._leaves import Leaf, sum_dtype
from optax_clip._tree._selection import Selector, flatten_dense


class Clipped(NamedTuple):
    """What a clipper made of one gradient."""

    values: dict[int, jax.Array]
    summarize: Callable[[], Summary]
    limit: jax.Array | None
    history: History


class Gradient(NamedTuple):
    """What a clipper is given for one update."""

    tree: FlatTree
    leaves: list[Leaf]
    weights: list[Leaf]
    limits: dict[str, Any]
    """The clipper's limits by name, with schedules evaluated."""
    history: History
    nonfinite: Nonfinite
    ord: float

    @property
    def dtype(self) -> Any:
        return sum_dtype(leaf.value for leaf in self.leaves)

    def limit(self, name: str) -> jax.Array:
        return as_limit(self.limits[name], self.dtype)

    def clip(
        self,
        comparisons: Sequence[Comparison],
        limit: jax.Array | None = None,
        history: History | None = None,
    ) -> Clipped:
        """Rescales each group to its limit. `limit` is only recorded."""
        values = rescale(comparisons, self.nonfinite)
        summary = functools.partial(summarize, comparisons, self.ord, self.nonfinite)
        return Clipped(values, summary, limit, history or {})


def _evaluate(name: str, limit: Limit, state: Any) -> Any:
    if not callable(limit):
        return limit
    value = limit(state.step)
    known_number(name, value)
    return value


def clipper(
    clip: Callable[[Gradient], Clipped],
    limits: Mapping[str, Limit],
    selector: Selector,
    stats: Stats,
    name: str,
    *,
    ord: float = 2.0,
    has_one_limit: bool = True,
    reads_weights: bool = False,
    is_elementwise: bool = False,
    check_params: Callable[[FlatTree, Selector], None] | None = None,
    init_history: Callable[[FlatTree], History] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The Optax transformation that applies `clip`. `limits` may hold schedules.

    Equinox flattens and hashes what the two functions close over, so that is nothing
    but functions, trees and hashable values.
    """
    select = selector.checked()
    floats = ("norm", "clipped_norm", "clipped_fraction") + ("limit",) * has_one_limit
    counters = ("clipped_steps", "nonfinite_steps")
    recorder = Recorder(name, stats, floats, counters).checked()
    needs_state = bool(init_history) or any(map(callable, limits.values()))

    def init(params: PyTree) -> optax.OptState:
        tree = flatten(params)
        select.warn_if_empty(tree)
        record = recorder.init(tree, select.stack_shapes(tree))
        if check_params:
            check_params(tree, select)
        if not (needs_state or record):
            return optax.EmptyState()
        history = init_history(tree) if init_history else {}
        return ClipState(jnp.zeros((), jnp.int32), history, record)

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        tree, history, record = flatten_dense(updates), {}, {}
        if isinstance(state, ClipState):
            history, record = state.history, state.clip_metrics
            fresh = jax.eval_shape(lambda: init_history(tree)) if init_history else {}
            check_history(name, history, fresh)
            recorder.check(record)
        elif needs_state:
            difference = f"got a {type(state).__name__}"
            raise ValueError(foreign_state(name, difference))

        records, records_leaves = (
            recorder.wants(record, k) for k in ("norm", "leaf_norm")
        )
        is_measured = records or not is_elementwise
        _, leaves, weights = select(
            tree, params, with_weights=reads_weights, is_measured=is_measured
        )
        if records_leaves and ord == 2:
            leaves = measured(leaves)
        current = {key: _evaluate(key, limit, state) for key, limit in limits.items()}
        clipped = clip(
            Gradient(tree, leaves, weights, current, history, select.nonfinite, ord)
        )

        if records:
            summary = clipped.summarize()
            values = summary._asdict() | {
                "clipped_steps": summary.clipped_fraction > 0,
                "nonfinite_steps": summary.is_nonfinite,
            }
            if has_one_limit:
                values["limit"] = clipped.limit
            if records_leaves:
                layers = layer_groups(leaves)
                values["leaf_norm"] = by_leaf(layers, norms_of(layers, ord).to_float())
            record = recorder.update(record, values)
        if isinstance(state, ClipState):
            state = ClipState(optax.safe_increment(state.step), clipped.history, record)
        return tree.rebuild(clipped.values), state

    return optax.GradientTransformationExtraArgs(init, update)
