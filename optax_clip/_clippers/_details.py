"""What a clipper did to each layer, for `stats="details"`.

All of it follows from the norms of the groups, with no pass over the tree.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_clip._arguments import Nonfinite
from optax_clip._norms._groups import Groups, layer_groups
from optax_clip._norms._rescale import Comparison, kept_share
from optax_clip._state import DETAILS, HARD_CUT, LayerTrace
from optax_clip._transformation import by_leaf
from optax_clip._tree._leaves import Leaf

# Averages cover the whole of a short run, and follow a change in a long one.
_HORIZON = 1000


def _as_leaves(groups: Groups, rows: Sequence[jax.Array]) -> list[Leaf]:
    """For each leaf its groups' entries in `rows`, which become its first stack."""
    pieces = groups.per_leaf(jnp.stack(rows))
    leaves = []
    for (leaf, reduced), piece in zip(groups, pieces, strict=True):
        split = [() if i in reduced else x for i, x in enumerate(leaf.split)]
        leaves.append(
            dataclasses.replace(
                leaf,
                value=piece,
                split=((), *split)[: piece.ndim],
                stack=(0, *(axis + 1 for axis in leaf.stack)),
            )
        )
    return leaves


@jax.jit
def _advance(norms: jax.Array, counts: jax.Array, trace: jax.Array) -> dict[str, Any]:
    (before, after), (units, over, floored) = norms, counts
    scale, old = kept_share(before, after), LayerTrace.of(trace)
    steps = jnp.minimum(old.steps + 1, _HORIZON)

    def averaged(mean: jax.Array, value: jax.Array) -> jax.Array:
        return mean + (value - mean) / steps

    log_scale = jnp.log(jnp.maximum(scale, jnp.finfo(scale.dtype).tiny))
    new = LayerTrace(
        units=units,
        steps=steps,
        log_scale=averaged(old.log_scale, log_scale),
        cut=averaged(old.cut, scale < HARD_CUT),
        floored=averaged(old.floored, floored / jnp.maximum(units, 1)),
    )
    is_finite = jnp.isfinite(scale * before)
    new = optax.tree.where(is_finite, new, old._replace(units=units))
    return {
        "leaf_norm": before,
        "leaf_scale": scale,
        "leaf_clipped_fraction": over / jnp.maximum(units, 1),
        "_trace": jnp.stack(new, axis=-1),
    }


@functools.partial(jax.jit, static_argnames=["ord", "nonfinite"])
def details(
    comparisons: Sequence[Comparison],
    floored: Sequence[jax.Array] | None,
    traces: dict[str, jax.Array],
    ord: float,
    nonfinite: Nonfinite,
) -> dict[str, dict[str, jax.Array]]:
    """The tables of metrics, in which the `traces` have taken in this step."""
    norms, flags = [], []
    for i, each in enumerate(jax.lax.stop_gradient(comparisons)):
        before, over = each.norms.to_float(), each.is_over
        after = each.clipped_norms(nonfinite).to_float()
        rows = jnp.ones_like(over), over, floored[i] if floored else over & False
        norms += _as_leaves(each.groups, [before, after])
        flags += _as_leaves(each.groups, [x.astype(before.dtype) for x in rows])
    tables: dict[str, dict[str, jax.Array]] = {key: {} for key in DETAILS}
    if not norms:
        return tables
    sizes, counters = layer_groups(norms), layer_groups(flags)
    counts = by_leaf(counters, counters.total(1.0))
    for name, pair in by_leaf(sizes, sizes.measure(ord).to_float()).items():
        if name in traces:
            for key, value in _advance(pair, counts[name], traces[name]).items():
                tables[key][name] = value
    return tables
