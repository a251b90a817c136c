"""The record of a whole run, in arrays of a fixed size.

Steps fall into bins as numbers round to floats: the first steps have a bin each, and
the bins then double in width each time that the step doubles. So a step writes to one
place in each array, nothing is ever moved, and no sum loses precision in a long run.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_clip._state import History
from optax_clip._watcher._incidents import NO_LOSS


class Bins(NamedTuple):
    """Covers every step that an int32 can count."""

    bits: int
    """There are `2**bits` bins from any step to twice that step."""
    least_shift: int = 0
    """No bin is narrower than `2**least_shift` steps."""

    @property
    def size(self) -> int:
        return (32 - self.bits - self.least_shift) << self.bits

    def locate(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The bin of a step, and its width."""
        shift = jnp.maximum(31 - self.bits - jax.lax.clz(step), self.least_shift)
        return ((shift - self.least_shift) << self.bits) + (step >> shift), 1 << shift

    def edges(self) -> np.ndarray:
        """The first step of each bin, and the end of the last."""
        index = np.arange(self.size + 1, dtype=np.int64)
        shift = np.maximum((index >> self.bits) - 1, 0)
        return (index - (shift << self.bits)) << (shift + self.least_shift)


SAMPLES, PEAKS, LAYERS = Bins(9), Bins(6), Bins(3, least_shift=5)


def sampled_steps() -> np.ndarray:
    """The step that each bin of `SAMPLES` keeps.

    Its place in the bin rotates, or data that takes turns would show only one phase.
    """
    edges = SAMPLES.edges()
    return edges[:-1] + np.arange(SAMPLES.size) % np.diff(edges)


def init_timeline(count: int, dtype: Any) -> History:
    """A timeline for `count` norms, of which the first is the global one."""
    return {
        # This is less than the watcher's step if `migrate` added the timeline.
        "length": jnp.zeros((), jnp.int32),
        "norms": jnp.zeros(SAMPLES.size, dtype),
        "losses": jnp.zeros(SAMPLES.size, dtype),
        "largest_norms": jnp.zeros(PEAKS.size, dtype),
        "largest_losses": jnp.full(PEAKS.size, NO_LOSS, dtype),
        "nonfinite_steps": jnp.zeros(PEAKS.size, jnp.int32),
        "usual_norms": jnp.zeros((LAYERS.size, count), dtype),
        "largest_norm": jnp.zeros((), dtype),
        "step_of_largest_norm": jnp.zeros((), jnp.int32),
    }


def extend(
    timeline: History,
    step: jax.Array,
    norm: jax.Array,
    loss: jax.Array,
    usual_norms: jax.Array,
) -> History:
    """Adds a step. `loss` is the result of `encode_loss`."""
    (sample, width), (peak, _), (row, _) = (
        bins.locate(step) for bins in (SAMPLES, PEAKS, LAYERS)
    )
    is_sampled = (step ^ sample) & (width - 1) == 0
    is_finite = jnp.isfinite(norm)
    norm = jnp.where(is_finite, norm, -1)
    has_bad_loss = loss == jnp.finfo(loss.dtype).max

    def put(key: str, index: jax.Array, combine: Any, value: jax.Array) -> History:
        old = jax.lax.dynamic_index_in_dim(timeline[key], index, keepdims=False)
        # Unlike `dynamic_update_slice`, this takes a state that is not yet on the mesh.
        place = timeline[key].at[index]
        return {key: place.set(combine(old, value), wrap_negative_indices=False)}

    def if_sampled(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(is_sampled, new, old)

    finite_loss = jnp.where(has_bad_loss, NO_LOSS, loss)
    return {
        "length": optax.safe_increment(timeline["length"]),
        **put("norms", sample, if_sampled, norm),
        **put("losses", sample, if_sampled, loss),
        **put("largest_norms", peak, jnp.maximum, norm),
        **put("largest_losses", peak, jnp.maximum, finite_loss),
        **put("nonfinite_steps", peak, jnp.add, jnp.int32(~is_finite | has_bad_loss)),
        **put("usual_norms", row, lambda _, new: new, usual_norms),
        "largest_norm": jnp.maximum(timeline["largest_norm"], norm),
        "step_of_largest_norm": jnp.where(
            norm > timeline["largest_norm"], step, timeline["step_of_largest_norm"]
        ),
    }
