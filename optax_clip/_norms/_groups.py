"""The groups of values that share one factor, and the norm of each.

A group is what is left of a leaf when some of its axes are reduced. The norms of many
groups are held in one array, so that their limits cost few kernels. `Groups` and its
three subclasses differ in how that array is laid out.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._norms import _backend, _sums
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._tree import _shards
from optax_clip._tree._flat import Axes, Shape
from optax_clip._tree._leaves import Leaf, sum_dtype, upcast, without
from optax_clip._tree._shards import MeshAxes

# Beyond this a p-norm is the maximum to within rounding, and the power may overflow.
_LARGEST_FINITE_ORD = 1e8
# Each wave is compiled on its own, so there are few, and a small model has one.
_MOST_WAVES = 4
_LEAST_VALUES_IN_WAVE = 2**23

Member = tuple[Leaf, Axes]
"""A leaf, and the axes of it that are reduced."""
_Layout = TypeVar("_Layout", bound=type)


def _pytree(layout: _Layout) -> _Layout:
    # `register_dataclass` gives sibling classes equal structures, which `jit` mixes up.
    jax.tree_util.register_pytree_node(
        layout,
        lambda groups: (groups.leaves, groups.axes),
        lambda axes, leaves: layout(tuple(leaves), axes),
    )
    return layout


def _likeness(member: Member) -> tuple[str, Axes]:
    leaf, axes = member
    return leaf.likeness, axes


def _is_presummed(leaf: Leaf, axes: Axes) -> bool:
    """Whether `axes` include the one that has length 1 in `leaf.presummed`."""
    if leaf.presummed is None:
        return False
    return without(leaf.presummed.shape, axes) == without(leaf.value.shape, axes)


def _runs(members: Sequence[Member]) -> list[list[Member]]:
    """`members` in order: small neighbours that are alike together, others alone.

    Each reduction costs kernels to compile and to launch, and most leaves of a model
    are small. Copying those into a few arrays costs far less.
    """
    runs = []
    for _, alike in itertools.groupby(members, _likeness):
        run = list(alike)
        size = _backend.MOST_JOINED if _backend.is_small(run[0][0].value) else 1
        runs += [run[start : start + size] for start in range(0, len(run), size)]
    return runs


def _as_one(run: Sequence[Member]) -> Member:
    """One member with the groups of a run. Small leaves gain a first axis."""
    leaf, axes = run[0]
    if not _backend.is_small(leaf.value):
        return leaf, axes
    values = _sums.stack([each.value for each, _ in run])
    return Leaf(values, ((), *leaf.split)), tuple(axis + 1 for axis in axes)


@_pytree
@dataclasses.dataclass(frozen=True)
class Groups:
    """The norms are a vector of the groups that this device holds, leaf after leaf."""

    leaves: tuple[Leaf, ...]
    axes: tuple[Axes, ...]

    @classmethod
    def of(cls, members: Sequence[Member]) -> Self:
        """Sorts the members, so that those that are alike are neighbours."""
        members = sorted(members, key=_likeness)
        return cls(tuple(x for x, _ in members), tuple(axes for _, axes in members))

    def __iter__(self) -> Iterator[Member]:
        return zip(self.leaves, self.axes, strict=True)

    @property
    def dtype(self) -> np.dtype:
        return sum_dtype(leaf.value for leaf in self.leaves)

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each leaf's norms."""
        return [without(leaf.value.shape, axes) for leaf, axes in self]

    @property
    def mesh_axes(self) -> MeshAxes:
        """The named axes along which devices hold different norms."""
        return _shards.union(
            e for leaf, axes in self for e in without(leaf.split, axes)
        )

    def with_values(self, values: Sequence[jax.Array]) -> Self:
        leaves = tuple(map(Leaf.with_value, self.leaves, values))
        return dataclasses.replace(self, leaves=leaves)

    def unpack(self, norms: jax.Array) -> list[jax.Array]:
        """Cuts an array with one entry for each group into the `shapes`."""
        return list(map(jax.lax.reshape, self._cut(norms[None]), self.shapes))

    def per_leaf(self, rows: jax.Array) -> list[jax.Array]:
        """Cuts a stack of such arrays into stacks that broadcast against the leaves."""
        pieces = []
        for member, piece, shape in zip(
            self, self._cut(rows), self.shapes, strict=True
        ):
            piece = self._own_part(member, piece.reshape(len(rows), *shape))
            axes = [axis + 1 for axis in member[1]] if shape else []
            pieces.append(jax.lax.expand_dims(piece, axes) if axes else piece)
        return pieces

    def per_group(self, numbers: Sequence[Any]) -> jax.Array:
        """Gives each group the number of its leaf."""
        counts = list(map(math.prod, self.shapes))
        if not any(map(jax.export.is_symbolic_dim, [*numbers, *counts])):
            return jnp.asarray(np.repeat(np.asarray(numbers, self.dtype), counts))
        rows = map(functools.partial(jnp.full, dtype=self.dtype), counts, numbers)
        return jnp.concatenate(list(rows))

    @functools.partial(jax.jit, static_argnames="ord")
    def sums(self, ord: float = 2.0) -> jax.Array:
        """The plain and the scaled sum of each group, over all devices."""
        has_units = any(self.shapes) and not isinstance(self, Layers)
        sums = _backend.plain_and_scaled(
            functools.partial(self._reduce_here, self._runs(), ord),
            _sums.overflow_scale(self.dtype),
            ord,
            is_local=all(_shards.is_local(leaf.value) for leaf in self.leaves),
            has_columns=has_units or any(_is_presummed(*member) for member in self),
            may_be_transposed=not has_units
            and any(_backend.may_be_transposed(leaf.value) for leaf in self.leaves),
        )
        return self._reduce_devices(ord, sums)

    def total(self, ord: float, scale: jax.Array | None = None) -> jax.Array:
        """One of those sums, with no tuning for a backend."""
        runs = [[member] for member in self]
        sums = self._reduce_here(runs, ord, scale, _backend.directly)
        return self._reduce_devices(ord, sums)

    @functools.partial(jax.jit, static_argnames=["ord", "is_tuned"])
    def measure(self, ord: float = 2.0, is_tuned: bool = True) -> ExtendedFloat:
        """Reads the leaves for the norm of each group. Few values need no tuning."""
        if not self.leaves:
            shape = () if isinstance(self, Joint) else (0,)
            return ExtendedFloat.of(jnp.zeros(shape, self.dtype))
        if ord > _LARGEST_FINITE_ORD:
            ord = math.inf
        if ord in (1, 2, math.inf):
            if is_tuned:
                return _sums.to_norm(self.sums(ord), ord)
            scale = jax.lax.optimization_barrier(_sums.overflow_scale(self.dtype))
            return _sums.to_norm(
                jnp.stack([self.total(ord), self.total(ord, scale)]), ord
            )

        # Higher powers overflow and underflow too soon for one fixed scale.
        peak = jax.lax.stop_gradient(self).measure(math.inf, is_tuned)
        unit = peak.where(peak.is_finite & (peak.mantissa > 0), 1)
        inverse = ExtendedFloat.of(jnp.ones((), self.dtype)) / unit
        pieces = self.per_leaf(jnp.stack(inverse.factors()))
        values = [
            upcast(leaf.value, self.dtype) * first * second
            for leaf, (first, second) in zip(self.leaves, pieces, strict=True)
        ]
        total = self.with_values(values).total(ord)
        return unit * ExtendedFloat.of(_sums.root(total, ord))

    def _reduce_here(
        self, runs: list[list[Member]], ord: float, scale: Any, method: _backend.Method
    ) -> jax.Array:
        dtype, splits = self.dtype, [self._summed_over(run[0]) for run in runs]
        everywhere = _shards.union(splits)
        is_first: Callable[..., Any] = functools.cache(_shards.is_first_replica)
        parts = []
        for run, split in zip(runs, splits, strict=True):
            (leaf, axes), values = run[0], [each.value for each, _ in run]
            if method is _backend.paired and _is_presummed(leaf, axes):
                part = jnp.sum(leaf.presummed, axes)  # type: ignore[arg-type]
            else:
                part = _sums.reduce_alike(values, scale, axes, ord, dtype, method)
            part = self._whole_part(run[0], part)
            # One all-reduce serves all leaves if only one replica of each speaks.
            if replicas := tuple(axis for axis in everywhere if axis not in split):
                part = jnp.where(is_first(replicas), part, 0)
            parts.append(part)
        return self._pack(parts, ord)

    def _reduce_devices(self, ord: float, sums: jax.Array) -> jax.Array:
        if axes := _shards.union(map(self._summed_over, self)):
            return (jax.lax.pmax if ord == math.inf else jax.lax.psum)(sums, axes)
        return sums

    def _runs(self) -> list[list[Member]]:
        """Lists of members whose terms go into the same sums."""
        return [[_as_one(run)] for run in _runs(list(self))]

    def _pack(self, parts: list[jax.Array], ord: float) -> jax.Array:
        """Joins the sums of the runs."""
        return jax.lax.concatenate([jax.lax.reshape(x, [x.size]) for x in parts], 0)

    def _cut(self, rows: jax.Array) -> Sequence[jax.Array]:
        """Each leaf's part of a stack of packed arrays."""
        return _backend.split(rows, tuple(map(math.prod, self.shapes)))

    def _summed_over(self, member: Member) -> MeshAxes:
        """The named axes along which devices hold parts of one entry."""
        leaf, axes = member
        return _shards.union(leaf.split[axis] for axis in axes)

    def _whole_part(self, member: Member, own: jax.Array) -> jax.Array:
        """From an entry for each group that this device holds to the member's norms."""
        return own

    def _own_part(self, member: Member, whole: jax.Array) -> jax.Array:
        """The inverse of `_whole_part`, for a stack of arrays."""
        return whole


