"""The sum of per-example gradients, each clipped, without holding them all."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._arguments import (
    Nonfinite,
    Scalar,
    as_limit,
    check_choice,
    check_limit,
    is_integer,
)
from optax_clip._clippers._norm import clip_grad_norm
from optax_clip._per_example import _devices
from optax_clip._per_example._jaxpr import Known, evaluate
from optax_clip._per_example._products import cheaper_form
from optax_clip._per_example._sum import Gradient, add_clipped
from optax_clip._tree._flat import PyTree, flatten, quote
from optax_clip._tree._leaves import sum_dtype, upcast


class ExampleInfo(NamedTuple):
    """What `clipped_grad` saw of each example, with the examples on the first axis.

    Attributes:
        norms: The L2 norm of each gradient, before it was clipped and weighted.
        losses: The value of each loss.
        aux: The second result of the loss function, or `None` without `has_aux`.
    """

    norms: jax.Array
    losses: jax.Array
    aux: PyTree


def clipped_grad(
    loss_fn: Callable[..., Any],
    max_norm: Scalar | None,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
    nonfinite: Nonfinite = "propagate",
) -> Callable[..., tuple[PyTree, ExampleInfo]]:
    """Differentiates each example's loss, clips each gradient, and sums them.

    The result is that of `jax.grad` on one example at a time, for any function that
    `jit` and `vmap` accept. Where it is cheaper, the gradients of dense layers and
    embeddings are never formed per example. It adds no noise and makes no claim of
    privacy.

    Args:
        loss_fn: `loss_fn(params, example, *args)` is the scalar loss of one example.
        max_norm: The largest L2 norm of one example's gradient. `None` only measures.
        microbatch_size: How many examples to work on at once, which bounds the memory.
            It need not divide the batch. `None` means all of them.
        has_aux: Whether `loss_fn` returns a pair of the loss and a tree of arrays.
        nonfinite: What an example whose gradient holds NaN or inf does. `"propagate"`
            makes the whole sum NaN, `"zero"` leaves the example out, and `"raise"`
            raises a `RuntimeError` that names the leaf.

    Returns:
        A function `f(params, batch, *args, weights=None)`, to be called under `jit`.
        Every leaf of `batch`, random keys included, has the examples on its first axis,
        and `args` are shared by all examples. `weights` has one number per example, by
        default 1. An example of weight 0 is padding, and may hold anything.

        `f` returns `(grads, info)`. `grads` is the sum of each weight times its
        example's clipped gradient, and `info` has `norms`, `losses` and `aux` for each
        example. Inside `shard_map`, `grads` is summed over the devices over which
        `jax.grad` would sum it, after clipping.

    Examples:
        >>> f = oc.clipped_grad(lambda w, x: w @ x, 2.5)
        >>> grads, info = f(jnp.zeros(2), jnp.array([[3.0, 4.0], [1.0, 0.0]]))
        >>> grads, info.norms
        (Array([2.5, 2. ], dtype=float32), Array([5., 1.], dtype=float32))
    """
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function; got {loss_fn!r}.")
    check_limit("max_norm", max_norm, schedule=False)
    check_choice("has_aux", has_aux, (False, True))
    check_choice("nonfinite", nonfinite, get_args(Nonfinite))
    if microbatch_size is not None and not (
        is_integer(microbatch_size) and microbatch_size > 0
    ):
        raise ValueError(
            "`microbatch_size` must be a positive integer or `None`; "
            f"got {microbatch_size!r}."
        )

    def clipped(
        params: PyTree, batch: PyTree, *args: Any, weights: Any = None
    ) -> tuple[PyTree, ExampleInfo]:
        def loss(params: PyTree, example: PyTree) -> tuple[jax.Array, PyTree]:
            return _checked_loss(loss_fn(params, example, *args), has_aux)

        params, batch = _devices.without_marks(params), _devices.without_marks(batch)
        dtype = sum_dtype(jax.tree.leaves(params))
        weights = _checked_weights(weights, _batch_size(batch), dtype)
        run = functools.partial(_sum_batch, loss, microbatch_size, nonfinite)
        # Only `jit` drops the gradients that were traced but need not be formed.
        grads, info = jax.jit(run)(params, batch, weights, as_limit(max_norm, dtype))
        if nonfinite == "raise":
            grads, _ = clip_grad_norm(grads, None, norm=0.0, nonfinite="raise")
        return grads, info

    return clipped


def example_gradient(
    loss: Callable[..., Any], params: PyTree, example: PyTree
) -> tuple[list[Gradient], Any]:
    """Each leaf's gradient in its cheaper form, and the `(loss, aux)` of `loss`."""
    differentiated = jax.value_and_grad(loss, has_aux=True)
    jaxpr, shapes = jax.make_jaxpr(differentiated, return_shape=True)(params, example)
    results = evaluate(jaxpr, list(map(Known, jax.tree.leaves((params, example)))))
    count = len(jax.tree.leaves(shapes[0]))
    values = [result.value for result in results[:count]]
    grads = [cheaper_form(*result) for result in results[count:]]
    return grads, jax.tree.unflatten(jax.tree.structure(shapes[0]), values)


