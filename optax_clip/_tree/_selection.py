"""Picks and checks the leaves that a transformation or a function acts on."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._arguments import Nonfinite, check_choice
from optax_clip._compat import check_callback_mesh
from optax_clip._tree import _shards
from optax_clip._tree._flat import (
    FlatTree,
    PyTree,
    align,
    densify,
    distinct_values,
    flatten,
    is_absent,
    is_inexact,
    is_sparse,
    quote,
    with_data,
)
from optax_clip._tree._leaves import (
    Leaf,
    Stacks,
    as_axes,
    as_floating,
    check_stacks,
    find_stacks,
    sum_dtype,
    upcast,
)
from optax_clip._tree._masks import Mask, apply_mask, check_mask
from optax_clip._tree._shards import LeafSpecs, Specs, check_specs, union


def flatten_dense(tree: PyTree, *, upcast_sparse: bool = True) -> FlatTree:
    """Sparse leaves become dense, and may stay upcast until the tree is rebuilt."""
    flat = flatten(tree)
    values, dtypes = list(flat.values), {}
    for position, value in enumerate(flat.values):
        if is_sparse(value) and is_inexact(value):
            wide = densify(with_data(value, upcast(value.data, sum_dtype([value]))))
            values[position] = wide if upcast_sparse else wide.astype(value.dtype)
            dtypes[position] = value.dtype
        else:
            values[position] = densify(value)
    return dataclasses.replace(flat, values=values, dtypes=dtypes)


def is_fp8_scale(tree: FlatTree, position: int) -> bool:
    """Flax's fp8 layers return their next scales here, in place of a gradient."""
    return "_overwrite_with_gradient" in tree.keys[position]


class Selection(NamedTuple):
    """The selected leaves of a gradient, and if asked for, their weights."""

    tree: FlatTree
    leaves: list[Leaf]
    weights: list[Leaf]
    fp8_scales: Sequence[Leaf] = ()
    """Selected too, but not among `leaves`. A state has a place for each of them."""

    def to_measure(self) -> list[Leaf]:
        """The leaves, where a sparse one holds the values of its dense form."""

        def as_dense(leaf: Leaf) -> Leaf:
            if not is_sparse(matrix := self.tree.values[leaf.position]):
                return leaf
            data = upcast(leaf.value, sum_dtype([leaf.value]))
            values = distinct_values(with_data(matrix, data))
            split = (union(leaf.split),) + ((),) * (values.ndim - 1)
            return Leaf(values, split, leaf.path)

        return list(map(as_dense, self.leaves))

    def rebuild(self, values: Mapping[int, jax.Array]) -> PyTree:
        """The tree, with new values for the leaves at the given positions."""
        old = self.tree.values
        return self.tree.rebuild(
            {
                i: with_data(old[i], x) if is_sparse(old[i]) else x
                for i, x in values.items()
            }
        )


class Selector(NamedTuple):
    """The options that say which leaves are meant, and how they are laid out."""

    mask: Mask = None
    specs: Specs = None
    nonfinite: Nonfinite = "propagate"
    stacks: Stacks = None

    def checked(self) -> "Selector":
        check_choice("nonfinite", self.nonfinite, get_args(Nonfinite))
        check_specs(self.specs)
        check_stacks(self.stacks)
        return self._replace(mask=check_mask(self.mask))

    def abstract_leaves(self, params: FlatTree) -> list[Leaf]:
        """The selected floating leaves, which need only a shape and a dtype."""
        # Outside `update`, `specs` can matter only to the length of a stack.
        specs = LeafSpecs(self.specs if self.stacks else None, params)
        return self._make_leaves(params, specs, is_inexact)

    def warn_if_empty(self, params: FlatTree) -> None:
        if not (params.may_hide_leaves or any(apply_mask(self.mask, params))):
            warnings.warn(
                "`mask` selects no leaf of this tree, so nothing will be measured or "
                "clipped. `describe(params, mask=mask)` shows what it selects.",
                stacklevel=3,  # The caller of `init`.
            )

    def __call__(
        self,
        tree: FlatTree,
        params: PyTree = None,
        *,
        with_weights: bool = False,
        is_measured: bool = True,
    ) -> Selection:
        """Selects from a gradient. Sharding matters only if a norm is measured."""
        specs, leaves = LeafSpecs(self.specs, tree), []
        for leaf in self._make_leaves(tree, specs, is_gradient):
            array = as_floating(leaf.value, leaf.path)
            if is_measured or self.specs is not None:
                specs.check(leaf.position, len(leaf.split), array)
            leaves.append(leaf.with_value(array))
        weights = _weights(params, tree, leaves, specs) if with_weights else []
        if self.nonfinite == "raise":
            measured = Selection(tree, leaves, weights).to_measure()
            leaves = require_finite(leaves, measured, weights)
        scales = [x for x in leaves if is_fp8_scale(tree, x.position)]
        leaves = [x for x in leaves if not is_fp8_scale(tree, x.position)]
        return Selection(tree, leaves, weights, scales)

    def _make_leaves(
        self, tree: FlatTree, specs: LeafSpecs, accepts: Callable[[Any], bool]
    ) -> list[Leaf]:
        stacks, leaves = find_stacks(self.stacks, tree), []
        for position, is_selected in enumerate(apply_mask(self.mask, tree)):
            value, path = tree.values[position], tree.paths[position]
            if is_selected and accepts(value):
                shape, given = tuple(np.shape(value)), stacks[position]
                stack = () if given is None else as_axes("stacks", given, shape, path)
                split, spec = specs.split(position, len(shape)), specs.entries(position)
                leaves.append(Leaf(value, split, path, position, stack, spec))
        return leaves


