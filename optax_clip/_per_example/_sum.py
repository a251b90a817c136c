"""Clips the examples of one micro-batch, and adds them to a running sum.

Nearly all examples are measured and summed together, in plain arithmetic. One whose
norm cannot be trusted, because it overflows, cancels or is not finite, is left out of
that. Its gradient is then formed on its own, and goes through `clip_grad_norm`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip._arguments import Nonfinite
from optax_clip._clippers._norm import clip_grad_norm
from optax_clip._per_example._products import Product, squared_norm
from optax_clip._tree._leaves import upcast
from optax_clip._tree._shards import MeshAxes

Gradient = jax.Array | list[Product]
"""The gradient of one leaf: an array, or the terms that add up to it."""

# A squared norm is trusted if its error is below this share of it, or next to nothing.
_RELATIVE_ERROR = 2.0**-12
_ABSOLUTE_ERROR = 2.0**-90


def _measure(grad: Gradient, dtype: Any) -> tuple[Any, Any]:
    """One example's squared norm, and how far cancellation may have put it off."""
    if isinstance(grad, list):
        return squared_norm(grad, dtype)
    values = upcast(grad, dtype)
    return jnp.sum((values * values.conj()).real), 0.0


def _only(is_kept: jax.Array, values: jax.Array) -> jax.Array:
    return jax.vmap(jnp.where, (0, 0, None))(is_kept, values, 0)


def _add_scaled(total: jax.Array, grad: Gradient, scales: jax.Array) -> jax.Array:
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


def _clip_one(
    shards: tuple[MeshAxes, ...],
    nonfinite: Nonfinite,
    totals: list[jax.Array],
    grads: list[Gradient],
    limit: jax.Array,
) -> tuple[list[jax.Array], jax.Array]:
    """Forms one example's gradient, and returns it clipped, with its norm."""
    dense = []
    for total, grad in zip(totals, grads, strict=True):
        value = jnp.zeros_like(total)
        if isinstance(grad, list):
            for term in grad:
                value = term.add_to(value)
        else:
            value += grad.astype(total.dtype)
        dense.append(jnp.atleast_1d(value))
    clipped, norm = clip_grad_norm(
        dense,
        limit,
        nonfinite="zero" if nonfinite == "zero" else "propagate",
        specs=[jax.P(axes or None) for axes in shards],
    )
    if nonfinite == "raise":
        # Only the leaves at fault stay non-finite, so that the caller can name one.
        clipped = [
            jnp.where(jnp.isnan(new) & ~jnp.isfinite(norm), old, new)
            for old, new in zip(dense, clipped, strict=True)
        ]
    return list(map(jnp.reshape, clipped, map(jnp.shape, totals))), norm


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def add_clipped(
    shards: tuple[MeshAxes, ...],
    nonfinite: Nonfinite,
    totals: list[jax.Array],
    grads: list[Gradient],
    weights: jax.Array,
    limit: jax.Array,
) -> tuple[list[jax.Array], jax.Array]:
    """Returns the new sums, and each example's norm.

    Args:
        shards: For each leaf, the manual axes along which devices hold parts of it.
        nonfinite: What becomes of an example that holds NaN or inf.
        totals: The sum so far for each leaf, in float32 or wider.
        grads: The gradients for each leaf, with the examples on the first axis.
        weights: One for each example, in the dtype of the norms.
        limit: The largest norm, in that dtype too.
    """
    dtype, tiny = weights.dtype, jnp.finfo(weights.dtype).tiny
    squares = errors = jnp.zeros_like(weights)
    for grad, axes in zip(grads, shards, strict=True):
        part = jax.vmap(lambda x: _measure(x, dtype), axis_size=weights.size)(grad)
        square, error = jax.lax.psum(part, axes) if axes else part
        squares, errors = squares + square, errors + error
    squares = abs(squares)  # Cancellation can leave a negative rounding error.
    # Clipping by the upper bound keeps rounding from letting an example over the limit.
    bounds = jnp.maximum(jnp.sqrt(squares + errors), tiny)
    factors = jnp.minimum(limit, bounds) / bounds
    is_trusted = (
        jnp.isfinite(bounds)
        & (errors <= _RELATIVE_ERROR * squares + _ABSOLUTE_ERROR)
        & ((factors >= tiny) | (limit == 0))
    )
    scales = jnp.where(is_trusted, weights * factors, 0)

    def add_alone(index: jax.Array, carry: Any) -> Any:
        totals, norms = carry
        example, weight = jax.tree.map(lambda x: x[index][0], (grads, weights))
        clipped, norm = _clip_one(shards, nonfinite, totals, example, limit)
        totals = [a + weight * b for a, b in zip(totals, clipped, strict=True)]
        return totals, norms.at[index].set(norm)

    def erase(index: jax.Array, arrays: Any) -> Any:
        return jax.tree.map(lambda x: x.at[index].set(0), arrays)

    # Factors are small enough to mask. A masked copy of the arrays could double the
    # memory, so they come last, once their non-finite examples are erased in place.
    arrays = {i: grad for i, grad in enumerate(grads) if not isinstance(grad, list)}
    totals = [
        total if i in arrays else _add_scaled(total, grads[i], scales)
        for i, total in enumerate(totals)
    ]
    is_alone = ~is_trusted & (weights != 0)
    totals, norms = _for_each(is_alone, add_alone, (totals, jnp.sqrt(squares)))
    for i, array in _for_each(~jnp.isfinite(norms), erase, arrays).items():
        totals[i] = _add_scaled(totals[i], array, scales)
    return totals, norms


@add_clipped.defjvp
def _add_clipped_jvp(
    shards: tuple[MeshAxes, ...], nonfinite: Nonfinite, primals: Any, tangents: Any
) -> Any:
    """Forms every example's gradient, since a `while_loop` cannot be transposed."""

    def plainly(totals: Any, grads: Any, weights: jax.Array, limit: jax.Array) -> Any:
        clip = functools.partial(_clip_one, shards, nonfinite, totals, limit=limit)
        clipped, norms = jax.vmap(clip, axis_size=weights.size)(grads)
        is_kept = (weights != 0) | jnp.isfinite(norms)
        pairs = zip(totals, clipped, strict=True)
        return [_add_scaled(a, _only(is_kept, b), weights) for a, b in pairs], norms

    return jax.jvp(plainly, primals, tangents)
