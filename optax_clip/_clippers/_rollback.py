"""Undoes a skipped step: its gradient and update are zero, and the state stays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip._norms._zeroing import zero_if, zeroed_if
from optax_clip._tree._flat import (
    FlatTree,
    PyTree,
    is_inexact,
    reduced_like,
    without_reduced,
)


@contextlib.contextmanager
def zeroed_gradient(skip: jax.Array, tree: FlatTree) -> Iterator[PyTree]:
    """Yields the gradient for the optimizer, which never sees a skipped step's NaN."""
    positions = [i for i, value in enumerate(tree.values) if is_inexact(value)]
    values = [without_reduced(jnp.asarray(tree.values[i])) for i in positions]
    with zeroed_if(skip, values) as zeroed:
        yield tree.rebuild(dict(zip(positions, zeroed, strict=True)))


def zero_tree_if(skip: jax.Array, tree: PyTree) -> PyTree:
    def zero(leaf: jax.Array) -> jax.Array:
        return reduced_like(leaf, zero_if(skip, without_reduced(leaf)))

    return jax.tree.map(lambda x: zero(x) if is_inexact(x) else x, tree)


def _is_numeric(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") or isinstance(leaf, (int, float, complex))


def keep_if(skip: jax.Array, old: PyTree, new: PyTree) -> PyTree:
    def choose(old: Any, new: Any) -> Any:
        if _is_numeric(new):
            return jnp.where(skip, old, new)
        # Only an eager step can change a leaf that is no number, such as a string.
        return old if not isinstance(skip, jax.core.Tracer) and skip else new

    return jax.tree.map(choose, old, new)
