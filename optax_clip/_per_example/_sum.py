"""Clips the examples of one micro-batch, and adds them to a running sum.

Nearly all examples are measured and summed together, in plain arithmetic. One whose
norm cannot be trusted, because it overflows, cancels or is not finite, is left out of
that. Its gradient is then formed on its own, and goes through `clip_grad_norm`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_clip._arguments import Nonfinite
from optax_clip._clippers._norm import clip_grad_norm
from optax_clip._per_example._products import LeafGradient, Product
from optax_clip._tree._leaves import upcast
from optax_clip._tree._shards import MeshAxes

# A squared norm is trusted if its error is below this share of it, or next to nothing.
_RELATIVE_ERROR = 2.0**-12
_ABSOLUTE_ERROR = 2.0**-90


class Plan(NamedTuple):
    """What is the same for every micro-batch."""

    parts: tuple[int, ...]
    """For each leaf, the index of its limit. Leaves with one limit have one norm."""
    shards: tuple[MeshAxes, ...]
    """For each leaf, the manual axes along which devices hold pieces of it."""
    nonfinite: Nonfinite


def settled(grads: Any) -> Any:
    """`grads`, with each value computed and rounded once for all that read it.

    The compiler may leave out a rounding to 16 bits for one reader and keep it for
    another. The values that are summed would then not be those that were measured.
    """
    return jax.tree.map(jax.lax.optimization_barrier, grads)


def _gram(a: jax.Array, b: jax.Array, width: int) -> jax.Array:
    """The inner product of each token of `a` with each of `b`. Indices have rank 2."""
    if a.ndim == b.ndim == 2:
        return (a[:, :, None] == b[:, None, :]) & (b[:, None, :] < width)
    if a.ndim == 2:
        return _gram(b, a, width).mT
    if b.ndim == 2:
        return jnp.take_along_axis(a, b[:, None, :], axis=2, fill_value=0)
    return jnp.einsum("ltw,lsw->lts", a, b, precision="highest")


def _measure_terms(terms: Sequence[Product], dtype: Any) -> tuple[Any, Any]:
    """The squared norm is the inner product of the two Gram matrices of the tokens.

    Tokens can cancel, so the error follows the size of what is summed, not of the sum.
    Rounding errors add up like a random walk, with the root of their number.
    """
    info = jnp.finfo(dtype)
    square = error = jnp.zeros((), dtype)
    matrices = [term.matrices(dtype) for term in terms]
    for i, j in itertools.combinations_with_replacement(range(len(terms)), 2):
        _, _, rows, columns = terms[i].sizes
        left = _gram(matrices[i][0], matrices[j][0], rows).astype(dtype)
        right = _gram(matrices[i][1], matrices[j][1], columns)
        rows = 1 if terms[i].is_lookup or terms[j].is_lookup else rows
        rounding = float(info.eps) * (math.sqrt(rows) + math.sqrt(columns)) / 2
        underflow = float(info.tiny) * (columns * abs(left) + rows * abs(right))
        count = 1 if i == j else 2
        square += count * jnp.sum(left * right)
        error += count * jnp.sum(rounding * abs(left * right) + underflow)
    return square, error


def _measure(grad: LeafGradient, dtype: Any) -> tuple[Any, Any]:
    """One example's squared norm, and its error from cancellation or underflow."""
    if isinstance(grad, list):
        return _measure_terms(grad, dtype)
    values = upcast(grad, dtype)
    underflow = jnp.asarray(values.size, dtype) * jnp.finfo(dtype).tiny
    return jnp.sum((values * values.conj()).real), underflow


def _only(is_kept: jax.Array, values: jax.Array) -> jax.Array:
    return jax.vmap(jnp.where, (0, 0, None))(is_kept, values, 0)


def _add_scaled(total: jax.Array, grad: LeafGradient, scales: jax.Array) -> jax.Array:
    """Adds each example times its scale. At a scale of 0, factors may hold anything."""
    if not isinstance(grad, list):
        scales, grad = scales.astype(total.dtype), grad.astype(total.dtype)
        return total + jnp.tensordot(scales, grad, 1, precision="highest")
    for term in grad:
        right = jax.vmap(jnp.multiply)(term.right.astype(total.dtype), scales)
        left, right = (_only(scales != 0, x) for x in (term.left, right))
        total = term.with_factors(left, right).summed().add_to(total)
    return total


def _for_each(
    is_chosen: jax.Array, step: Callable[[jax.Array, Any], Any], start: Any
) -> Any:
    """Folds `step` over the chosen examples alone.

    It gets each index as an array of one, since a gather from a sharded batch moves one
    example between devices, where a slice would move them all.
    """

    def take_next(carry: Any) -> Any:
        is_left, value = carry
        index = jnp.argmax(is_left, keepdims=True)
        return is_left & (jnp.arange(is_left.size) != index), step(index, value)

    if is_chosen.size == 0:
        return start
    return jax.lax.while_loop(lambda x: x[0].any(), take_next, (is_chosen, start))[1]


def _formed(grad: LeafGradient, total: jax.Array) -> jax.Array:
    value = jnp.zeros_like(total)
    if not isinstance(grad, list):
        return value + grad.astype(total.dtype)
    for term in grad:
        value = term.add_to(value)
    return value


