"""Keeps the examples of a sharded batch apart until each has been clipped."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip import _compat
from optax_clip._per_example._jaxpr import collective_axes
from optax_clip._tree._flat import PyTree, flatten, without_reduced
from optax_clip._tree._shards import (
    MeshAxes,
    check_reduced,
    manual_axes,
    union,
    varying_axes,
)


def without_marks(tree: PyTree) -> PyTree:
    """Takes `reduced` off every sharding, and refuses a leaf that is unreduced."""
    flat = flatten(tree)
    for path, value in zip(flat.paths, flat.values, strict=True):
        if isinstance(value, jax.Array):
            check_reduced(path, value)
    return jax.tree.map(without_reduced, tree)


def example_axes(
    loss: Callable[..., Any], params: PyTree, batch: PyTree, weights: jax.Array
) -> MeshAxes:
    """The manual axes along which devices hold different examples."""
    if not manual_axes():
        return ()
    losses = jax.vmap(lambda example: loss(params, example)[0])
    (aval,) = jax.make_jaxpr(losses)(batch).out_avals
    return union([_compat.varying(aval), varying_axes(weights)])


def shard_axes(param: jax.Array, examples: MeshAxes) -> MeshAxes:
    """The manual axes along which devices hold parts of one example's gradient."""
    return tuple(axis for axis in varying_axes(param) if axis not in examples)


def make_varying(tree: PyTree, axes: MeshAxes) -> PyTree:
    """The gradient of a varying weight is this device's own, and not yet a sum."""

    def cast(value: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in axes if axis not in varying_axes(value))
        return _compat.cast_to_varying(value, missing) if missing else value

    return jax.tree.map(cast, tree)


def sum_like(total: jax.Array, param: jax.Array) -> jax.Array:
    """Takes the sum over devices that `make_varying` has put off, and rounds it."""
    axes = tuple(a for a in varying_axes(total) if a not in varying_axes(param))
    return (jax.lax.psum(total, axes) if axes else total).astype(param.dtype)


def check_examples_stay_apart(
    loss: Callable[..., Any], params: PyTree, batch: PyTree, examples: MeshAxes
) -> None:
    """Refuses a backward pass that would move parts of an unclipped gradient."""
    if not (manual := manual_axes()):
        return
    # Without `check_vma`, no type tells shards of weights from shards of the batch.
    untyped = {*manual} - {*varying_axes(make_varying(jnp.zeros(()), manual))}

    def check(params: PyTree, example: PyTree) -> None:
        value, pull_back = jax.vjp(lambda params: loss(params, example)[0], params)
        used = collective_axes(jax.make_jaxpr(pull_back)(value))
        if mixed := union([used & {*examples, *untyped}]):
            raise ValueError(
                "The gradient of `loss_fn` passes between devices along the axis "
                f"{mixed[0]!r}, which would mix their examples or split an example's "
                "norm. Gather sharded weights before the call and scatter `grads` "
                "after it, or use `jit` with sharded arrays. Weights that are split "
                "over another axis than the batch need `shard_map` with `check_vma`."
            )

    jax.make_jaxpr(jax.vmap(check, (None, 0)))(params, batch)


def auto_sharded(
    run: Callable[..., Any],
    gradient: Callable[..., Any],
    params: PyTree,
    batch: PyTree,
    *rest: jax.Array,
) -> Any:
    """Calls `run(gradient, params, batch, *rest)` for the sums and the info.

    Explicit axes would need a sharding for every reshape and sum over examples. So they
    are left to the compiler, except within `gradient`, which runs the user's code.
    """
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, (params, batch, rest))
    meshes = [x.mesh for x in jax.tree.leaves(shardings) if x.mesh.explicit_axes]
    if not meshes:
        return run(gradient, params, batch, *rest)
    mesh, axes = meshes[0], meshes[0].explicit_axes
    of_params, of_batch, _ = jax.tree.map(lambda x: x.spec, shardings)
    of_example = jax.tree.map(lambda spec: jax.P(*spec[1:]), of_batch)
    of_info = jax.P(jax.tree.leaves(of_batch)[0][0])
    explicit = jax.sharding.explicit_axes(
        gradient, axes=axes, in_sharding=(of_params, of_example)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *args: run(explicit, *args),
            axes=axes,
            out_sharding=(jax.tree.leaves(of_params), of_info),
        )(params, batch, *rest)
