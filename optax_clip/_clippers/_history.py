"""`auto_clip`, `clip_by_rule`, and helpers for any clipper that keeps a history."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.tree import where

from optax_clip._arguments import (
    Nonfinite,
    Scalar,
    as_float,
    as_limit,
    check_choice,
    check_length,
    check_number,
    check_ord,
    explain_options,
    known_number,
)
from optax_clip._clippers._clipper import Limits, clipper
from optax_clip._norms._groups import Groups, global_group, layer_groups
from optax_clip._norms._rescale import compare
from optax_clip._state import DetailedStats, History, Stats, foreign_state
from optax_clip._transformation import Step
from optax_clip._tree._flat import FlatTree, PyTree, is_inexact
from optax_clip._tree._leaves import Leaf, Stacks, sum_dtype
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector
from optax_clip._tree._shards import Specs

Rule = Callable[[jax.Array, Any], tuple[Any, Any]]

PATIENCE = 25
"""After this many outliers in a row, a clipper takes them as the new normal level."""

SPIKE_RATIO = 10.0
"""A norm this many times its usual level is a spike, however noisy the norms are."""


def sanitize(norms: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Replaces zero and non-finite norms by 1, and flags the others as usable."""
    values = jnp.where(jnp.isfinite(norms), norms, 0).astype(dtype)
    usable = values > 0
    return jnp.where(usable, jnp.minimum(values, jnp.finfo(dtype).max), 1), usable


def push(recent: jax.Array, value: jax.Array) -> jax.Array:
    """Puts `value` first in a window that runs from the newest to the oldest."""
    return jnp.concatenate([value[None], recent[:-1]])


def layer_count(params: FlatTree, leaves: list[Leaf]) -> int:
    """The rows of a per-leaf history: one per leaf, or per layer of a stacked leaf."""
    return len(params.values) + sum(math.prod(x.stack_shape) - 1 for x in leaves)


def layer_slots(step: Step, layers: Groups, table: Any, owner: str) -> np.ndarray:
    """The row of each of `layers` in the per-leaf history `table`."""
    counts, positions = [1] * len(step.tree.values), [x.position for x in layers.leaves]
    for leaf in (*layers.leaves, *step.fp8_scales):
        counts[leaf.position] = math.prod(leaf.stack_shape)
    ends = np.cumsum([0, *counts])
    for column in jax.tree.leaves(table):
        if column.shape[:1] != (ends[-1],):
            difference = (
                f"it is for a tree of {(*column.shape, 1)[0]} leaves, but the "
                f"gradients have {ends[-1]}, counting each layer of their `stacks`"
            )
            raise ValueError(foreign_state(owner, difference))
    return np.array([i for p in positions for i in range(ends[p], ends[p + 1])], int)


@jax.jit
def _percentile(
    recent: jax.Array, norm: jax.Array, percentile: jax.Array, no_limit: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the limit (`no_limit` before the first norm) and the updated window."""
    norm, usable = sanitize(norm, recent.dtype)
    recent = jnp.where(usable, push(recent, norm), recent)
    # Empty slots hold 0, so they sort before every norm.
    ordered, filled = jnp.sort(recent, stable=False), jnp.sum(recent > 0)
    rank = jnp.clip(percentile / 100, 0, 1) * (filled - 1).astype(percentile.dtype)
    below = jnp.floor(rank)
    index = recent.size - filled + below.astype(filled.dtype)
    low, high = (ordered[jnp.minimum(i, recent.size - 1)] for i in (index, index + 1))
    limit = low + (rank - below).astype(low.dtype) * (high - low)
    return jnp.where(filled > 0, limit, no_limit.astype(limit.dtype)), recent


@explain_options
def auto_clip(
    percentile: Scalar = 10.0,
    *,
    window: int | None = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: Stats = True,
    name: str = "auto_clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips the global norm to a percentile of the recent ones, this one included.

    Args:
        percentile: From 0 to 100, interpolated linearly. The default of 10 clips about
            nine steps in ten, and 90 clips about one in ten.
        window: How many norms to keep. `None` means 10,000.

    References:
        Seetharaman, Wichern, Pardo and Le Roux, [AutoClip: adaptive gradient clipping
        for source separation networks](https://arxiv.org/abs/2007.14469), 2020.

    Examples:
        >>> tx = oc.auto_clip(50.0)
        >>> state = tx.init(0.0)
        >>> for norm in (1.0, 3.0, 100.0):
        ...     clipped, state = tx.update(norm, state)
        ...     print(f"{clipped:.1f}")
        1.0
        2.0
        3.0
    """
    check_number("percentile", percentile, lambda x: 0 <= x <= 100, "from 0 to 100")
    length = check_length("window", window, default=10_000)

    def init_history(params: FlatTree, leaves: list[Leaf]) -> History:
        return {"recent": jnp.zeros(length, sum_dtype(params.values))}

    def limit_fn(step: Step) -> Limits:
        group = global_group(step.leaves)
        norm = group.measure()
        settings = as_float(percentile, step.dtype), as_limit(None, step.dtype)
        limit, recent = _percentile(
            step.state.history["recent"], norm.saturated(), *settings
        )
        comparison = compare(group, limit, norms=norm)
        return Limits([comparison], limit, {"recent": recent})

    selector = Selector(mask, specs, nonfinite)
    return clipper(limit_fn, selector, stats, name, init_history=init_history)


def _shapes_and_kinds(history: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: f"{'float' if is_inexact(x) else 'int'}{list(np.shape(x))}", history
    )


def _apply(rule: Rule, norm: jax.Array, history: PyTree) -> tuple[jax.Array, PyTree]:
    norm, usable = sanitize(norm, norm.dtype)
    result = rule(norm, history)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"`rule` must return `(limit, history)`; got {result!r}.")
    limit, new = result
    if limit is not None:
        known_number("rule(norm, history)[0]", limit)
    expected, got = _shapes_and_kinds(history), _shapes_and_kinds(new)
    if got != expected:
        raise TypeError(
            f"`rule` must return a history like the first, {expected}; got {got}."
        )
    new = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new, history)
    return as_limit(limit, norm.dtype), where(usable, new, history)