def _clip_one(
    plan: Plan, totals: list[jax.Array], grads: list[LeafGradient], limits: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Forms one example's gradient, and returns it clipped, with each part's norm."""
    arrays = [jnp.atleast_1d(x) for x in map(_formed, grads, totals)]
    clipped: dict[int, jax.Array] = {}
    norms = []
    for part, limit in enumerate(limits):
        members = [i for i, each in enumerate(plan.parts) if each == part]
        values, norm = clip_grad_norm(
            [arrays[i] for i in members],
            limit,
            nonfinite="zero" if plan.nonfinite == "zero" else "propagate",
            specs=[jax.P(plan.shards[i] or None) for i in members],
        )
        clipped |= dict(zip(members, values, strict=True))
        norms.append(norm)
    results = [clipped[i] for i in range(len(arrays))]
    if len(limits) > 1 or plan.nonfinite == "raise":
        results = _unless_nonfinite(plan, arrays, results)
    return list(map(jnp.reshape, results, map(jnp.shape, totals))), jnp.stack(norms)


def _unless_nonfinite(
    plan: Plan, arrays: list[jax.Array], clipped: list[jax.Array]
) -> list[jax.Array]:
    """Lets NaN or inf in any part decide for the whole example."""
    faults = sum(
        _sum_over(axes, (~jnp.isfinite(x).all()).astype(int))
        for x, axes in zip(arrays, plan.shards, strict=True)
    )
    # To raise, only the leaves at fault stay non-finite, so that one can be named.
    fill = {"propagate": jnp.nan, "zero": 0}.get(plan.nonfinite)
    return [
        jnp.where(faults, old if fill is None else fill, new)
        for old, new in zip(arrays, clipped, strict=True)
    ]


def _sum_over(axes: MeshAxes, values: Any) -> Any:
    return jax.lax.psum(values, axes) if axes else values


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def add_clipped(
    plan: Plan,
    totals: list[jax.Array],
    grads: list[LeafGradient],
    weights: jax.Array,
    limits: jax.Array,
) -> tuple[list[jax.Array], jax.Array]:
    """Returns the new sums, and the norms with a row for each example.

    Args:
        plan: The part and the shards of each leaf.
        totals: The sum so far for each leaf, in float32 or wider.
        grads: The gradients for each leaf, with the examples on the first axis.
        weights: One for each example, in the dtype of the norms.
        limits: The largest norm of each part, in that dtype too.
    """
    dtype, tiny = weights.dtype, jnp.finfo(weights.dtype).tiny
    measured = [(jnp.zeros_like(weights),) * 2] * len(limits)
    for grad, part, axes in zip(grads, plan.parts, plan.shards, strict=True):
        own = jax.vmap(lambda x: _measure(x, dtype), axis_size=weights.size)(grad)
        measured[part] = jax.tree.map(jnp.add, measured[part], _sum_over(axes, own))
    squares, errors = (jnp.stack(x, axis=1) for x in zip(*measured, strict=True))
    squares = abs(squares)  # Cancellation can leave a negative rounding error.
    # Clipping by the upper bound keeps rounding from letting an example over the limit.
    bounds = jnp.maximum(jnp.sqrt(squares + errors), tiny)
    factors = jnp.minimum(limits[None], bounds) / bounds
    is_trusted = jnp.all(
        jnp.isfinite(bounds)
        & (errors <= _RELATIVE_ERROR * squares + _ABSOLUTE_ERROR)
        & ((factors >= tiny) | (limits[None] == 0)),
        axis=1,
    )
    scales = [jnp.where(is_trusted, weights * factor, 0) for factor in factors.T]

    def add_alone(index: jax.Array, carry: Any) -> Any:
        totals, norms = carry
        example, weight = jax.tree.map(lambda x: x[index][0], (grads, weights))
        clipped, norm = _clip_one(plan, totals, example, limits)
        totals = [a + weight * b for a, b in zip(totals, clipped, strict=True)]
        return totals, norms.at[index].set(norm[None])

    def erase(index: jax.Array, arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.at[index].set(0), arrays)

    # Factors are small enough to mask. A masked copy of the arrays could double the
    # memory, so they come last, once their non-finite examples are erased in place.
    arrays = {i: grad for i, grad in enumerate(grads) if not isinstance(grad, list)}
    totals = [
        total if i in arrays else _add_scaled(total, grads[i], scales[plan.parts[i]])
        for i, total in enumerate(totals)
    ]
    is_alone = ~is_trusted & (weights != 0)
    totals, norms = _for_each(is_alone, add_alone, (totals, jnp.sqrt(squares)))
    for i, array in _for_each(~jnp.isfinite(norms).all(1), erase, arrays).items():
        totals[i] = _add_scaled(totals[i], array, scales[plan.parts[i]])
    return totals, norms


@add_clipped.defjvp
def _add_clipped_jvp(plan: Plan, primals: Any, tangents: Any) -> Any:
    """Forms every example's gradient, since a `while_loop` cannot be transposed."""

    def plainly(totals: Any, grads: Any, weights: jax.Array, limits: jax.Array) -> Any:
        clip = functools.partial(_clip_one, plan, totals, limits=limits)
        clipped, norms = jax.vmap(clip, axis_size=weights.size)(grads)
        is_kept = (weights != 0) | jnp.isfinite(norms).all(1)
        pairs = zip(totals, clipped, strict=True)
        return [_add_scaled(a, _only(is_kept, b), weights) for a, b in pairs], norms

    return jax.jvp(plainly, primals, tangents)
