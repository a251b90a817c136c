"""Gradient accumulation behind a guard, over the state of `optax.MultiSteps`.

`MultiSteps` itself will not do. It discards an update by multiplying it by zero, which
keeps NaN, and its mean can overflow.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_clip._clippers._guard import is_spoiled
from optax_clip._clippers._in_place import update_unless
from optax_clip._clippers._rollback import zero_tree_if
from optax_clip._state import SkipState
from optax_clip._tree._flat import (
    PyTree,
    is_absent,
    is_inexact,
    reduced_like,
    without_reduced,
)
from optax_clip._tree._leaves import sum_dtype, upcast
from optax_clip._tree._selection import is_gradient
from optax_clip._tree._shards import manual_axes
from optax_clip._watcher._watch import latest_finite_loss


def accumulated(
    watcher: optax.GradientTransformationExtraArgs,
    guard: optax.GradientTransformationExtraArgs,
    optimizer: optax.GradientTransformationExtraArgs,
    steps: int,
    loss_name: str,
) -> optax.GradientTransformationExtraArgs:
    """A chain of the three, in which `optimizer` gets the mean of each window.

    Args:
        watcher: Remembers the loss.
        guard: Zeroes a bad micro-batch, and looks for no outliers.
        optimizer: Has an effect only at the end of a window with a good micro-batch.
        steps: The number of micro-batches in a window.
        loss_name: The extra argument of `update` that holds the loss.
    """

    def init(params: PyTree) -> optax.OptState:
        window = optax.MultiStepsState(
            mini_step=jnp.zeros((), jnp.int32),
            gradient_step=jnp.zeros((), jnp.int32),
            inner_opt_state=optimizer.init(params),
            acc_grads=jax.tree.map(_wide_zeros_like, params),
        )
        return watcher.init(params), guard.init(params), window

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        watched, guarded, window = state
        count, old = window.mini_step + 1, window.inner_opt_state
        grads, watched = watcher.update(grads, watched, params, **extra)
        grads, guarded, streak = _guard(guard, grads, guarded, params, extra)
        grads, means = _take_in(grads, window.acc_grads, count, streak > 0)

        if (loss := extra.get(loss_name)) is not None:
            latest = latest_finite_loss(watched).astype(jnp.result_type(loss))
            extra[loss_name] = jnp.where(streak > 0, latest, loss)
        if extra.get("grad") is not None:  # Optax's line searches take it.
            extra["grad"] = grads
        # Any other argument, such as a `value_fn`, can bring a bad batch's NaN back.
        is_exposed = any(x is not None for key, x in extra.items() if key != loss_name)

        def run() -> tuple[PyTree, PyTree, Any]:
            updates, new = optimizer.update(grads, old, params, **extra)
            new = jax.tree.map(_cast_like, new, old)  # As `MultiSteps` does.
            veto = is_spoiled(updates, old, new, manual_axes(), is_exposed)
            return updates, new, veto

        is_last = count >= steps
        is_idle = ~is_last | (streak >= count)
        updates, new, is_undone = update_unless(is_idle, run, old)
        guarded = _count_as_skipped(guarded, is_undone & ~is_idle)
        guarded = _with_streak(guarded, "losses", -steps)
        windows = window.gradient_step
        window = window._replace(
            mini_step=jnp.where(is_last, 0, count),
            gradient_step=jnp.where(is_last, optax.safe_increment(windows), windows),
            inner_opt_state=new,
            acc_grads=means,
        )
        return zero_tree_if(is_undone, updates), (watched, guarded, window)

    return optax.GradientTransformationExtraArgs(init, update)


def _guard(
    guard: Any, grads: PyTree, old: SkipState, params: PyTree, extra: dict[str, Any]
) -> tuple[PyTree, SkipState, jax.Array]:
    """Runs the guard, and also returns how many steps in a row it has skipped.

    Only that tells a window of bad micro-batches from one whose mean is zero.
    """
    grads, new = guard.update(grads, old, params, **extra)
    (record,) = new.clip_metrics.values()
    streak = optax.safe_increment(old.history["norms"]["streak"])
    streak = jnp.where(record["skipped"] > 0, streak, 0)
    return grads, _with_streak(new, "norms", streak), streak


def _with_streak(guard: SkipState, series: str, value: Any) -> SkipState:
    """The stored format has no spare field, but this guard counts no outliers.

    So its streak of norms holds the skips in a row, and that of losses holds minus the
    window's length, by which the report turns micro-batches into updates.
    """
    old = guard.history[series]
    new = old | {"streak": jnp.zeros_like(old["streak"]) + value}
    return guard._replace(history=guard.history | {series: new})


def _count_as_skipped(guard: SkipState, is_skipped: jax.Array) -> SkipState:
    """Adds an update that was undone to the guard's metrics, so that it is reported."""
    ((name, record),) = guard.clip_metrics.items()
    is_new, total = is_skipped & (record["skipped"] == 0), record["skipped_steps"]
    record = record | {
        "skipped": jnp.where(is_new, 1, record["skipped"]),
        "skipped_steps": jnp.where(is_new, optax.safe_increment(total), total),
    }
    return guard._replace(clip_metrics={name: record})


def _wide_zeros_like(param: Any) -> jax.Array:
    return upcast(jnp.zeros_like(without_reduced(param)), sum_dtype([param]))


def _take_in(
    grads: PyTree, means: PyTree, count: jax.Array, is_bad: jax.Array
) -> tuple[PyTree, PyTree]:
    """The new means, in the form of `grads` and in that of `means`."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(grads, is_leaf=is_absent)
    stored = treedef.flatten_up_to(means)
    for i, grad in enumerate(leaves):
        if is_gradient(grad):
            mean = _new_mean(stored[i], grad, count, is_bad)
            stored[i] = _as_stored(mean, stored[i].dtype)
            leaves[i] = reduced_like(grad, _cast_like(mean, grad))
    return treedef.unflatten(leaves), treedef.unflatten(stored)


@functools.partial(jax.jit, inline=True)
def _new_mean(
    mean: jax.Array, grad: jax.Array, count: jax.Array, is_bad: jax.Array
) -> jax.Array:
    """The mean of `count` gradients, of which `grad` is the last."""
    if not is_inexact(grad):  # The guard zeroes only floats.
        grad = jnp.where(is_bad, 0, grad)
    dtype = sum_dtype([mean, grad])
    mean, grad = (upcast(without_reduced(x), dtype) for x in (mean, grad))
    # Clearing the mean here, and not after the update, spares writing it twice.
    mean = jnp.where(count == 1, 0, mean)
    share = (1 / count.astype(dtype)).astype(jnp.result_type(mean, grad))
    # `grad - mean` could overflow.
    return mean + (grad * share - mean * share)


def _as_stored(mean: jax.Array, dtype: Any) -> jax.Array:
    """Saturates at the range of a state that is narrower than the gradient."""
    if jnp.iscomplexobj(mean) or mean.dtype == dtype:
        return mean
    most = float(jnp.finfo(dtype).max)
    return jnp.clip(mean, -most, most).astype(dtype)


def _cast_like(new: Any, old: Any) -> Any:
    if not (is_inexact(new) and is_inexact(old)):
        return new
    dtype = jnp.result_type(old)
    return new if jnp.result_type(new) == dtype else jnp.astype(new, dtype)
