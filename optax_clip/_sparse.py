"""Lets `BCOO` and `BCSR` leaves be measured and scaled through their stored values."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import sparse


def is_sparse(value: Any) -> bool:
    return isinstance(value, (sparse.BCOO, sparse.BCSR))


def densify(value: Any) -> Any:
    return value.todense() if is_sparse(value) else value


def with_data(matrix: Any, data: jax.Array) -> Any:
    """`matrix` with other stored values at the same indices."""
    (_, *indices), treedef = jax.tree.flatten(matrix)
    return jax.tree.unflatten(treedef, [data, *indices])


@jax.jit
def distinct_values(matrix: Any) -> jax.Array:
    """Values with the dense form's norm: duplicates summed, and padding zeroed."""
    if isinstance(matrix, sparse.BCSR):
        matrix = matrix.to_bcoo()
    if matrix.nse:
        matrix = matrix.sum_duplicates(nse=matrix.nse)
    # A batch dimension may be stored once for the whole batch.
    batch = matrix.n_batch
    return jnp.broadcast_to(
        matrix.data, matrix.shape[:batch] + matrix.data.shape[batch:]
    )
