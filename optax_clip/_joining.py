"""Joins small leaves before they are reduced.

Each reduction costs kernels to compile and to launch, and most leaves of a model are
small. Copying those into a few arrays costs far less.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from optax_clip._leaves import Leaf
from optax_clip._shards import MeshAxes, union

Axes = tuple[int, ...]
Member = tuple[Leaf, Axes]
"""A leaf, and the axes of it that are reduced."""

# From this size on, XLA's CPU backend reduces with a ready-made kernel.
_LARGE = 4096


def likeness(member: Member) -> str:
    """A key that sorts the members which can be stacked next to each other."""
    leaf, axes = member
    return f"{leaf.value.shape} {leaf.value.dtype} {leaf.split} {axes}"


def concatenate_small(members: Sequence[Member]) -> list[Member]:
    """Members with the same values, for a reduction over all of them."""
    joined = [member for member in members if member[0].value.size >= _LARGE]
    small: dict[tuple[Any, MeshAxes], list[jax.Array]] = {}
    for leaf, _ in members:
        if leaf.value.size < _LARGE:
            key = (leaf.value.dtype, union(leaf.split))
            small.setdefault(key, []).append(leaf.value.ravel())
    for (_, mesh_axes), values in small.items():
        joined.append((Leaf(jax.lax.concatenate(values, 0), (mesh_axes,)), (0,)))
    return joined


def stack_small(members: Sequence[Member]) -> list[Member]:
    """Members with the same groups in the same order."""
    joined: list[Member] = []
    for _, alike in itertools.groupby(members, likeness):
        run = list(alike)
        leaf, axes = run[0]
        if len(run) > 1 and leaf.value.size < _LARGE:
            stack = jax.lax.concatenate([each.value[None] for each, _ in run], 0)
            run = [(Leaf(stack, ((), *leaf.split)), tuple(a + 1 for a in axes))]
        joined += run
    return joined
