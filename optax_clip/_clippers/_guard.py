"""Decides whether to skip a step, and says why."""

import functools
import math
import warnings
from typing import Any, Literal, NamedTuple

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
    explain_options,
)
from optax_clip._clippers._in_place import update_unless
from optax_clip._clippers._outliers import init_series, test_outlier
from optax_clip._clippers._rollback import zero_tree_if, zeroed_gradient
from optax_clip._norms._groups import global_group
from optax_clip._norms._rescale import computed_once
from optax_clip._state import ClipState, History, Recorder, Stats
from optax_clip._transformation import Outcome, Step, transformation
from optax_clip._tree import _shards
from optax_clip._tree._flat import (
    FlatTree,
    PyTree,
    flatten,
    is_inexact,
)
from optax_clip._tree._leaves import Leaf, sum_dtype
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector
from optax_clip._tree._shards import MeshAxes, Specs

_DETAIL_FLOATS = ("loss", "norm_threshold", "loss_threshold")
_DETAIL_INTEGERS = (
    ("reason", 0),
    ("skipped_in_a_row", 0),
    ("last_skipped_step", -1),
    ("_step", 0),
)


class _Finding(NamedTuple):
    """What the guard makes of one number: the gradient's norm, or the loss."""

    series: History
    threshold: jax.Array
    is_nonfinite: Any = False
    is_over_ceiling: Any = False
    is_outlier: Any = False


def _examine(
    series: History, value: jax.Array, ceiling: jax.Array, num_stds: Scalar | None
) -> _Finding:
    no_limit = as_limit(None, value.dtype)
    is_outlier, threshold, series = test_outlier(
        series, value, ceiling, as_limit(num_stds, value.dtype), no_limit
    )
    return _Finding(
        series, threshold, ~jnp.isfinite(value), value > ceiling, is_outlier
    )


