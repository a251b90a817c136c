"""Reads the layers of a Flax Linen model, by tracing its `init`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from optax_clip._tree._flat import Axes, Shape, flatten, join
from optax_clip._tree._leaves import without
from optax_clip._units._dimensions import (
    Dimensions,
    Parameter,
    around,
    by_rank,
    einsum_layout,
    fits,
    is_ambiguous_in_flax,
    over,
    per,
    reduced_axes,
)

_NORMS = (nn.BatchNorm, nn.GroupNorm, nn.InstanceNorm, nn.LayerNorm, nn.RMSNorm)
_NOTE = ":optax_clip"

# Keeps traces that hold notes apart from the user's own in the caches of `nn.jit`.
_own_traces = jax.make_user_context()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Note(nn.meta.AxisMetadata):
    """Lies beside a parameter, where `nn.scan` and `nn.vmap` tell it of their axes.

    It has no leaves, so the model computes what it would without it.
    """

    layer: str
    shape: Shape
    layout: Dimensions | None
    stack: Axes = ()

    def unbox(self) -> None:
        return None

    def replace_boxed(self, val: Any) -> "_Note":
        return self

    def add_axis(self, index: int, params: Any) -> "_Note":
        index %= len(self.shape) + len(self.stack) + 1
        moved = (axis + (axis >= index) for axis in self.stack)
        return dataclasses.replace(self, stack=tuple(sorted([index, *moved])))

    def remove_axis(self, index: int, params: Any) -> "_Note":
        index %= len(self.shape) + len(self.stack) or 1
        stack = tuple(axis - (axis > index) for axis in self.stack if axis != index)
        return dataclasses.replace(self, stack=stack)


def _as_tuple(value: Any) -> tuple[int, ...]:
    return tuple(np.atleast_1d(value).tolist())


def _kernel_layout(layer: Any, shape: Shape, equation: str | None) -> Dimensions | None:
    match layer:
        case nn.DenseGeneral():
            batch = per(*shape[: len(_as_tuple(layer.batch_dims))])
            inputs = over(*[None] * len(_as_tuple(layer.axis)))
            return batch + inputs + per(*_as_tuple(layer.features))
        case nn.Einsum() if equation := layer.einsum_str or equation:
            return einsum_layout(equation, tuple(layer.shape))
        case nn.ConvLocal():
            return per(*shape[:-2]) + over(None) + per(layer.features)
        case nn.ConvTranspose(transpose_kernel=True):
            return (
                over(*_as_tuple(layer.kernel_size)) + per(layer.features) + over(None)
            )
        case nn.Conv() | nn.ConvTranspose():
            return over(*_as_tuple(layer.kernel_size), None) + per(layer.features)
        case nn.Dense() | nn.Module(parent=nn.OptimizedLSTMCell(), features=int()):
            return over(None) + per(layer.features)
    return None


def _layout(
    layer: Any, name: str, shape: Shape, equation: str | None
) -> Dimensions | None:
    kernel = _kernel_layout(layer, shape, equation)
    match name.rpartition("/")[2]:
        case "kernel":
            return kernel
        case "embedding" if isinstance(layer, nn.Embed):
            return per(layer.num_embeddings) + over(layer.features)
        case "bias" if kernel is not None:
            return over(*shape)
        case "scale" | "bias" if isinstance(layer, (*_NORMS, nn.WeightNorm)):
            return over(*shape)
        case "negative_slope" if isinstance(layer, nn.PReLU):
            return over(*shape)
    return None


def _take_notes(
    init: Callable[[], Any], *, in_params: bool
) -> tuple[Any, dict[str, _Note]]:
    """Runs `init`, and notes which layer makes each parameter."""
    notes: dict[str, _Note] = {}

    def watch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result, layer = method(*args, **kwargs), context.module
        if layer.scope is None or not layer.is_mutable_collection("params"):
            return result
        # An `nn.Einsum` may get its equation only when it is called.
        strings = (x for x in (*args, *kwargs.values()) if isinstance(x, str))
        equation = next((x for x in strings if "->" in x), None)
        params = dict(layer.variables.get("params", {}))
        for name, value in params.items():
            if name + _NOTE in params or isinstance(value, Mapping):
                continue
            if len(leaves := jax.tree.leaves(value)) == 1:
                shape = np.shape(leaves[0])
                layout = _layout(layer, name, shape, equation)
                note = _Note(type(layer).__name__, shape, layout)
                if in_params:
                    layer.put_variable("params", name + _NOTE, note)
                else:
                    notes.setdefault(join((*layer.path, name)), note)
        return result

    with _own_traces(object()), nn.intercept_methods(watch):
        params = init()
    for keys, node in jax.tree.leaves_with_path(
        params, is_leaf=lambda node: isinstance(node, _Note)
    ):
        if isinstance(node, _Note):
            path = jax.tree_util.keystr(keys, simple=True, separator="/")
            notes[path.removesuffix(_NOTE)] = node
    return params, notes


def _parameter(shape: Shape, note: _Note) -> Parameter:
    own = without(shape, note.stack)
    if own != note.shape:  # Changed on its way out, as by `nn.map_variables`.
        return Parameter(shape, note.layer, is_doubtful=True)
    if note.layout is not None and fits(note.layout, own):
        axes = reduced_axes(note.layout, note.stack)
        return Parameter(shape, note.layer, axes, stack=note.stack)
    is_doubtful = note.layout is not None or is_ambiguous_in_flax(own)
    guess = around(note.stack, by_rank(own), len(shape)) if note.stack else None
    return Parameter(shape, note.layer, guess, is_doubtful, note.stack)


def read(model: Any, args: Any, kwargs: Any) -> dict[str, Parameter]:
    # Only arrays are traced, since flags such as `train` steer Python's control flow.
    inputs = flatten((args, kwargs))
    arrays = {
        position: value
        for position, value in enumerate(inputs.values)
        if isinstance(value, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
    }

    def init(arrays: dict[int, Any]) -> Any:
        args, kwargs = inputs.rebuild(arrays)
        return model.init(jax.random.key(0), *args, **kwargs).get("params", {})

    def trace() -> Any:
        return jax.eval_shape(init, arrays)

    try:
        params, notes = _take_notes(trace, in_params=True)
    except Exception:
        # Code that walks its own parameters may trip over a note. Kept aside, notes
        # learn of no stacks, which then get a warning. The model's own errors recur.
        params, notes = _take_notes(trace, in_params=False)

    found, flat = {}, flatten(params)
    for path, leaf in zip(flat.paths, flat.values, strict=True):
        if hasattr(leaf, "shape"):
            unknown = _Note(type(model).__name__, leaf.shape, None)
            found[path] = _parameter(leaf.shape, notes.get(path, unknown))
    return found