def _sum_batch(
    loss: Callable[..., Any],
    microbatch_size: int | None,
    nonfinite: Nonfinite,
    params: PyTree,
    batch: PyTree,
    weights: jax.Array,
    limit: jax.Array,
) -> tuple[PyTree, ExampleInfo]:
    axes = _devices.example_axes(loss, params, batch, weights)
    originals, structure = jax.tree.flatten(params)
    shards = tuple(_devices.shard_axes(x, axes) for x in originals)
    params, weights = _devices.make_varying((params, weights), axes)
    _devices.check_examples_stay_apart(loss, params, batch, axes)

    def run(gradient: Any, params: Any, batch: Any, weights: Any, limit: Any) -> Any:
        def step(sums: list[jax.Array], microbatch: Any) -> tuple[Any, ExampleInfo]:
            examples, weights = microbatch
            grads, rest = jax.vmap(gradient, (None, 0))(params, examples)
            sums, norms = add_clipped(shards, nonfinite, sums, grads, weights, limit)
            return sums, ExampleInfo(norms, *rest)

        zeros = [
            upcast(jnp.zeros_like(x), limit.dtype) for x in jax.tree.leaves(params)
        ]
        return _over_microbatches(step, zeros, batch, weights, microbatch_size)

    gradient = functools.partial(example_gradient, loss)
    sums, info = _devices.auto_sharded(run, gradient, params, batch, weights, limit)
    return jax.tree.unflatten(structure, map(_devices.sum_like, sums, originals)), info


def _over_microbatches(
    step: Callable[..., Any],
    start: Any,
    batch: PyTree,
    weights: jax.Array,
    size: int | None,
) -> tuple[Any, Any]:
    """Scans `step` over `size` examples at a time, and joins what it says of each."""
    count = weights.size
    if size is None or (not jax.export.is_symbolic_dim(count) and size >= count):
        return step(start, (batch, weights))
    steps = -(-count // size)
    if (padding := steps * size - count) != 0:
        weights = jnp.pad(weights, (0, padding))
        batch = jax.tree.map(
            lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], padding, axis=0)]), batch
        )

    # A micro-batch takes every n-th example, to span the devices of a sharded batch.
    def split(x: jax.Array) -> jax.Array:
        return x.reshape(size, steps, *x.shape[1:]).swapaxes(0, 1)

    def join(x: jax.Array) -> jax.Array:
        return x.swapaxes(0, 1).reshape(size * steps, *x.shape[2:])[:count]

    total, outputs = jax.lax.scan(step, start, jax.tree.map(split, (batch, weights)))
    return total, jax.tree.map(join, outputs)


def _checked_loss(result: Any, has_aux: bool) -> tuple[Any, PyTree]:
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError("With `has_aux=True`, `loss_fn` must return `(loss, aux)`.")
    loss, aux = result if has_aux else (result, None)
    if not isinstance(loss, (jax.Array, np.ndarray, np.generic, float)):
        hint = (
            " For `(loss, aux)`, pass `has_aux=True`."
            if is_pair and not has_aux
            else ""
        )
        raise TypeError(
            f"`loss_fn` must return a scalar loss; got a {type(loss).__name__}.{hint}"
        )
    if np.shape(loss):
        raise ValueError(
            "`loss_fn` must return the scalar loss of one example; "
            f"got an array of shape {np.shape(loss)}."
        )
    return loss, aux


def _batch_size(batch: PyTree) -> int:
    flat = flatten(batch)
    shapes = {
        path: np.shape(value)
        for path, value in zip(flat.paths, flat.values, strict=True)
        if value is not None
    }
    if not shapes:
        raise ValueError("`batch` holds no arrays.")
    first = next(iter(shapes))
    for path, shape in shapes.items():
        if not shape:
            raise ValueError(
                f"The leaf of `batch` at {quote(path)} has no axis of examples. Pass "
                "what all examples share as a further argument, and split a random "
                "key into one for each example."
            )
        if shape[0] != shapes[first][0]:
            raise ValueError(
                "Every leaf of `batch` needs the same batch size on its first axis, "
                f"but the leaf at {quote(path)} has shape {shape}, and that at "
                f"{quote(first)} has {shapes[first]}."
            )
    return shapes[first][0]


def _checked_weights(weights: Any, count: int, dtype: Any) -> jax.Array:
    if weights is None:
        return jnp.ones(count, dtype)
    array = weights if isinstance(weights, jax.Array) else np.asarray(weights)
    kinds = (jnp.bool, jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise TypeError(
            f"`weights` must be real numbers or booleans; got {array.dtype}."
        )
    if array.shape != (count,):
        raise ValueError(
            f"`weights` must have shape ({count},), with one number for each example; "
            f"got {array.shape}."
        )
    with jax.ensure_compile_time_eval():
        if not (isinstance(array, jax.core.Tracer) or jnp.isfinite(array).all()):
            raise ValueError("`weights` must be finite, but it holds NaN or inf.")
    return jnp.asarray(array, dtype)
