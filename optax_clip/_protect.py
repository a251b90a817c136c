"""The recommended chain: a watcher, a guard, a clipper and the optimizer."""

import inspect
from typing import Any

import jax
import optax

from optax_clip._accumulate import accumulated
from optax_clip._arguments import (
    Limit,
    check_length,
    check_limit,
    check_name,
    explain_options,
)
from optax_clip._clippers._guard import skip_bad_steps
from optax_clip._clippers._norm import clip_by_global_norm
from optax_clip._tree._flat import PyTree
from optax_clip._tree._leaves import Stacks
from optax_clip._tree._shards import Specs
from optax_clip._watcher._watch import watch

_ACCUMULATES = (
    "`optimizer` is or holds an `optax.MultiSteps`, so the clipper would see single "
    "micro-batches. Pass the optimizer inside it, and their number as `accumulate`."
)


@explain_options
def protect(
    optimizer: optax.GradientTransformation,
    clip: Limit | optax.GradientTransformation = 1.0,
    *,
    accumulate: int | None = None,
    loss_name: str = "value",
    stacks: Stacks = None,
    specs: Specs = None,
    name: str | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Records the run for `report`, skips steps that are not finite, and clips.

    It chains `watch`, `skip_bad_steps`, a clipper and `optimizer` in the right order.

    Args:
        optimizer: Any Optax optimizer, without a clipper of its own.
        clip: A number or a schedule is a limit on the global norm. A transformation,
            such as `adaptive_grad_clip(0.01)`, is used as it is. `None` clips nothing.
        accumulate: How many micro-batches make one update. `None` means 1. The clipper
            sees their mean, in which a bad one counts as a gradient of zero. If all
            are bad there is no update. An optimizer that reads the loss gets the
            latest finite one.
        loss_name: The extra argument of `update` that holds the loss. The loss is
            optional, but the report can tell much more with it.
        stacks: For a scanned model, `{pattern: axis or axes}` or `unit_axes(model)`,
            so that the report names single layers, like `kernel[3]`.
        name: Tells several apart, as in the groups of `optax.partition`. It is the name
            to give `report`, and it begins the name of each metric.

    Examples:
        >>> tx = oc.protect(optax.sgd(1.0))
        >>> state = tx.init(jnp.zeros(2))
        >>> for grads in jnp.array([[3.0, 4.0], [jnp.nan, 1.0]]):
        ...     updates, state = tx.update(grads, state, value=2.5)
        ...     print(updates)
        [-0.6 -0.8]
        [0. 0.]
    """
    check_name("loss_name", loss_name)
    micro_batches = check_length("accumulate", accumulate, default=1)
    watcher = watch(
        timeline=True,
        loss_name=loss_name,
        stacks=stacks,
        specs=specs,
        name="watch" if name is None else name,
    )
    prefix = f"{name}_" if name else ""

    def guard(inner: optax.GradientTransformation) -> optax.GradientTransformation:
        return skip_bad_steps(
            inner,
            num_stds=None,
            loss_name=loss_name,
            specs=specs,
            name=f"{prefix}skip_bad_steps",
        )

    if not _is_transformation(clip):
        _check_clip(clip)
        clip = clip_by_global_norm(
            clip, specs=specs, name=f"{prefix}clip_by_global_norm"
        )
    clipped = optax.chain(clip, _checked(optimizer, loss_name))
    if micro_batches == 1:
        return optax.chain(watcher, guard(clipped))
    # A guard around the accumulation would delay every update after a bad micro-batch.
    return accumulated(
        watcher, guard(optax.identity()), clipped, micro_batches, loss_name
    )


def _is_transformation(value: Any) -> bool:
    return hasattr(value, "init") and hasattr(value, "update")


def _check_clip(clip: Any) -> None:
    check_limit("clip", clip)
    # `protect(optimizer, zclip)` would take a clipper's factory for a schedule.
    if getattr(clip, "__module__", "").startswith("optax_clip._clippers"):
        raise ValueError(
            f"`clip` must be a clipper, so call it: `{clip.__name__}(...)`."
        )


def _checked(optimizer: Any, loss_name: str) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, which must not accumulate, and gets the loss only if it takes it."""
    if not _is_transformation(optimizer):
        raise ValueError(
            f"`optimizer` must be an Optax transformation; got {optimizer!r}."
        )
    if isinstance(getattr(optimizer.update, "__self__", None), optax.MultiSteps):
        raise ValueError(_ACCUMULATES)
    inner = optax.with_extra_args_support(optimizer)
    # SAM is declared to take extra arguments, but refuses all except its own.
    takes_loss = any(
        parameter.name == loss_name or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(inner.update).parameters.values()
    )

    def accumulates(state: Any) -> bool:
        return isinstance(state, optax.MultiStepsState)

    def init(params: PyTree) -> optax.OptState:
        state = inner.init(params)
        if any(map(accumulates, jax.tree.leaves(state, is_leaf=accumulates))):
            raise ValueError(_ACCUMULATES)
        return state

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        if not takes_loss:
            extra.pop(loss_name, None)
        return inner.update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)
