"""Fixed limits on the norm of the whole tree, of a leaf or of a slice."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import (
    Limit,
    Nonfinite,
    Scalar,
    as_float,
    as_limit,
    check_limit,
    check_number,
    check_ord,
    explain_options,
)
from optax_clip._clippers._clipper import Limits, clipper, current_limit
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import global_group, leaf_groups
from optax_clip._norms._rescale import compare, rescale
from optax_clip._state import DetailedStats, Stats
from optax_clip._transformation import Step
from optax_clip._tree._flat import PyTree, flatten
from optax_clip._tree._leaves import Stacks
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector
from optax_clip._tree._shards import Specs
from optax_clip._units._axes import Axis, Units, check_axis, check_units


@explain_options
def clip_by_global_norm(
    max_norm: Limit,
    *,
    ord: float | None = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: Stats = True,
    name: str = "clip_by_global_norm",
) -> optax.GradientTransformationExtraArgs:
    """Scales all selected leaves by one factor, `min(1, max_norm / norm)`.

    Args:
        max_norm: The largest norm of all selected leaves together.
            A number, a schedule, or `None` to measure without clipping.

    References:
        Pascanu, Mikolov and Bengio, [On the difficulty of training recurrent neural
        networks](https://arxiv.org/abs/1211.5063), 2012.

    Examples:
        >>> tx = oc.clip_by_global_norm(1.0)
        >>> grads = jnp.array([300.0, 400.0], jnp.float16)
        >>> tx.update(grads, tx.init(grads))[0]
        Array([0.6, 0.8], dtype=float16)
    """
    check_limit("max_norm", max_norm)
    order = check_ord(ord)

    def limit_fn(step: Step) -> Limits:
        limit = current_limit("max_norm", max_norm, step)
        return Limits([compare(global_group(step.leaves), limit, ord=order)], limit)

    selector = Selector(mask, specs, nonfinite)
    return clipper(
        limit_fn, selector, stats, name, ord=order, has_schedule=callable(max_norm)
    )


@explain_options
def clip_by_leaf_norm(
    max_norm: Limit,
    *,
    ord: float | None = None,
    axis: Axis = None,
    stacks: Stacks = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: DetailedStats = True,
    name: str = "clip_by_leaf_norm",
) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf, or each slice of one, by `min(1, max_norm / its norm)`.

    Args:
        max_norm: The largest norm of a leaf or slice.
            A number, a schedule, or `None` to measure without clipping.
        axis: The axes reduced within a slice, in any form that
            `adaptive_grad_clip` takes. `None` means the whole leaf.

    Examples:
        >>> tx = oc.clip_by_leaf_norm(2.0)
        >>> grads = {"a": jnp.array([1.0]), "b": jnp.array([4.0])}
        >>> tx.update(grads, tx.init(grads))[0]
        {'a': Array([1.], dtype=float32), 'b': Array([2.], dtype=float32)}
    """
    check_limit("max_norm", max_norm)
    order = check_ord(ord)
    check_axis(axis)

    def limit_fn(step: Step) -> Limits:
        limit = current_limit("max_norm", max_norm, step)
        axes = Units(axis, step.tree, whole_by_default=True).axes(step.leaves)
        batches = leaf_groups(step.leaves, axes)
        return Limits([compare(x, limit, ord=order) for x in batches], limit)

    return clipper(
        limit_fn,
        Selector(mask, specs, nonfinite, stacks),
        stats,
        name,
        ord=order,
        is_per_leaf=True,
        has_schedule=callable(max_norm),
        check_params=functools.partial(check_units, axis, whole_by_default=True),
    )


@explain_options
def clip_by_block_rms(
    threshold: Limit,
    *,
    stacks: Stacks = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: DetailedStats = True,
    name: str = "clip_by_block_rms",
) -> optax.GradientTransformationExtraArgs:
    """Scales each leaf by `min(1, threshold / its root mean square)`.

    Args:
        threshold: The largest root mean square of a leaf.
            A number, a schedule, or `None` to measure without clipping.

    Examples:
        >>> tx = oc.clip_by_block_rms(1.0)
        >>> grads = jnp.array([8.0, 0.0, 0.0, 0.0])
        >>> tx.update(grads, tx.init(grads))[0]
        Array([2., 0., 0., 0.], dtype=float32)
    """
    check_limit("threshold", threshold)

    def limit_fn(step: Step) -> Limits:
        limit, comparisons = current_limit("threshold", threshold, step), []
        for groups in leaf_groups(step.leaves, [x.layer_axes for x in step.leaves]):
            sizes = [math.prod(leaf.shape[a] for a in axes) for leaf, axes in groups]
            roots = jnp.sqrt(jnp.maximum(groups.per_group(sizes), 1))
            comparisons.append(compare(groups, limit, scale=roots))
        return Limits(comparisons, limit)

    selector = Selector(mask, specs, nonfinite, stacks)
    return clipper(
        limit_fn,
        selector,
        stats,
        name,
        is_per_leaf=True,
        has_schedule=callable(threshold),
    )


@explain_options
def global_norm(
    tree: PyTree, *, ord: float | None = None, mask: Mask = None, specs: Specs = None
) -> jax.Array:
    """The norm of all selected leaves together. Sparse leaves stay sparse.

    Args:
        tree: Any tree of arrays.

    Returns:
        A scalar, in float32 or wider.

    Examples:
        >>> oc.global_norm({"w": jnp.array([300.0, 400.0], jnp.float16)})
        Array(500., dtype=float32)
    """
    selection = Selector(mask, specs).checked()(flatten(tree))
    return global_group(selection.to_measure()).measure(check_ord(ord)).to_float()


@explain_options
def clip_grad_norm(
    grads: PyTree,
    max_norm: Scalar | None,
    *,
    ord: float | None = None,
    norm: Scalar | None = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
) -> tuple[PyTree, jax.Array]:
    """Clips by the global norm, and returns that norm too. Sparse leaves stay sparse.

    Args:
        grads: Any tree of arrays.
        max_norm: The largest norm of all selected leaves together. `None` only
            measures.
        norm: The norm, if it is known already. Nothing is then measured.

    Returns:
        The clipped tree, and the norm before clipping.

    Examples:
        >>> oc.clip_grad_norm(jnp.array([3.0, 4.0]), 2.5)
        (Array([1.5, 2. ], dtype=float32), Array(5., dtype=float32))
    """
    check_limit("max_norm", max_norm, schedule=False)
    order, select = check_ord(ord), Selector(mask, specs, nonfinite).checked()
    selection = select(flatten(grads), is_measured=norm is None)
    group = global_group(selection.leaves)
    if norm is None:
        norms = global_group(selection.to_measure()).measure(order)
    else:
        check_number("norm", norm, lambda x: not x < 0, "zero or more")
        norms = ExtendedFloat.of(as_float(norm, group.dtype))
    comparison = compare(group, as_limit(max_norm, group.dtype), norms=norms)
    return selection.rebuild(rescale([comparison], nonfinite)), norms.to_float()
