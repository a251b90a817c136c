"""Decides whether to skip a step, and says why."""

import functools
import math
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import (
    Scalar,
    as_float,
    as_limit,
    check_choice,
    check_length,
    check_limit,
    check_name,
    check_number,
)
from optax_clip._clippers._skip._outliers import init_series, test_outlier
from optax_clip._clippers._skip._rollback import keep_if, update_unless
from optax_clip._docstrings import explain_options
from optax_clip._monitoring._metrics import Recorder, Stats, by_leaf
from optax_clip._norms._groups import global_group, layer_groups
from optax_clip._norms._sharing import measured, norms_of, zeroed
from optax_clip._state import (
    ClipState,
    History,
    SkipState,
    check_history,
    foreign_state,
)
from optax_clip._tree import _shards
from optax_clip._tree._flat import FlatTree, PyTree, flatten, is_inexact
from optax_clip._tree._leaves import Leaf, sum_dtype
from optax_clip._tree._masks import Mask
from optax_clip._tree._reduced import reduced_like, without_reduced
from optax_clip._tree._selection import Selector, flatten_dense
from optax_clip._tree._shards import MeshAxes, Specs

_DETAIL_FLOATS = ("loss", "norm_threshold", "loss_threshold")
_DETAIL_INTEGERS = (
    ("reason", 0),
    ("skipped_in_a_row", 0),
    ("last_skipped_step", -1),
    ("_step", 0),
)


def _largest(norm: jax.Array, axes: MeshAxes) -> jax.Array:
    """Where devices hold gradients of their own, the largest of their norms."""
    if not axes:
        return norm
    # A maximum across devices may drop NaN, so that travels as inf.
    return jax.lax.pmax(jnp.where(jnp.isnan(norm), jnp.inf, norm), axes)


def _find_loss(name: str, extra_args: dict[str, Any]) -> Any:
    loss = extra_args.get(name)
    if loss is None and extra_args.get("loss") is not None:
        warnings.warn(
            f"`update` was given `loss=`, but `skip_bad_steps` looks for `{name}=`, so "
            'it does not watch the loss. Build it with `loss_name="loss"`, or pass '
            f"`{name}=loss` to `update`.",
            stacklevel=3,
        )
    if loss is not None and jnp.shape(loss):
        raise ValueError(
            f"`{name}` must be a scalar loss; got shape {jnp.shape(loss)}."
        )
    return loss


def _mean_loss(value: Any, dtype: Any, axes: MeshAxes) -> jax.Array:
    loss = jax.lax.stop_gradient(jnp.asarray(as_float(value, dtype)))
    return jax.lax.pmean(loss, axes) if axes else loss


def _zero_if(skip: jax.Array, tree: PyTree) -> PyTree:
    def zero(leaf: jax.Array) -> jax.Array:
        plain = without_reduced(leaf)
        return reduced_like(leaf, jnp.where(skip, jnp.zeros_like(plain), plain))

    return jax.tree.map(lambda x: zero(x) if is_inexact(x) else x, tree)


def _is_spoiled(updates: PyTree, old: PyTree, new: PyTree, axes: MeshAxes) -> jax.Array:
    """Whether the update holds NaN or inf, or the state does where it did not."""
    flags = [~jnp.isfinite(x) for x in jax.tree.leaves(updates) if is_inexact(x)]
    before, after = flatten(old), flatten(new)
    for keys, was, now in zip(after.keys, before.values, after.values, strict=True):
        if is_inexact(now) and "clip_metrics" not in keys:
            flags.append(jnp.isfinite(was) & ~jnp.isfinite(now))
    is_spoiled = functools.reduce(jnp.logical_or, map(jnp.any, flags), jnp.bool(False))
    return jax.lax.psum(is_spoiled.astype(int), axes) > 0 if axes else is_spoiled


def _warn_if_watched(guarded: PyTree) -> None:
    states = jax.tree.leaves(guarded, is_leaf=lambda x: isinstance(x, ClipState))
    if any(isinstance(x, ClipState) and "watch" in x.history for x in states):
        warnings.warn(
            "A `watch` inside `skip_bad_steps` forgets the skipped steps, so its "
            "report misses them and numbers later steps too low. Put it outside the "
            "guard.",
            stacklevel=3,
        )