@_pytree
class Layers(Groups):
    """The vector has the groups of all devices, and every device has all of it."""

    @property
    def shapes(self) -> list[Shape]:
        return [without(leaf.shape, axes) for leaf, axes in self]

    @property
    def mesh_axes(self) -> MeshAxes:
        return ()

    def _summed_over(self, member: Member) -> MeshAxes:
        return _shards.union(member[0].split)

    def _whole_part(self, member: Member, own: jax.Array) -> jax.Array:
        leaf, axes = member
        return _shards.pad_to_whole(own, without(leaf.split, axes))

    def _own_part(self, member: Member, whole: jax.Array) -> jax.Array:
        leaf, axes = member
        return _shards.own_shard(whole, ((), *without(leaf.split, axes)))


@_pytree
class Joint(Groups):
    """Each group reaches across all the leaves, so they all have the same norms."""

    def _cut(self, rows: jax.Array) -> Sequence[jax.Array]:
        return [rows] * len(self.leaves)

    def _runs(self) -> list[list[Member]]:
        return _runs(sorted(self, key=_likeness))

    def _pack(self, parts: list[jax.Array], ord: float) -> jax.Array:
        return _sums.combine(parts, ord)


@_pytree
class Stacked(Groups):
    """The leaves are alike, and each has a row of norms, which stays sharded."""

    def per_group(self, numbers: Sequence[Any]) -> jax.Array:
        return jnp.asarray(numbers[0], self.dtype)

    def _cut(self, rows: jax.Array) -> Sequence[jax.Array]:
        return _backend.split(rows, (1,) * len(self.leaves))

    def _pack(self, parts: list[jax.Array], ord: float) -> jax.Array:
        has_rows = parts[0].ndim > len(self.shapes[0])
        return jnp.concatenate(parts) if has_rows else _sums.stack(parts)