@explain_options
def clip_by_rule(
    rule: Rule,
    history: PyTree = None,
    *,
    per_leaf: bool = False,
    ord: float | None = None,
    stacks: Stacks = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: DetailedStats = True,
    name: str = "clip_by_rule",
) -> optax.GradientTransformationExtraArgs:
    """Clips the global norm, or each leaf's, to a limit that your own rule sets.

    Args:
        rule: A function from `(norm, history)` to `(limit, history)`, in plain arrays.
            The norm is a positive, finite scalar: one beyond its dtype arrives as the
            largest float. For a zero or non-finite norm the rule is given 1, and the
            history stays as it was. A limit of inf or `None` clips nothing.
            Under `optax.inject_hyperparams`, list it in `static_args`.
        history: The rule's initial state: any tree of arrays.
        per_leaf: Whether each leaf has its own norm and its own copy of the history.

    Examples:
        >>> def twice_the_last(norm, last):
        ...     return 2 * last, jnp.minimum(norm, 2 * last)
        >>> tx = oc.clip_by_rule(twice_the_last, jnp.inf)
        >>> _, state = tx.update(3.0, tx.init(0.0))
        >>> print(tx.update(96.0, state)[0])
        6.0
    """
    if not callable(rule):
        raise TypeError(f"`rule` must be a function of (norm, history); got {rule!r}.")
    for leaf in jax.tree.leaves(history):
        if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, numbers.Number)):
            raise TypeError(f"`history` must hold arrays or numbers; got {leaf!r}.")
    check_choice("per_leaf", per_leaf, [True, False])
    order = check_ord(ord)

    def apply(norm: jax.Array, old: PyTree) -> tuple[jax.Array, PyTree]:
        held, first = (list(map(np.shape, jax.tree.leaves(x))) for x in (old, history))
        if held != first:
            difference = f"its history has the shapes {held}, not {first}"
            raise ValueError(foreign_state(name, difference))
        return _apply(rule, norm, old)

    def init_history(params: FlatTree, leaves: list[Leaf]) -> History:
        copies = (layer_count(params, leaves),) if per_leaf else ()

        def first(value: Any) -> jax.Array:
            dtype = sum_dtype(params.values) if type(value) is float else None
            value = jnp.asarray(value, dtype)
            return jnp.full(copies + value.shape, value, value.dtype)

        return {"rule": jax.tree.map(first, history)}

    def global_limit_fn(step: Step) -> Limits:
        group = global_group(step.leaves)
        norm = group.measure(order)
        limit, new = apply(norm.saturated(), step.state.history["rule"])
        return Limits([compare(group, limit, norms=norm)], limit, {"rule": new})

    def leaf_limit_fn(step: Step) -> Limits:
        layers, table = layer_groups(step.leaves), step.state.history["rule"]
        slots = layer_slots(step, layers, table, name)
        if not step.leaves:
            return Limits([], history=step.state.history)
        norms = layers.measure(order)
        old = jax.tree.map(lambda column: column[slots], table)
        limits, new = jax.vmap(apply)(norms.saturated(), old)
        table = jax.tree.map(lambda column, x: column.at[slots].set(x), table, new)
        return Limits([compare(layers, limits, norms=norms)], None, {"rule": table})

    return clipper(
        leaf_limit_fn if per_leaf else global_limit_fn,
        Selector(mask, specs, nonfinite, stacks),
        stats,
        name,
        ord=order,
        has_one_limit=not per_leaf,
        is_per_leaf=per_leaf,
        init_history=init_history,
    )
