"""The life cycle that every clipper, the guard and the watcher fill in.

`init` outlines the selected leaves, and makes a state for them. `update` checks that
state, selects the leaves, lets the transformation advance, and records its metrics.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import as_float
from optax_clip._compat import manual_axes
from optax_clip._norms._groups import Groups, layer_groups
from optax_clip._state import (
    ClipState,
    History,
    Recorder,
    SkipState,
    check_history,
    foreign_state,
    leaf_name,
)
from optax_clip._tree._flat import FlatTree, PyTree, flatten
from optax_clip._tree._leaves import Leaf, sum_dtype
from optax_clip._tree._selection import Selector, flatten_dense
from optax_clip._tree._shards import MeshAxes, union


class Step(NamedTuple):
    """What a transformation is given for one update."""

    updates: PyTree
    state: Any
    params: PyTree
    extra_args: dict[str, Any]
    tree: FlatTree
    """`updates`, with dense leaves."""
    leaves: list[Leaf]
    weights: dict[int, jax.Array]
    """Those of `leaves`, by position, if the transformation reads them."""
    fp8_scales: Sequence[Leaf]

    @property
    def watched(self) -> list[Leaf]:
        """`leaves`, and each fp8 scale as zero, or as NaN if it is not finite."""
        return [*self.leaves, *(x.with_value(0 * x.value) for x in self.fp8_scales)]

    @property
    def dtype(self) -> Any:
        return sum_dtype(leaf.value for leaf in self.leaves)

    @property
    def split_axes(self) -> MeshAxes:
        """The named axes over which some leaf is split."""
        return union(
            entry for leaf in (*self.leaves, *self.fp8_scales) for entry in leaf.split
        )

    def loss(self, name: str, dtype: Any) -> jax.Array | None:
        """The extra argument `name` if there is one, as a mean over the devices."""
        if (value := self.extra_args.get(name)) is None:
            return None
        if shape := jnp.shape(value):
            raise ValueError(f"`{name}` must be a scalar loss; got shape {shape}.")
        loss = jax.lax.stop_gradient(jnp.asarray(as_float(value, dtype)))
        axes = union([manual_axes(), self.split_axes])
        return jax.lax.pmean(loss, axes) if axes else loss

    def of_weights(self, groups: Groups) -> Groups:
        """The same groups, of the weights."""
        return groups.with_values([self.weights[x.position] for x in groups.leaves])


class Outcome(NamedTuple):
    """What a transformation made of one step."""

    updates: PyTree
    history: History
    metrics: Callable[[], dict[str, Any]]
    """Called only if the state keeps metrics."""
    inner_state: optax.OptState = None


def by_leaf(layers: Groups, values: jax.Array) -> dict[str, jax.Array]:
    """Names the entries of an array that has one for each layer."""
    names = (leaf_name(leaf.path) for leaf in layers.leaves)
    return dict(zip(names, layers.unpack(values), strict=True)) if layers.leaves else {}


def transformation(
    advance: Callable[[Step], Outcome],
    selector: Selector,
    recorder: Recorder,
    *,
    init_history: Callable[[FlatTree, list[Leaf]], History] | None = None,
    init_inner: Callable[[PyTree], optax.OptState] | None = None,
    check_params: Callable[[FlatTree, list[Leaf]], None] | None = None,
    ord: float = 2.0,
    has_schedule: bool = False,
    reads_weights: bool = False,
    is_elementwise: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """The Optax transformation that runs `advance`.

    Equinox flattens and hashes what its two functions close over, so that is nothing
    but functions, trees and hashable values.

    Args:
        advance: Takes one step.
        selector: Picks the leaves.
        recorder: Keeps the metrics.
        init_history: Makes the first history from the tree and its selected leaves.
        init_inner: For the guard, makes the state of the optimizer inside it.
        check_params: Raises or warns at `init`, from the same two.
        ord: The order of the norms in the metric `leaf_norm`.
        has_schedule: Whether `advance` reads the state's `step`.
        reads_weights: Whether `advance` reads `Step.weights`.
        is_elementwise: Whether `advance` needs no norm, and so no `specs`.
    """
    select, name = selector.checked(), recorder.name
    own_type = SkipState if init_inner else ClipState
    needs_state = bool(init_history) or has_schedule

    def first_history(tree: FlatTree, leaves: list[Leaf]) -> History:
        return init_history(tree, leaves) if init_history else {}

    def init(params: PyTree) -> optax.OptState:
        tree = flatten(params)
        select.warn_if_empty(tree)
        leaves = select.abstract_leaves(tree)
        if check_params:
            check_params(tree, leaves)
        history, record = first_history(tree, leaves), recorder.init(tree, leaves)
        if init_inner:
            return SkipState(history, record, init_inner(params))
        if needs_state or record:
            return ClipState(jnp.zeros((), jnp.int32), history, record)
        return optax.EmptyState()

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.OptState]:
        # As in Optax, a stateless clipper returns an unknown state unchanged.
        is_own = isinstance(state, own_type)
        if not is_own and (needs_state or isinstance(state, SkipState)):
            raise ValueError(foreign_state(name, f"got a {type(state).__name__}"))
        record = state.clip_metrics if is_own else {}
        keeps_metrics = recorder.keeps(record, "norm")
        keeps_leaves = recorder.keeps(record, "leaf_norm")

        # The guard measures a sparse leaf in the dtype that its optimizer will get,
        # in which duplicate entries may add up to inf.
        tree = flatten_dense(updates, upcast_sparse=not init_inner)
        _, leaves, weights, scales = select(
            tree,
            params,
            with_weights=reads_weights,
            is_measured=keeps_metrics or not is_elementwise,
        )
        if is_own:
            fresh = jax.eval_shape(lambda: first_history(tree, leaves))
            check_history(name, state.history, fresh)
            recorder.check(record, leaves)

        by_position = {leaf.position: leaf.value for leaf in weights}
        step = Step(
            updates, state, params, extra_args, tree, leaves, by_position, scales
        )
        updates, history, metrics, inner_state = advance(step)

        if keeps_metrics:
            values = metrics()
            if keeps_leaves and "leaf_norm" not in values:
                layers = layer_groups(leaves)
                values["leaf_norm"] = by_leaf(layers, layers.measure(ord).to_float())
            record = recorder.update(record, values)
        if init_inner:
            state = SkipState(history, record, inner_state)
        elif is_own:
            state = ClipState(optax.safe_increment(state.step), history, record)
        return updates, state

    return optax.GradientTransformationExtraArgs(init, update)
