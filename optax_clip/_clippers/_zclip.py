"""ZClip: a norm is clipped if it stands out from its running mean and deviation."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from optax.tree import where

from optax_clip._arguments import (
    Limit,
    Nonfinite,
    Scalar,
    as_float,
    check_fraction,
    check_limit,
    check_positive,
    check_warmup,
    explain_options,
)
from optax_clip._clippers._clipper import (
    Verdict,
    clipper,
    current_limit,
)
from optax_clip._clippers._history import (
    PATIENCE,
    SPIKE_RATIO,
    observe,
)
from optax_clip._norms._groups import global_group
from optax_clip._norms._rescale import (
    compare,
)
from optax_clip._norms._sharing import norms_of
from optax_clip._norms._sums import root
from optax_clip._state import History, Stats
from optax_clip._transformation import Step
from optax_clip._tree._flat import FlatTree
from optax_clip._tree._leaves import Leaf, sum_dtype
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector
from optax_clip._tree._shards import Specs

# After the warm-up, a spike adds this to the `length` of the pending run, and any other
# norm takes off 1. So a run grows as long as over a quarter of the norms are spikes.
# A run of norms that are far below the statistics counts down from zero instead.
_SPIKE_WEIGHT = 3


def _init_history(params: FlatTree, leaves: list[Leaf]) -> History:
    def moments() -> History:
        dtype = sum_dtype(params.values)
        return {"mean": jnp.zeros((), dtype), "std": jnp.zeros((), dtype)}

    # `pending` gathers the raw norms of the warm-up, or of a run of outliers.
    return {
        "running": moments(),
        "pending": moments() | {"length": jnp.zeros((), jnp.int32)},
    }


def _mix_std(std: jax.Array, keep: Any, deviation: jax.Array, add: Any) -> jax.Array:
    """`sqrt(keep * std**2 + add * deviation**2)`, without overflow."""
    unit = jax.lax.stop_gradient(jnp.maximum(std, jnp.abs(deviation)))
    unit = jnp.where(unit > 0, unit, 1)
    return unit * root(keep * (std / unit) ** 2 + add * (deviation / unit) ** 2, 2)


def _gather(pending: History, norm: jax.Array, weight: jax.Array) -> History:
    """Welford's update of a mean and a standard deviation, with spikes capped."""
    mean, length = pending["mean"], pending["length"] + weight
    # Either of the first two norms may be the spike.
    is_early = abs(length) <= 2 * abs(weight)
    mean = jnp.where(is_early, jnp.minimum(mean, SPIKE_RATIO * norm), mean)
    norm = jnp.where(length != weight, jnp.minimum(norm, SPIKE_RATIO * mean), norm)
    share, deviation = weight / length.astype(norm.dtype), norm - mean
    return {
        "mean": mean + share * deviation,
        "std": _mix_std(pending["std"], 1 - share, deviation, share * (1 - share)),
        "length": length,
    }


@jax.jit
def _limit(
    history: History,
    norm: jax.Array,
    max_norm: jax.Array,
    alpha: jax.Array,
    z_thresh: jax.Array,
    warmup_steps: jax.Array,
) -> tuple[jax.Array, History]:
    mean, std = history["running"]["mean"], history["running"]["std"]
    alpha, z_thresh = alpha.astype(mean.dtype), z_thresh.astype(mean.dtype)
    norm, usable = observe(norm, mean.dtype)
    is_warm = mean > 0

    excess, spread = norm - mean, std + 1e-6
    is_spike = is_warm & usable & (excess / spread > z_thresh)
    inverse_z = spread / jnp.where(is_spike, excess, 1)
    target = jnp.where(is_spike, mean + z_thresh**2 * inverse_z * std, norm)
    new_mean = mean + (1 - alpha) * (target - mean)
    new_std = _mix_std(std, alpha, target - new_mean, 1 - alpha)
    running = where(is_warm, {"mean": new_mean, "std": new_std}, history["running"])

    pending, empty = history["pending"], optax.tree.zeros_like(history["pending"])
    is_low = (norm < (mean + std) / SPIKE_RATIO) & (pending["length"] <= 0)
    pending = where((pending["length"] < 0) & ~is_low, empty, pending)
    weight = jnp.where(is_low, -1, jnp.where(is_warm, _SPIKE_WEIGHT, 1))
    pending = where(
        is_warm & ~is_spike & ~is_low,
        pending | {"length": jnp.maximum(pending["length"] - 1, 0)},
        _gather(pending, norm, weight),
    )
    length = pending["length"].astype(warmup_steps.dtype)
    adopt = length >= jnp.where(is_warm, _SPIKE_WEIGHT * PATIENCE, warmup_steps)
    adopt |= length <= -PATIENCE
    running = where(adopt, {key: pending[key] for key in running}, running)
    pending = where(adopt | (length == 0), empty, pending)
    history = where(usable, {"running": running, "pending": pending}, history)

    # Rounding must not put the threshold below a norm that is no spike.
    threshold = jnp.maximum(mean + z_thresh * spread, jnp.where(usable, norm, 0))
    limit = jnp.where(is_spike, target, threshold).astype(max_norm.dtype)
    return jnp.where(is_warm, jnp.minimum(limit, max_norm), max_norm), history


@explain_options
def zclip(
    *,
    alpha: Scalar = 0.97,
    z_thresh: Scalar = 2.5,
    max_norm: Limit = 1.0,
    warmup_steps: Scalar = 25,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: Stats = True,
    name: str = "zclip",
) -> optax.GradientTransformationExtraArgs:
    """Clips a global norm that stands out from its running mean and deviation.

    With `z = (norm - mean) / (std + 1e-6)` above `z_thresh`, the limit is
    `mean + z_thresh**2 * std / z`. The statistics follow the norm after that
    adjustment. After 25 such steps in a row they restart from those raw norms, so the
    limit can always rise. They also restart, though later, if more than a quarter of
    the steps keep being spikes. And they restart from 25 norms in a row that are below
    a tenth of `mean + std`, so that large first gradients do not hide later spikes.

    Args:
        alpha: The decay of the running mean and variance.
        z_thresh: The z-score above which a norm is a spike.
        max_norm: A cap on the limit, and the only limit in warm-up. A number, a
            schedule, or `None` for no cap. Raise it if healthy norms are above 1.
        warmup_steps: How many norms start the statistics. Each counts as at most ten
            times the mean of the earlier ones, so that a spike cannot hide the next.

    References:
        Kumar, Owen, Roy Chowdhury and Güra, [ZClip: adaptive spike mitigation for LLM
        pre-training](https://arxiv.org/abs/2504.02507), 2025.

    Examples:
        >>> tx = oc.zclip(max_norm=None, warmup_steps=2)
        >>> state = tx.init(0.0)
        >>> for norm in (0.9, 1.1, 2.0):
        ...     clipped, state = tx.update(norm, state)
        ...     print(f"{clipped:.4f}")
        0.9000
        1.1000
        1.0625
    """
    check_fraction("alpha", alpha)
    check_positive("z_thresh", z_thresh)
    check_limit("max_norm", max_norm)
    check_warmup(warmup_steps)

    def judge(step: Step) -> Verdict:
        group = global_group(step.leaves)
        norm = norms_of(group)
        settings = (as_float(x, step.dtype) for x in (alpha, z_thresh, warmup_steps))
        limit, history = _limit(
            step.state.history,
            norm.saturated(),
            current_limit("max_norm", max_norm, step),
            *settings,
        )
        return Verdict([compare(group, limit, norms=norm)], limit, history)

    selector = Selector(mask, specs, nonfinite)
    return clipper(judge, selector, stats, name, init_history=_init_history)
