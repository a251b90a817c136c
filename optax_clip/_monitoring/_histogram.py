"""The distribution of a norm over a whole run, in bins of equal ratio."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

# The middle of a bin is then within 4.5% of all that is in it.
_BINS_PER_DOUBLING = 8


def init_histogram(dtype: Any) -> jax.Array:
    """Bin 0 counts zeros, and the others cover the range of `dtype`."""
    return jnp.zeros(2 * jnp.finfo(dtype).maxexp * _BINS_PER_DOUBLING, jnp.int32)


def add(counts: jax.Array, norm: jax.Array) -> jax.Array:
    place = jnp.floor(jnp.log2(jnp.where(norm > 0, norm, 1)) * _BINS_PER_DOUBLING)
    index = jnp.clip(place + counts.size // 2, 1, counts.size - 1).astype(jnp.int32)
    is_hit = jnp.arange(counts.size, dtype=jnp.int32) == jnp.where(norm > 0, index, 0)
    return jnp.where(is_hit & jnp.isfinite(norm), optax.safe_increment(counts), counts)


def middles(counts: np.ndarray) -> np.ndarray:
    """The norm that each bin stands for."""
    bins = np.arange(counts.size)
    return np.where(
        bins, np.exp2((bins - counts.size // 2 + 0.5) / _BINS_PER_DOUBLING), 0
    )


def upper_edge(counts: np.ndarray, index: int) -> float:
    """A norm that none in that bin exceeds."""
    return float(middles(counts)[index]) * 2 ** (0.5 / _BINS_PER_DOUBLING)
