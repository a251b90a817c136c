"""Measures one example's gradient, and estimates the error of that measurement."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from optax_clip._norms._sums import sum_all
from optax_clip._per_example._matmul import SPLIT_ERROR, gram
from optax_clip._per_example._products import LeafGradient, Product
from optax_clip._tree._leaves import upcast


class Measurement(NamedTuple):
    """What is known of a leaf's gradient. Each field adds up over leaves."""

    square: jax.Array
    """The squared norm."""
    error: jax.Array
    """How far the squared norm of what is added to the sum may be above `square`."""
    underflow: jax.Array
    """How far the scaled gradient may move if a scaled factor underflows."""


def measure(grad: LeafGradient, dtype: DTypeLike) -> Measurement:
    if isinstance(grad, list):
        return _measure_terms(grad, dtype)
    values = upcast(grad, jnp.dtype(dtype))
    error = jnp.asarray(values.size, dtype) * jnp.finfo(dtype).tiny
    return Measurement(sum_all((values * values.conj()).real), error, 0 * error)


def _measure_terms(terms: Sequence[Product], dtype: DTypeLike) -> Measurement:
    """The squared norm is the inner product of the two Gram matrices of the tokens.

    Tokens can cancel, so the error is relative to the summands, and not to their sum.
    """
    tiny = float(jnp.finfo(dtype).tiny)
    square = error = underflow = split_errors = jnp.zeros((), dtype)
    matrices = [term.matrices() for term in terms]
    for i, j in itertools.combinations_with_replacement(range(len(terms)), 2):
        _, _, rows, columns = terms[i].sizes
        left, left_error = _left_gram(matrices[i][0], matrices[j][0], rows, dtype)
        right, right_error = gram(matrices[i][1], matrices[j][1], dtype)
        rows = 1 if terms[i].is_lookup or terms[j].is_lookup else rows
        rounding = (left_error + right_error) * abs(left * right)
        flushed = tiny * (columns * abs(left) + rows * abs(right))
        count = 1 if i == j else 2
        square += count * sum_all(left * right)
        error += count * jnp.sum(rounding + flushed)
        if i == j and terms[i].is_split(dtype):
            # Each token's outer product is off by at most `SPLIT_ERROR` of its norm.
            lefts, rights = (jnp.sqrt(x.diagonal(0, 1, 2)) for x in (left, right))
            split_errors += SPLIT_ERROR * jnp.sum(lefts * rights, axis=1)
            underflow += tiny * math.sqrt(columns) * jnp.sum(lefts)
    # The triangle inequality holds within a layer, and layers are orthogonal.
    shift = jnp.sqrt(jnp.sum(split_errors**2))
    error += shift * (2 * jnp.sqrt(abs(square) + error) + shift)
    return Measurement(square, error, underflow)


def _left_gram(
    a: jax.Array, b: jax.Array, rows: int, dtype: DTypeLike
) -> tuple[jax.Array, float]:
    """As `gram`, but a factor of rank 2 holds indices that stand for one-hot rows."""
    if a.ndim == b.ndim == 3:
        return gram(a, b, dtype)
    if a.ndim == b.ndim:
        exact = (a[:, :, None] == b[:, None, :]) & (b[:, None, :] < rows)
    elif b.ndim == 2:
        exact = jnp.take_along_axis(a, b[:, None, :], axis=2, fill_value=0)
    else:
        exact = jnp.take_along_axis(b, a[:, None, :], axis=2, fill_value=0).mT
    return exact.astype(dtype), float(jnp.finfo(dtype).eps) / 2
