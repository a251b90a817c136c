"""Finds the steps in which a norm is far above its usual level, and keeps the worst.

Every vector here has the whole tree's norm first, and then one entry for each layer.
Levels and deviations are those of the norm's logarithm, so no scale is special.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_clip._state import History

# These are tuned with `python -m benchmarks.incidents --seeds tuning`. A pair is for
# the whole tree and for a layer, which is noisier and may wake up in a healthy warm-up.
# A high norm is at least this many times its level, and this many deviations above it.
_LEAST_RATIOS = 2.8, 5.0
_DEVIATIONS = 7.0, 10.0
# A level is little trusted before it has seen this many norms.
_WARMUPS = 20, 56
# Levels and deviations follow about this many steps.
_LEVEL_MEMORY, _DEVIATION_MEMORY = 16, 64
# This many high steps in a row, without a further climb, are a new level.
_PATIENCE = 25


def init_levels(count: int, dtype: Any) -> History:
    """`plateau` is how far above its level each norm last came to stand."""
    floats = ("level", "mean_rise", "mean_fall", "plateau")
    counters = ("seen", "steps_on_plateau")
    return {key: jnp.zeros(count, dtype) for key in floats} | {
        key: jnp.zeros(count, jnp.int32) for key in counters
    }


def usual_norms(levels: History) -> jax.Array:
    """The geometric mean of each recent norm, and 0 before the first."""
    return jnp.where(levels["seen"] > 0, jnp.exp(levels["level"]), 0)


def _deviation(levels: History) -> jax.Array:
    """From step to step, noise rises as much as it falls.

    A climb mostly rises, and so cannot hide itself. For Gaussian noise, the result is
    the standard deviation.
    """
    return math.sqrt(math.tau) * jnp.minimum(levels["mean_rise"], levels["mean_fall"])


def _learn(
    levels: History, excess: jax.Array, margin: jax.Array, doubt: jax.Array
) -> History:
    """After a norm that is not high. A sudden fall moves nothing far."""
    level, seen = levels["level"], optax.safe_increment(levels["seen"])
    count, is_first = seen.astype(level.dtype), seen == 1

    def mean(key: str, change: jax.Array) -> jax.Array:
        change = jnp.clip(change, 0, margin) - levels[key]
        return levels[key] + change / jnp.minimum(count, _DEVIATION_MEMORY)

    # The difference of two norms holds the noise of both.
    rise = jnp.where(is_first, 0, excess - levels["plateau"]) / math.sqrt(2)
    move = jnp.where(is_first, excess, jnp.maximum(excess, -margin - doubt))
    move /= jnp.minimum(count, _LEVEL_MEMORY)
    return {
        "level": level + move,
        "mean_rise": mean("mean_rise", rise),
        "mean_fall": mean("mean_fall", -rise),
        "plateau": excess - move,
        "seen": seen,
        "steps_on_plateau": jnp.zeros_like(seen),
    }


def _hold(levels: History, excess: jax.Array, least: jax.Array) -> History:
    """After a high norm. The level stays, or starts afresh once the norm settles."""
    climbs = excess > levels["plateau"] + least
    steps = jnp.where(climbs, 1, levels["steps_on_plateau"] + 1)
    plateau = jnp.where(climbs, excess, levels["plateau"])
    held = levels | {"plateau": plateau, "steps_on_plateau": steps}
    return optax.tree.where(steps < _PATIENCE, held, optax.tree.zeros_like(held))


def follow(levels: History, norms: jax.Array) -> tuple[jax.Array, History]:
    """How far the worst of `norms` stands out (0 if none does), and the new levels."""
    level, seen = levels["level"], levels["seen"]
    usable = jnp.isfinite(norms) & (norms > 0)
    excess = jnp.log(jnp.where(usable, norms, 1)) - level
    is_whole = jnp.arange(norms.size) == 0
    least = jnp.log(jnp.where(is_whole, *_LEAST_RATIOS))
    margin = jnp.maximum(least, jnp.where(is_whole, *_DEVIATIONS) * _deviation(levels))
    count = jnp.maximum(seen, 1).astype(level.dtype)
    doubt = (jnp.where(is_whole, *_WARMUPS) / count) ** 2
    is_high = usable & (seen > 0) & (excess > margin + doubt)

    held, learned = _hold(levels, excess, least), _learn(levels, excess, margin, doubt)
    new = optax.tree.where(usable, optax.tree.where(is_high, held, learned), levels)
    severity = jnp.where(is_high, excess, 0)
    severity = jnp.where(jnp.isfinite(norms), severity, jnp.finfo(level.dtype).max)
    return severity.max(), new


def stored(norms: jax.Array) -> jax.Array:
    """-1 stands for NaN, which would fail a trainer's check that replicas are equal."""
    return jnp.where(jnp.isnan(norms), -1, norms)


def restored(norms: np.ndarray) -> np.ndarray:
    return np.where(norms < 0, np.nan, norms)


def _blank(count: int, dtype: Any) -> History:
    return {
        "first_step": jnp.zeros((), jnp.int32),
        "length": jnp.zeros((), jnp.int32),
        "severity": jnp.zeros((), dtype),
        "norms": jnp.zeros(count, dtype),
        "usual": jnp.zeros(count, dtype),
    }


def init_incidents(keep: int, count: int, dtype: Any) -> History:
    current = _blank(count, dtype)
    kept = jax.tree.map(lambda x: jnp.zeros((keep, *x.shape), x.dtype), current)
    return {"current": current, "kept": kept, "total": jnp.zeros((), jnp.int32)}


def record(
    incidents: History,
    step: jax.Array,
    severity: jax.Array,
    norms: jax.Array,
    usual: jax.Array,
) -> History:
    """Adds a step to the incident that it begins or continues, if it is bad."""
    current, kept, total = incidents["current"], incidents["kept"], incidents["total"]
    is_bad, continues = severity > 0, current["length"] > 0
    first = {"first_step": step, "norms": norms, "usual": usual}
    current = optax.tree.where(
        continues, {key: current[key] for key in first}, first
    ) | {
        "length": jnp.where(is_bad, optax.safe_increment(current["length"]), 0),
        "severity": jnp.where(is_bad, jnp.maximum(current["severity"], severity), 0),
    }

    # It takes its own row if it has one, or else that of the mildest, if it is worse.
    is_own = kept["first_step"] == current["first_step"]
    rivals = jnp.where(is_own & (kept["length"] > 0), -1, kept["severity"])
    is_mildest = jnp.arange(rivals.size) == jnp.argmin(rivals)
    is_written = is_bad & is_mildest & (current["severity"] > rivals)
    kept = jax.tree.map(
        lambda rows, x: jnp.where(is_written.reshape(-1, *[1] * x.ndim), x[None], rows),
        kept,
        current,
    )
    total = jnp.where(is_bad & ~continues, optax.safe_increment(total), total)
    return {"current": current, "kept": kept, "total": total}
