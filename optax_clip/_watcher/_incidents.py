"""What a watcher remembers: usual levels, the worst incidents, and a histogram.

Every vector of norms has the whole tree's first, and then one for each layer.
Levels and deviations are those of the norm's logarithm, so no scale is special.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_clip._state import History

# These are tuned with `python -m benchmarks.incidents --seeds tuning`. A pair is for
# the whole tree and for a layer, which is noisier and may wake up in a healthy warm-up.
# A high norm is at least this many times its level, and this many deviations above it.
_LEAST_RATIOS = 2.8, 5.0
_DEVIATIONS = 7.0, 10.0
# A level is little trusted before it has seen this many norms.
WARMUP = 20
_WARMUPS = WARMUP, 56
# Levels and deviations follow about this many steps.
_LEVEL_MEMORY, _DEVIATION_MEMORY = 16, 64
# This many high steps in a row, without a further climb, are a new level.
_PATIENCE = 25
# However noisy the global norm is, it is high at this many times the largest in the
# window, if that holds at least this many norms.
_RATIO_TO_LARGEST, _LEAST_WINDOW = 10.0, 64

# A loss is compared with the last few, by the largest change in this many steps.
_LAST_LOSSES, _LOSS_MEMORY = 16, 128
# A high loss is above those few by this many such changes, and this share of its size.
_LOSS_CHANGES, _LEAST_LOSS_RISE = 2.0, 0.01

# Brax compares replicas by the sum of their state. Copies of the smallest float would
# add up to -inf, and with an inf elsewhere to NaN.
NO_LOSS = -(2.0**100)

# The middle of a bin of the histogram is then within 4.5% of all that is in it.
BINS_PER_DOUBLING = 8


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


def follow(
    levels: History, norms: jax.Array, window: jax.Array
) -> tuple[jax.Array, History]:
    """The severity of each norm, and the new levels. `window` has recent global norms.

    A severity is the logarithm of a high norm over its level, the largest float for a
    norm that is not finite, and otherwise 0.
    """
    level, seen = levels["level"], levels["seen"]
    usable = jnp.isfinite(norms) & (norms > 0)
    excess = jnp.log(jnp.where(usable, norms, 1)) - level
    is_whole = jnp.arange(norms.size) == 0
    least = jnp.log(jnp.where(is_whole, *_LEAST_RATIOS))
    margin = jnp.maximum(least, jnp.where(is_whole, *_DEVIATIONS) * _deviation(levels))
    count = jnp.maximum(seen, 1).astype(level.dtype)
    doubt = (jnp.where(is_whole, *_WARMUPS) / count) ** 2
    is_known = jnp.isfinite(window) & (window > 0)
    is_record = (is_known.sum() >= _LEAST_WINDOW) & (
        norms / _RATIO_TO_LARGEST > window.max(where=is_known, initial=0)
    )
    threshold = jnp.where(is_whole & is_record, least, margin + doubt)
    is_high = usable & (seen > 0) & (excess > threshold)

    held, learned = _hold(levels, excess, least), _learn(levels, excess, margin, doubt)
    new = optax.tree.where(usable, optax.tree.where(is_high, held, learned), levels)
    severity = jnp.where(is_high, excess, 0)
    severity = jnp.where(jnp.isfinite(norms), severity, jnp.finfo(level.dtype).max)
    return severity, new


def stored(norms: jax.Array) -> jax.Array:
    """-1 stands for NaN, which would fail a trainer's check that replicas are equal."""
    return jnp.where(jnp.isnan(norms), -1, norms)


def init_incidents(keep: int, dtype: Any, **shapes: tuple[int, ...]) -> History:
    """A table of `keep` incidents, with a column for each of `shapes`."""
    current = {key: jnp.zeros((), jnp.int32) for key in ("first_step", "length")}
    current |= {k: jnp.zeros(x, dtype) for k, x in (shapes | {"severity": ()}).items()}
    kept = jax.tree.map(lambda x: jnp.zeros((keep, *x.shape), x.dtype), current)
    return {"current": current, "kept": kept, "total": jnp.zeros((), jnp.int32)}


def rank(severity: Any, length: Any, where: Any = jnp.where) -> Any:
    """How much each incident deserves its row in the table.

    If several are not finite they rank by their length, so that the overflows of a
    loss scaler, which last one step, give way to any spike.
    """
    is_nonfinite = severity == jnp.finfo(severity.dtype).max
    is_common = is_nonfinite & (is_nonfinite.sum() > 1)
    return where(is_common, length.astype(severity.dtype), severity)


