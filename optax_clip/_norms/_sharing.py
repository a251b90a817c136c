"""Lets a gradient be measured once, however many transformations ask for its norms.

Optax hands a transformation nothing but the arrays. So `share_norms` measures them,
passes on copies, and files the sums under the identity of each copy's tracer. Later,
`norms_of` looks there before it reads a leaf.

- What changes a leaf makes another tracer, which is not on file, and is measured anew.
- Units within a layer take another read, except where a GPU has `Leaf.presummed`.
- An entry is valid wherever its tracer is, since one trace made both.
- An entry is dropped when its tracer dies, so no other can take over its identity.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._norms._backend import unshared_zero
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import Groups, Joint, Layers, Stacked, layer_groups
from optax_clip._norms._sums import presums, to_norm
from optax_clip._tree._leaves import Leaf, sum_dtype


class _Measurement(NamedTuple):
    sums: jax.Array
    """The result of `Layers.sums`."""
    is_zeroed: jax.Array | None = None
    """Whether a guard has since replaced the leaves by zeros."""


class _Entry(NamedTuple):
    """What is on file for one leaf."""

    measurement: _Measurement
    source: Leaf
    """The leaf as it was measured."""
    columns: range
    """The columns of the sums that are its layers."""


_on_file: dict[int, _Entry] = {}


def _file(leaf: Leaf, entry: _Entry) -> None:
    _on_file[id(leaf.value)] = entry
    weakref.finalize(leaf.value, _on_file.pop, id(leaf.value), None)


def _look_up(leaves: Sequence[Leaf]) -> list[_Entry]:
    """An entry for each leaf, or none unless one measurement serves them all."""
    entries, dtype = [], sum_dtype(leaf.value for leaf in leaves)
    for leaf in leaves:
        entry = _on_file.get(id(leaf.value))
        if entry is None or entry.source.split != leaf.split:
            return []
        entries.append(entry)
    shared = all(each.measurement is entries[0].measurement for each in entries)
    is_usable = entries and shared and entries[0].measurement.sums.dtype == dtype
    return entries if is_usable else []


def _from_layers(groups: Groups, entries: list[_Entry]) -> jax.Array | None:
    """`groups.sums()`, if each group is a layer on file, a leaf, or all the leaves."""
    if isinstance(groups, Stacked) or groups.mesh_axes:
        return None
    is_joint = isinstance(groups, Joint)
    columns_by_group: list[Sequence[int]] = []
    for (leaf, axes), entry in zip(groups, entries, strict=True):
        if len(axes) == leaf.value.ndim:
            columns_by_group.append(entry.columns)
        elif axes == entry.source.layer_axes and not is_joint:
            columns_by_group += [[column] for column in entry.columns]
        else:
            return None

    sums, columns = entries[0].measurement.sums, [*itertools.chain(*columns_by_group)]
    if is_joint:  # One sum takes any order, and this one may need no gather.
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
    entries = _look_up(groups.leaves) if ord == 2 else []
    if not entries:
        return groups.measure(ord)
    sums = _from_layers(groups, entries)
    if sums is None:
        # XLA would store a guard's zeroed leaves if they were read, and without the
        # barrier, the squares that this sum has in common with the first.
        sources = jax.lax.optimization_barrier(tuple(each.source for each in entries))
        sums = dataclasses.replace(groups, leaves=sources).sums()
    if (is_zeroed := entries[0].measurement.is_zeroed) is not None:
        sums = jnp.where(is_zeroed, 0, sums)
    return to_norm(_with_derivative(sums, groups), ord)


def share_norms(leaves: Sequence[Leaf]) -> list[Leaf]:
    """Copies of `leaves`, whose L2 norms by layer or by leaf cost no further read."""
    if not leaves or not all(isinstance(x.value, jax.core.Tracer) for x in leaves):
        return list(leaves)
    layers = layer_groups(leaves)
    entries = _look_up(layers.leaves)
    if entries and _from_layers(layers, entries) is not None:
        return list(leaves)
    sources = _presummed(jax.lax.stop_gradient(layers))
    measurement, copies, end = _Measurement(sources.sums()), [], 0
    for leaf, source in zip(layers.leaves, sources.leaves, strict=True):
        start, end = end, end + math.prod(leaf.stack_shape)
        copies.append(leaf.with_value(jnp.copy(leaf.value)))
        _file(copies[-1], _Entry(measurement, source, range(start, end)))
    return sorted(copies, key=lambda leaf: leaf.position)


def _presummed(layers: Layers) -> Layers:
    """The same groups, from whose leaves a GPU also gets AGC's units with no read."""
    if layers.dtype != jnp.float32:  # A TPU has no complex128, even in dead code.
        return layers
    leaves = (
        dataclasses.replace(leaf, presummed=sums)
        for leaf, sums in zip(layers.leaves, presums(layers.leaves), strict=True)
    )
    return Layers(tuple(leaves), layers.axes)


@functools.partial(jax.jit, inline=True)
def zero_if(condition: jax.Array, value: jax.Array) -> jax.Array:
    return jax.lax.select(condition, jax.lax.full_like(value, unshared_zero()), value)


def zero_leaves_if(condition: jax.Array, leaves: Sequence[Leaf]) -> list[Leaf]:
    """`leaves`, or zeros if `condition` holds. Their norms stay on file."""
    results = [leaf.with_value(zero_if(condition, leaf.value)) for leaf in leaves]
    if entries := _look_up(leaves):
        sums, was_zeroed = entries[0].measurement
        is_zeroed = condition if was_zeroed is None else was_zeroed | condition
        measurement = _Measurement(sums, is_zeroed)
        for leaf, entry in zip(results, entries, strict=True):
            _file(leaf, entry._replace(measurement=measurement))
    return results
