"""Adaptive gradient clipping: each unit's limit follows the norm of its weights."""

import functools
import math

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import (
    Limit,
    Nonfinite,
    Scalar,
    as_limit,
    check_limit,
    check_number,
    explain_options,
)
from optax_clip._clippers._clipper import Limits, clipper, current_limit
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import leaf_groups
from optax_clip._norms._rescale import compare
from optax_clip._state import DetailedStats
from optax_clip._transformation import Step
from optax_clip._tree._leaves import Stacks
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector, flatten_dense
from optax_clip._tree._shards import Specs, explicit_spec, reshard
from optax_clip._units._axes import Axis, Units, check_axis, check_units


@jax.jit
def _floored(
    norms: ExtendedFloat, eps: jax.Array, like: jax.Array
) -> tuple[ExtendedFloat, jax.Array]:
    """`max(norms, eps)`, keeping NaN, and where that is `eps`, laid out as `like`."""
    norms, floor = norms.astype(like.dtype), ExtendedFloat.of(eps.astype(like.dtype))
    is_below = floor > norms
    result = floor.where(is_below, norms), is_below
    return jax.tree.map(lambda x: reshard(x, explicit_spec(like)), result)


@explain_options
def adaptive_grad_clip(
    clipping: Limit,
    eps: Scalar = 1e-3,
    axis: Axis = None,
    *,
    stacks: Stacks = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: DetailedStats = True,
    name: str = "adaptive_grad_clip",
) -> optax.GradientTransformationExtraArgs:
    """Clips each unit's gradient to a norm of `clipping * max(its weights' norm, eps)`.

    This is adaptive gradient clipping (AGC). A unit is a slice of a leaf, usually the
    weights of one output feature. `update` needs `params`.

    Args:
        clipping: The largest ratio of a unit's gradient norm to its weight norm.
            A number, a schedule, or `None` to measure without clipping.
        eps: A floor on the weight norm, so that weights of zero can move.
        axis: The axes reduced within a unit: an int or tuple for all leaves,
            `"output_last"`, `"output_first"`, `"leaf"` for the whole leaf, a mapping
            from patterns to those, or `unit_axes(model)`. `None` reads the layers of
            an Equinox tree, and goes by rank otherwise.

    References:
        Brock, De, Smith and Simonyan, [High-performance large-scale image recognition
        without normalization](https://arxiv.org/abs/2102.06171), 2021.

    Examples:
        >>> tx = oc.adaptive_grad_clip(0.5)
        >>> params = jnp.array([[4.0, 4.0], [0.0, 0.0]])
        >>> grads = jnp.array([[8.0, 1.0], [0.0, 0.0]])
        >>> tx.update(grads, tx.init(params), params)[0]
        Array([[2., 1.],
               [0., 0.]], dtype=float32)
    """
    check_limit("clipping", clipping)
    check_number("eps", eps, lambda x: 0 <= x < math.inf, "finite, and zero or more")
    check_axis(axis)

    def limit_fn(step: Step) -> Limits:
        axes = Units(axis, step.tree, whole_by_default=False).axes(step.leaves)
        ratio, floor = (
            current_limit("clipping", clipping, step),
            as_limit(eps, step.dtype),
        )
        comparisons, floored = [], []
        for units in leaf_groups(step.leaves, axes):
            norms, weights = units.measure(), step.of_weights(units).measure()
            scale, is_below = _floored(weights, floor, norms.mantissa)
            comparisons.append(compare(units, ratio, scale=scale, norms=norms))
            floored.append(is_below)
        return Limits(comparisons, floored=floored)

    return clipper(
        limit_fn,
        Selector(mask, specs, nonfinite, stacks),
        stats,
        name,
        has_one_limit=False,
        is_per_leaf=True,
        has_schedule=callable(clipping),
        reads_weights=True,
        check_params=functools.partial(check_units, axis, whole_by_default=False),
    )


@explain_options
def unitwise_norm(x: jax.Array, axis: Axis = None, *, specs: Specs = None) -> jax.Array:
    """The L2 norm of each unit of `x`, broadcast to the shape of `x`.

    Args:
        x: An array.
        axis: The axes reduced within a unit, as for `adaptive_grad_clip`.

    Returns:
        An array in float32 or wider.

    Examples:
        >>> oc.unitwise_norm(jnp.array([[3.0, 0.0], [4.0, 1.0]]))
        Array([[5., 1.],
               [5., 1.]], dtype=float32)
    """
    check_axis(axis)
    tree, leaves, *_ = Selector(specs=specs)(flatten_dense(x))
    if tree.paths != [""] or not leaves:
        raise TypeError(f"`x` must be one array; got {x!r}.")
    (units,) = leaf_groups(
        leaves, Units(axis, tree, whole_by_default=False).axes(leaves)
    )
    ((norms,),) = units.per_leaf(units.measure().to_float()[None])
    return norms + jnp.zeros_like(leaves[0].value, norms.dtype)