def record(
    incidents: History,
    step: jax.Array,
    severity: jax.Array,
    first: History,
    largest: History,
) -> History:
    """Adds a step to the incident that it begins or continues, if it is bad.

    An incident keeps the `first` of its first step, and the `largest` of all its steps.
    """
    old, kept, total = incidents["current"], incidents["kept"], incidents["total"]
    is_bad, continues = severity > 0, old["length"] > 0
    first, largest = first | {"first_step": step}, largest | {"severity": severity}
    continued = {key: old[key] for key in first}
    continued |= {key: jnp.maximum(old[key], x) for key, x in largest.items()}
    current = optax.tree.where(continues & is_bad, continued, first | largest)
    current["length"] = jnp.where(is_bad, optax.safe_increment(old["length"]), 0)

    # It takes its own row if it has one, or else that of the mildest, if it is worse.
    is_own = kept["first_step"] == current["first_step"]
    rivals = jnp.where(is_own & (kept["length"] > 0), -1, kept["severity"])
    ranks = rank(
        jnp.append(rivals, current["severity"]),
        jnp.append(kept["length"], current["length"]),
    )
    is_mildest = jnp.arange(rivals.size) == jnp.argmin(ranks[:-1])
    is_written = is_bad & is_mildest & (ranks[-1] > ranks[:-1])
    kept = jax.tree.map(
        lambda rows, x: jnp.where(is_written.reshape(-1, *[1] * x.ndim), x[None], rows),
        kept,
        current,
    )
    total = jnp.where(is_bad & ~continues, optax.safe_increment(total), total)
    return {"current": current, "kept": kept, "total": total}


def mark_worst(usual: jax.Array, severities: jax.Array) -> jax.Array:
    """`usual`, negated for the norm of the largest severity, and only for that one.

    The sign names the layer in which an incident peaked. The table is a stored format
    that has no column for it.
    """
    is_worst = jnp.arange(usual.size) == jnp.argmax(severities)
    return jnp.where(is_worst, -1, 1) * jnp.abs(usual)


def encode_loss(loss: jax.Array | None, dtype: Any) -> jax.Array:
    """The largest float stands for NaN and inf, and `NO_LOSS` for no loss."""
    if loss is None:
        return jnp.asarray(NO_LOSS, dtype)
    return jnp.where(
        jnp.isfinite(loss), jnp.maximum(loss, NO_LOSS), jnp.finfo(dtype).max
    )


def init_losses(window: int, keep: int, dtype: Any) -> History:
    return {
        "recent": jnp.full(window, encode_loss(None, dtype)),
        "capped": jnp.zeros(_LOSS_MEMORY, dtype),
        "seen": jnp.zeros((), jnp.int32),
        # The same incidents as in the table of norms, which stays as without a loss.
        "incidents": init_incidents(keep, dtype, loss=(), usual=(), of_norms=()),
    }


def follow_loss(
    losses: History, encoded: jax.Array
) -> tuple[jax.Array, jax.Array, History]:
    """The severity of an encoded loss, the usual loss, and a new `capped` and `seen`.

    A loss may be zero or negative, so this goes by differences and not by ratios.
    """
    old = {key: losses[key] for key in ("capped", "seen")}
    seen, largest = old["seen"], jnp.finfo(encoded.dtype).max
    is_finite = (encoded > NO_LOSS) & (encoded < largest)
    loss = jnp.where(is_finite, encoded, 0)
    capped = jnp.where(seen == 0, loss, old["capped"])
    top = capped[:_LAST_LOSSES].max()
    usual = (capped[:_LAST_LOSSES] / _LAST_LOSSES).sum()
    margin = _LOSS_CHANGES * jnp.abs(jnp.diff(capped)).max()
    margin = jnp.maximum(margin, _LEAST_LOSS_RISE * jnp.abs(top))
    is_high = is_finite & (seen >= WARMUP) & (loss - top > margin)

    # A loss at the threshold ranks with a norm of three times its level.
    has_scale = is_high & (margin > 0)
    rise = jnp.where(has_scale, (loss - top) / jnp.where(has_scale, margin, 1), 1)
    severity = jnp.where(is_high, jnp.log(jnp.minimum(3 * rise, largest)), 0)

    # A high loss counts as the threshold: it hides little, and a new level is learned.
    newest = jnp.where(has_scale, top + margin, loss)
    new = {
        "capped": jnp.append(newest, capped[:-1]),
        "seen": optax.safe_increment(seen),
    }
    return (
        jnp.where(encoded == largest, largest, severity),
        jnp.where(seen > 0, usual, encode_loss(None, usual.dtype)),
        optax.tree.where(is_finite, new, old),
    )


def init_histogram(dtype: Any) -> jax.Array:
    """Bin 0 counts zeros, and the others cover the range of `dtype`."""
    return jnp.zeros(2 * jnp.finfo(dtype).maxexp * BINS_PER_DOUBLING, jnp.int32)


def count_norm(counts: jax.Array, norm: jax.Array) -> jax.Array:
    place = jnp.floor(jnp.log2(jnp.where(norm > 0, norm, 1)) * BINS_PER_DOUBLING)
    index = jnp.clip(place + counts.size // 2, 1, counts.size - 1).astype(jnp.int32)
    is_hit = jnp.arange(counts.size, dtype=jnp.int32) == jnp.where(norm > 0, index, 0)
    return jnp.where(is_hit & jnp.isfinite(norm), optax.safe_increment(counts), counts)
