"""Lets a gradient be measured once, however many transformations ask for its norms.

Optax hands a transformation nothing but the arrays. So `share_norms` measures them,
passes on copies, and files the sums under the identity of each copy's tracer. Later,
`norms_of` looks there before it reads a leaf.

- What changes a leaf makes another tracer, which is not on file, and is measured anew.
- An entry is valid wherever its tracer is, since one trace made both.
- An entry is dropped when its tracer dies, so no other can take over its identity.
"""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import Groups, Joint, Stacked, layer_groups
from optax_clip._norms._sums import to_norm
from optax_clip._tree._flat import Axes
from optax_clip._tree._leaves import Leaf, sum_dtype
from optax_clip._tree._shards import Split


class _Entry(NamedTuple):
    """What is on file for one leaf."""

    sums: jax.Array
    """The result of `Layers.sums` for all the leaves that were measured with it."""
    columns: range
    """The columns of `sums` that are this leaf's layers."""
    axes: Axes
    """The axes within one of those layers."""
    split: Split


_on_file: dict[int, _Entry] = {}


def _file(leaf: Leaf, entry: _Entry) -> None:
    _on_file[id(leaf.value)] = entry
    weakref.finalize(leaf.value, _on_file.pop, id(leaf.value), None)


def _look_up(leaves: Sequence[Leaf]) -> list[_Entry]:
    """An entry for each leaf, or none unless one measurement serves them all."""
    entries, dtype = [], sum_dtype(leaf.value for leaf in leaves)
    for leaf in leaves:
        entry = _on_file.get(id(leaf.value))
        if entry is None or entry.split != leaf.split or entry.sums.dtype != dtype:
            return []
        entries.append(entry)
    return entries if all(each.sums is entries[0].sums for each in entries) else []


def _sums_on_file(groups: Groups) -> jax.Array | None:
    """`groups.sums()`, if each group is a layer on file, a leaf, or all the leaves."""
    entries = _look_up(groups.leaves)
    if not entries or isinstance(groups, Stacked) or groups.mesh_axes:
        return None
    is_joint = isinstance(groups, Joint)
    columns_by_group: list[Sequence[int]] = []
    for (leaf, axes), entry in zip(groups, entries, strict=True):
        if len(axes) == leaf.value.ndim:
            columns_by_group.append(entry.columns)
        elif axes == entry.axes and not is_joint:
            columns_by_group += [[column] for column in entry.columns]
        else:
            return None

    sums, columns = entries[0].sums, [*itertools.chain(*columns_by_group)]
    if is_joint:
        columns.sort()
    if columns != list(range(sums.shape[1])):
        sums = sums[:, np.array(columns, int)]
    if is_joint:
        return sums.sum(axis=1)
    counts = list(map(len, columns_by_group))
    if set(counts) <= {1}:
        return sums
    owners = np.repeat(np.arange(len(counts)), counts)
    return jax.ops.segment_sum(sums.T, owners, len(counts)).T


@jax.custom_jvp
def _with_derivative(sums: jax.Array, groups: Groups) -> jax.Array:
    return sums


@_with_derivative.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # That of the leaves as they are now: a skipped step's NaN must not come back.
    _, tangent = jax.jvp(Groups.sums, primals[1:], tangents[1:])
    return _with_derivative(*primals), tangent


def norms_of(groups: Groups, ord: float = 2.0) -> ExtendedFloat:
    """The norm of each group, for which the leaves are read only if need be."""
    sums = _sums_on_file(groups) if ord == 2 else None
    if sums is None:
        return groups.measure(ord)
    return to_norm(_with_derivative(sums, groups), ord)


def share_norms(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Copies of `leaves`, whose L2 norms by layer or by leaf cost no further read."""
    if not leaves or not all(isinstance(x.value, jax.core.Tracer) for x in leaves):
        return list(leaves)
    layers = layer_groups(leaves)
    if _sums_on_file(layers) is not None:
        return list(leaves)
    sums, copies, end = jax.lax.stop_gradient(layers).sums(), [], 0
    for leaf, axes in layers:
        start, end = end, end + math.prod(leaf.stack_shape)
        copies.append(leaf.with_value(jnp.copy(leaf.value)))
        _file(copies[-1], _Entry(sums, range(start, end), axes, leaf.split))
    return sorted(copies, key=lambda leaf: leaf.position)


def zero_leaves_if(condition: jax.Array, leaves: Sequence[Leaf]) -> list[Leaf]:
    """`leaves`, or zeros if `condition` holds. Their norms stay on file."""
    results = [
        leaf.with_value(jnp.where(condition, jnp.zeros_like(leaf.value), leaf.value))
        for leaf in leaves
    ]
    if entries := _look_up(leaves):
        sums = jnp.where(condition, 0, entries[0].sums)
        for leaf, entry in zip(results, entries, strict=True):
            _file(leaf, entry._replace(sums=sums))
    return results