def _agreed_norm(step: Step, axes: MeshAxes, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The norm to record, and the same in `dtype`, where it is finite if it can be.

    Where devices hold gradients of their own, it is the largest of their norms.
    """
    exact = jax.lax.stop_gradient(global_group(step.watched).measure())
    recorded, norm = exact.to_float(), exact.saturated()
    summed = step.split_axes
    if others := tuple(axis for axis in axes if axis not in summed):
        # A maximum across devices may drop NaN, so that travels as inf.
        norm = jax.lax.pmax(jnp.where(jnp.isnan(norm), jnp.inf, norm), others)
    norm = jnp.where(jnp.isfinite(norm), jnp.minimum(norm, jnp.finfo(dtype).max), norm)
    return norm if others else recorded, norm.astype(dtype)


def _warn_if_misnamed(name: str, extra_args: dict[str, Any]) -> None:
    if extra_args.get(name) is None and extra_args.get("loss") is not None:
        warnings.warn(
            f"`update` was given `loss=`, but `skip_bad_steps` looks for `{name}=`, so "
            'it does not watch the loss. Build it with `loss_name="loss"`, or pass '
            f"`{name}=loss` to `update`.",
            stacklevel=4,  # The caller of `update`.
        )


def _find(kind: type, state: optax.OptState) -> list[Any]:
    nodes = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _spoiled_values(updates: PyTree, old: PyTree, new: PyTree) -> list[jax.Array]:
    """Where the update holds NaN or inf, or the state does where it did not."""
    flags = [~jnp.isfinite(x) for x in jax.tree.leaves(updates) if is_inexact(x)]
    before, after = flatten(old), flatten(new)
    for keys, was, now in zip(after.keys, before.values, after.values, strict=True):
        if is_inexact(now) and "clip_metrics" not in keys:
            flags.append(jnp.isfinite(was) & ~jnp.isfinite(now))
    return flags


def is_spoiled(
    updates: PyTree, old: PyTree, new: PyTree, axes: MeshAxes, check_updates: bool
) -> jax.Array | bool:
    """Whether the optimizer made NaN or inf of a finite gradient, on any device."""
    # A user's rule may set a limit of NaN. Its metrics show that at no cost, if it has
    # any, and if `MultiSteps` does not drop them.
    records = [x.clip_metrics for x in _find(ClipState, new) if "rule" in x.history]
    is_unseen = records and (not all(records) or _find(optax.MultiStepsState, new))
    if check_updates or is_unseen:
        flags = _spoiled_values(updates, old, new)
    else:
        flags = [jnp.isnan(x["clipped_norm"]) for r in records for x in r.values()]
    if not flags:
        return False
    here = functools.reduce(jnp.logical_or, map(jnp.any, flags))
    return jax.lax.psum(here.astype(int), axes) > 0 if axes else here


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
            or state from a finite gradient. That costs a pass over both. NaN from
            a `clip_by_rule` is skipped in any case.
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
    has_details = stats == "details"
    floats = ("norm", "skipped") + _DETAIL_FLOATS * has_details
    recorder = Recorder(
        name, stats, floats, ("skipped_steps",), _DETAIL_INTEGERS * has_details
    ).checked([True, False, "leaves", "details"])
    # `optax.MultiSteps` takes extra arguments, but is not a `GradientTransformation`.
    is_plain = isinstance(optimizer, optax.GradientTransformation)
    inner = optax.with_extra_args_support(optimizer) if is_plain else optimizer

    def init_history(params: FlatTree, leaves: list[Leaf]) -> History:
        dtype = sum_dtype(params.values)
        return {key: init_series(length, dtype) for key in ("norms", "losses")}

    def init_inner(params: PyTree) -> optax.OptState:
        state = inner.init(params)
        if any("watch" in each.history for each in _find(ClipState, state)):
            warnings.warn(
                "A `watch` inside `skip_bad_steps` forgets the skipped steps, so its "
                "report misses them and numbers later steps too low. Put it outside "
                "the guard.",
                stacklevel=3,  # The caller of `init`.
            )
        return state

    def advance(step: Step) -> Outcome:
        history, record, old = step.state
        dtype = history["norms"]["raw"].dtype
        axes = _shards.union([_shards.manual_axes(), step.split_axes])

        recorded_norm, value = _agreed_norm(step, axes, dtype)
        values = {"norm": recorded_norm}
        norm = _examine(history["norms"], value, as_limit(max_norm, dtype), num_stds)
        loss = _Finding(history["losses"], as_limit(None, dtype))
        _warn_if_misnamed(loss_name, step.extra_args)
        if (given_loss := step.loss(loss_name, dtype)) is not None:
            values["loss"] = given_loss
            ceiling = loss.threshold if max_loss is None else as_float(max_loss, dtype)
            loss = _examine(loss.series, given_loss, ceiling, num_stds)
        elif max_loss is not None:
            raise ValueError(
                f"`max_loss` needs the loss: call `update(..., {loss_name}=loss)`."
            )
        causes = [  # In the order of the codes of `reason`.
            *(norm.is_nonfinite, loss.is_nonfinite),
            *(norm.is_over_ceiling, loss.is_over_ceiling),
            *(norm.is_outlier, loss.is_outlier),
        ]
        is_bad = functools.reduce(jnp.logical_or, causes)
        is_bad = computed_once(is_bad.astype(dtype)) > 0

        # The optimizer always runs, so that no device misses a collective inside it.
        def run() -> tuple[PyTree, PyTree, Any]:
            with zeroed_gradient(is_bad, step.tree) as given:
                updates, new = inner.update(given, old, step.params, **step.extra_args)
            return updates, new, is_spoiled(updates, old, new, axes, check_updates)

        updates, new, skip = update_unless(is_bad, run, old)

        def metrics() -> dict[str, Any]:
            values.update(skipped=skip, skipped_steps=skip)
            values.update(norm_threshold=norm.threshold, loss_threshold=loss.threshold)
            if recorder.keeps(record, "reason"):
                values.update(_details(record[name], skip, [*causes, skip]))
            return values

        history = {"norms": norm.series, "losses": loss.series}
        return Outcome(zero_tree_if(skip, updates), history, metrics, new)

    return transformation(
        advance,
        Selector(mask, specs),
        recorder,
        init_history=init_history,
        init_inner=init_inner,
    )