def is_gradient(value: Any) -> bool:
    return not (is_absent(value) or getattr(value, "dtype", None) == jax.dtypes.float0)


def _weights(
    params: Any, tree: FlatTree, leaves: list[Leaf], specs: LeafSpecs
) -> list[Leaf]:
    if params is None and leaves:
        raise ValueError(
            "This transformation reads the weights, but `params` is None: "
            "call `update(grads, state, params)`."
        )
    values = align(params, tree, "params", prefix=False)
    weights = []
    for leaf in leaves:
        value = densify(values[leaf.position])
        shape = None if is_absent(value) else np.shape(value)
        if shape != leaf.value.shape:
            raise ValueError(
                f"The gradient at {quote(leaf.path)} has shape {leaf.value.shape}, "
                f"but in `params` it has {shape}."
            )
        weight = as_floating(value, leaf.path)
        specs.check(leaf.position, weight.ndim, weight)
        weights.append(leaf.with_value(weight))
    return weights


def _raise_first(names: Sequence[str], flags: Any) -> None:
    for name, flag in zip(names, np.asarray(flags), strict=True):
        if flag:
            raise RuntimeError(f"{name} is non-finite: it holds NaN or inf.")


def require_finite(
    leaves: Sequence[Leaf], grads: Sequence[Leaf], weights: Sequence[Leaf] = ()
) -> list[Leaf]:
    """Returns `leaves` if `grads` and `weights` are finite, and raises otherwise."""
    if not leaves:
        return []
    names = [f"The gradient at {quote(leaf.path)}" for leaf in grads]
    names += [f"The weight at {quote(leaf.path)}" for leaf in weights]
    check = functools.partial(_raise_first, names)
    flags = jnp.stack([~jnp.isfinite(x.value).all() for x in (*grads, *weights)])
    if not isinstance(flags, jax.core.Tracer):
        check(flags)
        return list(leaves)

    # A device that did not raise would wait for the others in the next collective,
    # until the process aborts. So every device learns the flags, and every one checks.
    if axes := _shards.manual_axes():
        flags = jax.lax.psum(flags.astype(jnp.int32), axes) > 0

    # Raising is a side effect, which `pure_callback` forbids. `io_callback` would not
    # pass through `remat`, or a `cond` or `while_loop` under `vmap`.
    def fail(flags: jax.Array) -> bool:
        jax.debug.callback(check, flags, partitioned=True)
        return False

    def passes(flags: jax.Array) -> jax.Array:
        return jax.lax.cond(flags.any(), fail, lambda _: True, flags)

    # If the mesh is unknown while tracing, `partitioned` makes every device check.
    if _shards.is_local(flags):
        passed = passes(flags)
    else:
        mesh = _shards.mesh_of(flags)
        check_callback_mesh(mesh)
        others = set(mesh.axis_names) - set(mesh.manual_axes)
        passed = jax.shard_map(
            passes, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=others
        )(flags)
    # This data dependency runs the check before anything reads the leaves. If a runtime
    # drops the exception, the leaves are NaN.
    return [leaf.with_value(jnp.where(passed, leaf.value, jnp.nan)) for leaf in leaves]
