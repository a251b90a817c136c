"""Clips per-example gradients that are already materialised, then sums them."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optax_clip._arguments import (
    Nonfinite,
    Scalar,
    as_limit,
    check_limit,
    explain_options,
)
from optax_clip._norms._groups import global_group, leaf_groups
from optax_clip._norms._rescale import Comparison, compare, for_one_leaf, multiply
from optax_clip._per_example._devices import make_varying
from optax_clip._per_example._sum import with_barriers
from optax_clip._tree._flat import FlatTree, PyTree, quote
from optax_clip._tree._leaves import Leaf, sum_dtype, upcast
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selection, Selector, flatten_dense
from optax_clip._tree._shards import MeshAxes, Specs, varying_axes


def _check_batch(leaves: Sequence[Leaf]) -> None:
    for leaf in leaves:
        first = leaves[0]
        if not leaf.shape or leaf.shape[0] != first.shape[0]:
            raise ValueError(
                "Every leaf of `grads` needs the same batch size on its first axis, "
                f"but the leaf at {quote(leaf.path)} has shape {leaf.shape}, and the "
                f"first has {first.shape}."
            )
        if leaf.split[0] != first.split[0]:
            raise ValueError(
                f"`specs` splits the batch of the leaf at {quote(leaf.path)} over "
                f"{leaf.split[0]}, but that of {quote(first.path)} over "
                f"{first.split[0]}."
            )


def _sum_examples(values: jax.Array, mesh_axes: MeshAxes) -> jax.Array:
    total = jnp.sum(values, axis=0, dtype=values.dtype)
    return jax.lax.psum(total, mesh_axes) if mesh_axes else total


def _bounded(selection: Selection) -> list[Leaf]:
    """Whatever depends on an example counts toward its bound, even an fp8 scale."""
    return [*selection.leaves, *selection.fp8_scales]


def _clip_and_sum(
    tree: FlatTree, measure: Callable[[list[Leaf]], list[Comparison]], select: Selector
) -> tuple[dict[int, jax.Array], list[Comparison]]:
    batched = _bounded(Selector(specs=select.specs)(tree))
    _check_batch(batched)
    # The clipped values stay upcast until they have been summed.
    dtype = sum_dtype(leaf.value for leaf in batched)
    comparisons = measure(
        [x.with_value(with_barriers(x.value)) for x in _bounded(select(tree))]
    )
    clipped = {}
    for each in comparisons:
        pieces = each.groups.per_leaf(each.factors())
        for leaf, factors in zip(each.groups.leaves, pieces, strict=True):
            value = upcast(leaf.value, dtype)
            # In JAX 0.10 the CPU's barrier makes the factors varying. Cast them first,
            # so that every platform's branch returns the same type.
            factors = make_varying(factors, varying_axes(value))
            factors = for_one_leaf(leaf.value, factors)
            clipped[leaf.position] = multiply(value, factors, select.nonfinite)
    sums = {}
    for leaf in batched:
        values = upcast(clipped.get(leaf.position, leaf.value), dtype)
        total = _sum_examples(values, leaf.split[0])
        sums[leaf.position] = total.astype(leaf.value.dtype)
    return sums, comparisons


@explain_options
def per_example_global_norm_clip(
    grads: PyTree,
    l2_norm_clip: Scalar | None,
    *,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
) -> tuple[PyTree, jax.Array]:
    """Clips each example by its global norm, and sums the examples.

    It adds no noise and makes no claim of privacy. Leaves outside `mask` are summed
    unclipped.

    Args:
        grads: A tree whose leaves have the batch on their first axis.
        l2_norm_clip: The largest L2 norm of one example's gradient.

    Returns:
        The sum of the clipped gradients, and the number of examples clipped.

    Examples:
        >>> oc.per_example_global_norm_clip(jnp.array([[3.0, 4.0], [1.0, 0.0]]), 2.5)
        (Array([2.5, 2. ], dtype=float32), Array(1, dtype=int32))
    """
    check_limit("l2_norm_clip", l2_norm_clip, schedule=False)

    def measure(leaves: list[Leaf]) -> list[Comparison]:
        examples = global_group(leaves, start=1)
        return [compare(examples, as_limit(l2_norm_clip, examples.dtype))]

    tree, select = flatten_dense(grads), Selector(mask, specs, nonfinite).checked()
    sums, (examples,) = _clip_and_sum(tree, measure, select)
    is_over = jnp.atleast_1d(examples.is_over).astype(jnp.int32)
    return tree.rebuild(sums), _sum_examples(is_over, examples.groups.mesh_axes)


@explain_options
def per_example_layer_norm_clip(
    grads: PyTree,
    global_l2_norm_clip: Scalar | None,
    uniform: bool = True,
    *,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
) -> tuple[PyTree, PyTree]:
    """Clips each leaf of each example to its share of a limit, and sums the examples.

    A leaf's limit is `global_l2_norm_clip * sqrt(share)`. It adds no noise and makes no
    claim of privacy. Leaves outside `mask` take no share, and are summed unclipped.

    Args:
        grads: A tree whose leaves have the batch on their first axis.
        global_l2_norm_clip: The largest L2 norm of one example's gradient.
        uniform: Whether the leaves have equal shares, or shares that follow their size.

    Returns:
        The sum of the clipped gradients, and per leaf the number of examples clipped.

    Examples:
        >>> oc.per_example_layer_norm_clip([jnp.array([[3.0, 4.0], [1.0, 0.0]])], 2.5)
        ([Array([2.5, 2. ], dtype=float32)], [Array(1, dtype=int32)])
    """
    check_limit("global_l2_norm_clip", global_l2_norm_clip, schedule=False)

    def weight(leaf: Leaf) -> int:
        return 1 if uniform else math.prod(leaf.shape[1:])

    def measure(leaves: list[Leaf]) -> list[Comparison]:
        total, comparisons = sum(map(weight, leaves)), []
        for groups in leaf_groups(leaves, global_group(leaves, start=1).axes):
            weights = groups.per_group(list(map(weight, groups.leaves)))
            shares = weights / jnp.maximum(jnp.asarray(total, groups.dtype), 1)
            limit = as_limit(global_l2_norm_clip, groups.dtype)
            comparisons.append(compare(groups, limit, scale=jnp.sqrt(shares)))
        return comparisons

    tree, select = flatten_dense(grads), Selector(mask, specs, nonfinite).checked()
    sums, comparisons = _clip_and_sum(tree, measure, select)
    counts = {position: jnp.zeros((), jnp.int32) for position in sums}
    for each in comparisons:
        flags = each.groups.unpack(each.is_over.astype(jnp.int32))
        for leaf, is_over in zip(each.groups.leaves, flags, strict=True):
            counts[leaf.position] = _sum_examples(is_over, leaf.split[0])
    return tree.rebuild(sums), tree.rebuild(counts)