def global_group(leaves: Sequence[Leaf], *, start: int = 0) -> Joint:
    """One group of all leaves, or one for each index of their first `start` axes."""
    axes = (tuple(range(start, leaf.value.ndim)) for leaf in leaves)
    return Joint(tuple(leaves), tuple(axes))


def layer_groups(leaves: Sequence[Leaf]) -> Layers:
    """One group for each leaf, or each layer of a stack."""
    return Layers.of([(leaf, leaf.layer_axes) for leaf in leaves])


def _waves(leaves: Sequence[Leaf]) -> list[int]:
    """Numbers a few stretches of a large model, so that none waits for the others.

    An array of norms keeps all its leaves alive until the backward pass has made the
    last. Leaves that are small, or whose sums may cross devices, are in wave 0.
    """

    def size_in_wave(leaf: Leaf) -> int:
        value = leaf.value
        if jax.export.is_symbolic_dim(value.size) or _backend.is_small(value):
            return 0
        return value.size if _shards.is_local(value) and not any(leaf.split) else 0

    sizes = list(map(size_in_wave, leaves))
    length = max(sum(sizes) // _MOST_WAVES, _LEAST_VALUES_IN_WAVE)
    if sum(sizes) <= length:
        return [0] * len(leaves)
    ends = itertools.accumulate(sizes)
    return [
        1 + (end - size) // length if size else 0
        for size, end in zip(sizes, ends, strict=True)
    ]


def leaf_groups(leaves: Sequence[Leaf], axes: Sequence[Axes]) -> list[Groups]:
    """Groups within each leaf, in as few arrays as need no norm to be gathered."""
    batches: dict[tuple[type[Groups], Hashable], list[Member]] = {}
    for leaf, reduced, wave in zip(leaves, axes, _waves(leaves), strict=True):
        kept = without(leaf.split, reduced)
        own = set(_shards.varying_axes(leaf.value)) - {*itertools.chain(*leaf.split)}
        if _backend.has_bulky_norms(leaf.value, reduced):
            key: Any = Stacked, leaf.position
        elif kept and not _shards.is_local(leaf.value):
            key = Stacked, (frozenset(own), leaf.likeness, reduced)
        else:
            key = Groups, (frozenset(own), _shards.union(kept), wave)
        batches.setdefault(key, []).append((leaf, reduced))
    return [form.of(members) for (form, _), members in batches.items()]
