"""AdaGC: each leaf's limit follows the running mean of its clipped norm."""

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
from optax_clip._clippers._clipper import Limits, clipper, current_limit
from optax_clip._clippers._history import (
    PATIENCE,
    SPIKE_RATIO,
    layer_count,
    layer_slots,
    sanitize,
)
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import layer_groups
from optax_clip._norms._rescale import Comparison, clip_factor
from optax_clip._norms._sums import root
from optax_clip._state import DetailedStats, History
from optax_clip._transformation import Step
from optax_clip._tree._flat import FlatTree
from optax_clip._tree._leaves import Leaf, Stacks, sum_dtype
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector
from optax_clip._tree._shards import Specs


def _global_norm(norms: ExtendedFloat) -> ExtendedFloat:
    """Combines the leaves' norms, scaled by the largest so that nothing overflows."""
    unit = ExtendedFloat(jnp.ones((), norms.dtype), norms.above_zero().exponent.max())
    return unit * ExtendedFloat.of(root(jnp.sum((norms / unit).to_float() ** 2), 2))


def _running_min(known: jax.Array, norms: jax.Array) -> jax.Array:
    """The elementwise minimum, where 0 in `known` means that there is no value yet."""
    return jnp.where(known > 0, jnp.minimum(known, norms), norms)


@jax.jit
def _limits(
    history: History,
    slots: jax.Array,
    norms: ExtendedFloat,
    max_norm: jax.Array,
    ratio: jax.Array,
    decay: jax.Array,
    warmup_steps: jax.Array,
) -> tuple[ExtendedFloat, History]:
    old = jax.tree.map(lambda column: column[slots], history["leaves"])
    level = old["level"]
    raw, usable = sanitize(norms.saturated(), level.dtype)
    is_warm = history["steps_seen"].astype(warmup_steps.dtype) >= warmup_steps

    # The warm-up clips the global norm, so a NaN in one leaf spreads to all of them.
    total, cap = _global_norm(norms), ExtendedFloat.of(max_norm)
    shared = (norms * clip_factor(total, cap, total > cap)).or_unlimited(total > cap)
    shared = shared.where(total.is_finite & ~jnp.isnan(max_norm), jnp.nan)
    own = jnp.where(level > 0, ratio * level, max_norm).astype(level.dtype)
    limits = ExtendedFloat.of(own).astype(norms.dtype).where(is_warm, shared)

    clipped = jnp.minimum(raw, own)
    smoothed = level + (1 - decay.astype(level.dtype)) * (clipped - level)
    # A limit this far below the norm would need thousands of steps to catch up, so
    # the leaf's level restarts if that lasts.
    is_starved = is_warm & (level > 0) & (raw > SPIKE_RATIO * own)
    starved_steps = jnp.where(is_starved, old["starved_steps"] + 1, 0)
    starved_level = jnp.where(is_starved, _running_min(old["starved_level"], raw), 0)
    recovers = starved_steps >= PATIENCE
    followed = jnp.where(recovers, starved_level, smoothed)
    followed = jnp.where(level == 0, clipped, followed)
    new = {
        "level": jnp.where(is_warm, followed, _running_min(level, raw)),
        "starved_steps": jnp.where(recovers, 0, starved_steps),
        "starved_level": jnp.where(recovers, 0, starved_level),
    }
    new = where(usable & (is_warm | total.is_finite), new, old)

    seen = history["steps_seen"]
    counts = usable.any() & total.is_finite
    return limits, {
        "steps_seen": jnp.where(counts, optax.safe_increment(seen), seen),
        "leaves": jax.tree.map(lambda a, b: a.at[slots].set(b), history["leaves"], new),
    }


@explain_options
def adagc(
    *,
    ratio: Scalar = 1.04,
    decay: Scalar = 0.99,
    max_norm: Limit = 1.0,
    warmup_steps: Scalar = 100,
    stacks: Stacks = None,
    mask: Mask = None,
    nonfinite: Nonfinite = "propagate",
    specs: Specs = None,
    stats: DetailedStats = True,
    name: str = "adagc",
) -> optax.GradientTransformationExtraArgs:
    """Clips each leaf to `ratio` times the running mean of its clipped norm.

    During the warm-up it clips the global norm to `max_norm`, and remembers each
    leaf's smallest norm from before clipping, as its authors' code does. So if healthy
    norms are above `max_norm`, the clipped gradient jumps when the warm-up ends.

    A leaf that was zero throughout the warm-up starts from its first gradient, clipped
    to `max_norm`. A leaf that is over ten times its limit for 25 steps in a row
    restarts from the smallest of those norms.

    Args:
        ratio: How far a leaf's norm may exceed its running norm.
        decay: The decay of the running norm.
        max_norm: The limit on the global norm in warm-up. A number, a schedule, or
            `None` for no limit.
        warmup_steps: The length of the warm-up.

    References:
        Wang et al., [AdaGC: improving training stability for large language model
        pretraining](https://arxiv.org/abs/2502.11034), 2025.

    Examples:
        >>> tx = oc.adagc(warmup_steps=1)
        >>> _, state = tx.update([0.1, 0.5], tx.init([0.0, 0.0]))
        >>> [f"{leaf:.3f}" for leaf in tx.update([9.0, 0.5], state)[0]]
        ['0.104', '0.500']
    """
    check_positive("ratio", ratio)
    check_fraction("decay", decay)
    check_limit("max_norm", max_norm)
    check_warmup(warmup_steps)

    def init_history(params: FlatTree, leaves: list[Leaf]) -> History:
        count, dtype = layer_count(params, leaves), sum_dtype(params.values)
        return {
            "steps_seen": jnp.zeros((), jnp.int32),
            # Each leaf of the tree has a row. A `level` of 0 means "not known yet".
            "leaves": {
                "level": jnp.zeros(count, dtype),
                "starved_steps": jnp.zeros(count, jnp.int32),
                "starved_level": jnp.zeros(count, dtype),
            },
        }

    def limit_fn(step: Step) -> Limits:
        layers = layer_groups(step.leaves)
        slots = layer_slots(step, layers, step.state.history["leaves"], name)
        if not step.leaves:
            return Limits([], history=step.state.history)
        # Even a leaf whose squares underflow must get the warm-up's shared factor.
        norms = layers.measure().above_zero()
        settings = (as_float(x, step.dtype) for x in (ratio, decay, warmup_steps))
        limits, history = _limits(
            step.state.history,
            slots,
            norms,
            current_limit("max_norm", max_norm, step),
            *settings,
        )
        return Limits([Comparison.of(layers, norms, limits)], history=history)

    return clipper(
        limit_fn,
        Selector(mask, specs, nonfinite, stacks),
        stats,
        name,
        has_one_limit=False,
        is_per_leaf=True,
        init_history=init_history,
    )