def _details(old: dict[str, Any], skip: jax.Array, causes: list[Any]) -> dict[str, Any]:
    streak = optax.safe_increment(old["skipped_in_a_row"])
    return {
        "reason": jnp.select(causes, range(1, len(causes) + 1)),
        "skipped_in_a_row": jnp.where(skip, streak, 0),
        "last_skipped_step": jnp.where(skip, old["_step"], old["last_skipped_step"]),
        "_step": optax.safe_increment(old["_step"]),
    }


@explain_options
def skip_bad_steps(
    optimizer: optax.GradientTransformation,
    *,
    num_stds: Scalar | None = 6.0,
    window: int | None = None,
    max_norm: Scalar | None = None,
    max_loss: Scalar | None = None,
    check_updates: bool = False,
    loss_name: str = "value",
    mask: Mask = None,
    specs: Specs = None,
    stats: Stats | Literal["details"] = True,
    name: str = "skip_bad_steps",
) -> optax.GradientTransformationExtraArgs:
    """Skips a step whose gradient is not finite, or whose norm or loss is an outlier.

    A skipped step gives a zero update and leaves the state of `optimizer` as it was.
    The loss is watched too if `update` is given `value=loss`. Outliers are looked for
    once half the window is filled, and half a window of them in a row becomes the new
    level. Inside `shard_map` and `pmap` all devices skip together.

    Args:
        optimizer: The transformation to guard. It gets all extra arguments.
        num_stds: How many sample deviations above the window's mean make an outlier.
            `None` looks for no outliers.
        window: How many earlier steps to compare with. `None` means 128.
        max_norm: A fixed norm above which to skip, from the first step on.
        max_loss: The same for the loss. `update` then needs `value=loss`.
        check_updates: Whether also to skip when `optimizer` makes a non-finite update
            or state from a finite gradient. That costs a pass over both.
        loss_name: The extra argument of `update` that holds the loss.
        mask: The leaves to watch, as for a clipper. A skip holds back all leaves.
        stats: Whether the state keeps `metrics`. "leaves" adds the norm of each leaf.
            "details" adds `loss`, `norm_threshold`, `loss_threshold`,
            `skipped_in_a_row`, `last_skipped_step` (-1 before any) and `reason`. That
            is 0 for a step taken, or else the first of these: 1 gradient not finite,
            2 loss not finite, 3 over `max_norm`, 4 over `max_loss`, 5 norm an outlier,
            6 loss an outlier, 7 update or state not finite.

    Examples:
        >>> tx = oc.skip_bad_steps(optax.adam(0.1))
        >>> update, state = tx.update(jnp.array([jnp.nan]), tx.init(jnp.zeros(1)))
        >>> print(update, oc.metrics(state)["skip_bad_steps/skipped_steps"])
        [0.] 1
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(
            f"`optimizer` must be an Optax transformation; got {optimizer!r}."
        )
    if num_stds is not None:
        check_number("num_stds", num_stds, lambda x: x > 0, "positive, or `None`")
    if max_loss is not None:
        check_number("max_loss", max_loss, lambda x: not math.isnan(x), "a number")
    check_limit("max_norm", max_norm, schedule=False)
    check_choice("check_updates", check_updates, [True, False])
    check_name("loss_name", loss_name)
    length = check_length("window", window, default=128, least=2)
    select = Selector(mask, specs).checked()
    has_details = stats == "details"
    floats = ("norm", "skipped") + _DETAIL_FLOATS * has_details
    recorder = Recorder(
        name, stats, floats, ("skipped_steps",), _DETAIL_INTEGERS * has_details
    ).checked([True, False, "leaves", "details"])
    # `optax.MultiSteps` takes extra arguments, but is not a `GradientTransformation`.
    is_plain = isinstance(optimizer, optax.GradientTransformation)
    inner = optax.with_extra_args_support(optimizer) if is_plain else optimizer

    def init_history(params: FlatTree) -> History:
        dtype = sum_dtype(params.values)
        return {key: init_series(length, dtype) for key in ("norms", "losses")}

    def init(params: PyTree) -> SkipState:
        tree = flatten(params)
        select.warn_if_empty(tree)
        record = recorder.init(tree, select.stack_shapes(tree))
        guarded = inner.init(params)
        _warn_if_watched(guarded)
        return SkipState(init_history(tree), record, guarded)

    def judge(
        leaves: list[Leaf], loss: Any, history: History, axes: MeshAxes
    ) -> tuple[list[Any], dict[str, Any], History]:
        """The causes for a skip in the order of their codes, metrics, and history."""
        if loss is None and max_loss is not None:
            raise ValueError(
                f"`max_loss` needs the loss: call `update(..., {loss_name}=loss)`."
            )
        dtype = history["norms"]["raw"].dtype
        none, margin = as_limit(None, dtype), as_limit(num_stds, dtype)
        most_norm = as_limit(max_norm, dtype)
        most_loss = none if max_loss is None else as_float(max_loss, dtype)

        exact = jax.lax.stop_gradient(norms_of(global_group(leaves)))
        summed = _shards.union(entry for leaf in leaves for entry in leaf.split)
        others = tuple(axis for axis in axes if axis not in summed)
        norm = _largest(exact.saturated(), others)
        is_finite = jnp.isfinite(norm)
        norm = jnp.where(is_finite, jnp.minimum(norm, jnp.finfo(dtype).max), norm)
        norm = norm.astype(dtype)
        odd_norm, norm_threshold, norms = test_outlier(
            history["norms"], norm, most_norm, margin, none
        )
        values = {"norm": norm if others else exact.to_float()}
        values |= {"norm_threshold": norm_threshold, "loss_threshold": none}
        causes: list[Any] = [
            ~is_finite,
            False,
            norm > most_norm,
            False,
            odd_norm,
            False,
        ]
        losses = history["losses"]
        if loss is not None:
            values["loss"] = loss = _mean_loss(loss, dtype, axes)
            odd_loss, values["loss_threshold"], losses = test_outlier(
                losses, loss, most_loss, margin, none
            )
            causes[1::2] = ~jnp.isfinite(loss), loss > most_loss, odd_loss
        return causes, values, {"norms": norms, "losses": losses}

    def update(
        updates: PyTree, state: SkipState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SkipState]:
        if not isinstance(state, SkipState):
            raise ValueError(foreign_state(name, f"got a {type(state).__name__}"))
        history, record, old = state
        # Judged as the optimizer will get it: a sparse leaf's sum may overflow.
        tree = flatten(flatten_dense(updates).rebuild({}))
        check_history(name, history, jax.eval_shape(lambda: init_history(tree)))
        recorder.check(record)
        leaves = measured(select(tree).leaves)
        splits = (entry for leaf in leaves for entry in leaf.split)
        axes = _shards.union([_shards.manual_axes(), *splits])
        loss = _find_loss(loss_name, extra_args)
        causes, values, history = judge(leaves, loss, history, axes)
        skip = functools.reduce(jnp.logical_or, causes)

        # The optimizer gets zeros in place of a bad gradient, and the norms with them.
        given = dict(enumerate(_zero_if(skip, tree.values)))
        for leaf in zeroed(leaves, skip):
            if is_inexact(tree.values[leaf.position]):
                given[leaf.position] = leaf.value
        updates, new = update_unless(
            skip,
            lambda: inner.update(tree.rebuild(given), old, params, **extra_args),
            old,
        )
        if check_updates:
            causes.append(_is_spoiled(updates, old, new, axes))
            skip |= causes[-1]
            new = keep_if(skip, old, new)

        if recorder.wants(record, "norm"):
            values |= {"skipped": skip, "skipped_steps": skip}
            if recorder.wants(record, "reason"):
                values |= _details(record[name], skip, causes)
            if recorder.wants(record, "leaf_norm"):
                layers = layer_groups(leaves)
                values["leaf_norm"] = by_leaf(layers, norms_of(layers).to_float())
            record = recorder.update(record, values)
        return _zero_if(skip, updates), SkipState(history, record, new)

    return optax.GradientTransformationExtraArgs(init, update)
