"""Finds the matrix products in a gradient, so that it need not be materialised.

A dense layer's gradient is `inputs.T @ cotangents`, summed over tokens. An embedding's
is the same, with inputs that are one-hot. Such a `Product` is a term of the gradient,
and its two arrays are its factors.

The jaxpr interpreter computes every value as usual, and also tracks the value's terms
where it can. The caller uses either the value or its terms, and dead-code elimination
drops the other. An unknown primitive is therefore safe: its results just have no terms.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optax_clip import _compat
from optax_clip._jaxprs import interpret
from optax_clip._per_example._matmul import matmul, uses_tensor_cores
from optax_clip._tree._flat import Axes, PyTree, Shape
from optax_clip._tree._shards import union, varying_axes

# Storing a value and reading it twice takes about as long as this many multiplications.
_PRODUCTS_PER_STORED_VALUE = 64

# The primitives that we track, each with its parameters in all supported JAX versions.
_SCATTER = (
    "dimension_numbers mode indices_are_sorted unique_indices update_jaxpr "
    "update_consts out_sharding"
)
_RESHAPES = {
    "broadcast_in_dim": "shape broadcast_dimensions sharding",
    "convert_element_type": "new_dtype weak_type sharding",
    "copy": "",
    "name": "name",
    "pvary": "axes axis_index_groups",
    "reduce_sum": "axes out_sharding",
    "reshape": "new_sizes dimensions sharding",
    "reshard": "dst_sharding concrete_mesh reduction_order",
    "sharding_constraint": "sharding layout context_mesh unconstrained_dims",
    "squeeze": "dimensions",
}
_PARAMETERS = _RESHAPES | {
    "add": "",
    "add_any": "",
    "dot_general": "dimension_numbers precision preferred_element_type out_sharding",
    "dynamic_update_slice": "",
    "jit": "jaxpr name inline keep_unused donated_invars compiler_options_kvs ctx_mesh "
    "in_shardings out_shardings in_layouts out_layouts",
    "remat2": "jaxpr prevent_cse differentiated policy",
    "scan": "jaxpr length reverse unroll num_consts num_carry ft_in ft_out linear "
    "_split_transpose",
    "scatter": _SCATTER,
    "scatter-add": _SCATTER,
    "transpose": "permutation",
}
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_SCATTER_MODES = ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["left", "right"],
    meta_fields=["left_axes", "right_axes", "shape"],
)
@dataclasses.dataclass(frozen=True)
class Product:
    """A lazy `einsum` of two arrays.

    `left_axes` and `right_axes` label the factors' axes. A label of 0 or more is an
    axis of the result, and a negative label is contracted. An integer `left` stands for
    its one-hot form, along the axis of the result that neither factor has. An index
    that is out of range adds nothing.

    `shape` is the shape of the result before any later reshape.
    """

    left: jax.Array
    right: jax.Array
    left_axes: Axes
    right_axes: Axes
    shape: Shape

    @property
    def is_lookup(self) -> bool:
        return jnp.issubdtype(self.left.dtype, jnp.integer)

    @property
    def roles(self) -> tuple[Axes, Axes, Axes]:
        """The axes of the result in both factors (layers), in `left` and in `right`."""
        rows = tuple(a for a in range(len(self.shape)) if a not in self.right_axes)
        others = sorted(axis for axis in self.right_axes if axis >= 0)
        layers = tuple(axis for axis in others if axis in self.left_axes)
        return layers, rows, tuple(axis for axis in others if axis not in layers)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The numbers of tokens, layers, rows and columns."""
        lengths = zip(self.right.shape, self.right_axes, strict=True)
        tokens = math.prod(length for length, axis in lengths if axis < 0)
        return tokens, *(math.prod(self.shape[a] for a in x) for x in self.roles)

    @property
    def layout(self) -> tuple[tuple[int, int], ...]:
        """The role and size of each run of axes. A reshape leaves these unchanged."""
        role = {axis: i for i, axes in enumerate(self.roles) for axis in axes}
        axes = (axis for axis, length in enumerate(self.shape) if length != 1)
        runs = itertools.groupby(axes, role.__getitem__)
        return tuple((i, math.prod(self.shape[a] for a in run)) for i, run in runs)

    def is_split(self, dtype: Any) -> bool:
        """Whether `right`, once scaled, is split in two for bfloat16 products."""
        return uses_tensor_cores(self.left, self.right, dtype)

    def with_factors(self, left: jax.Array, right: jax.Array) -> "Product":
        return dataclasses.replace(self, left=left, right=right)

    def rows_first(self) -> "Product":
        """The same product, with the earlier axes of the result on the left."""
        _, rows, columns = self.roles
        if self.is_lookup or rows < columns:
            return self
        return Product(
            self.right, self.left, self.right_axes, self.left_axes, self.shape
        )

    def transposed(self, order: Sequence[int]) -> "Product":
        left, right = (
            tuple(order.index(axis) if axis >= 0 else axis for axis in axes)
            for axes in (self.left_axes, self.right_axes)
        )
        shape = tuple(self.shape[axis] for axis in order)
        return Product(self.left, self.right, left, right, shape)

    def stacked(self) -> "Product":
        """Makes the leading axis that `scan` or `vmap` added an axis of the result."""
        left, right = (
            (0, *(axis + (axis >= 0) for axis in axes))
            for axes in (self.left_axes, self.right_axes)
        )
        shape = (len(self.left), *self.shape)
        return Product(self.left, self.right, left, right, shape)

    def summed(self) -> "Product":
        """Contracts the leading axis that `scan` or `vmap` added to the factors."""
        new = min((0, *self.left_axes)) - 1
        left, right = (new, *self.left_axes), (new, *self.right_axes)
        return Product(self.left, self.right, left, right, self.shape)

    def zeroed(self, axis: int, indices: jax.Array) -> "Product":
        """The product with zeros at `indices` along one axis of the result."""

        def is_zeroed(positions: jax.Array) -> jax.Array:
            return (positions[..., None] == indices.ravel()).any(-1)

        def zero_out(factor: jax.Array, axes: Axes) -> jax.Array:
            if axis not in axes:
                return factor
            others = [i for i, label in enumerate(axes) if label != axis]
            positions = jnp.expand_dims(jnp.arange(self.shape[axis]), others)
            return jnp.where(is_zeroed(positions), 0, factor)

        if self.is_lookup and axis not in self.right_axes:
            left = jnp.where(is_zeroed(self.left), self.shape[axis], self.left)
        else:
            left = zero_out(self.left, self.left_axes)
        return self.with_factors(left, zero_out(self.right, self.right_axes))

    def matrices(self) -> tuple[jax.Array, jax.Array]:
        """Reshapes the factors to (layers, tokens, width). Indices have no width."""
        tokens, layers, rows, columns = self.sizes

        def arrange(factor: jax.Array, axes: Axes) -> jax.Array:
            order = sorted(axes, key=lambda axis: (axis not in self.roles[0], axis))
            return factor.transpose([axes.index(axis) for axis in order])

        left = arrange(self.left, self.left_axes)
        right = arrange(self.right, self.right_axes).reshape(layers, tokens, columns)
        if self.is_lookup:
            return left.reshape(layers, tokens), right
        return left.reshape(layers, tokens, rows), right

    def add_to(self, total: jax.Array) -> jax.Array:
        """Computes the product in the dtype of `total`, and adds it to `total`."""
        left, right = self.matrices()
        order = sum(self.roles, ())
        arranged = total.reshape(self.shape).transpose(order)
        blocks = arranged.reshape(self.sizes[1:])
        if self.is_lookup:
            layer = np.arange(len(blocks))[:, None]
            blocks = blocks.at[layer, left].add(right.astype(total.dtype), mode="drop")
        else:
            blocks += matmul("ltr,ltc->lrc", left, right, total.dtype)
        restored = blocks.reshape(arranged.shape).transpose(np.argsort(order))
        return restored.reshape(total.shape)


LeafGradient = jax.Array | list[Product]
"""The gradient of one leaf: an array, or the terms that add up to it."""


class _Value(NamedTuple):
    """An array, and the terms that add up to it: `[]` for zero, `None` if unknown."""

    array: Any
    terms: list[Any] | None = None


def example_gradient(
    loss: Callable[..., Any], params: PyTree, example: PyTree
) -> tuple[list[LeafGradient], Any]:
    """Each leaf's gradient in its cheaper form, and the `(loss, aux)` of `loss`."""
    differentiated = jax.value_and_grad(loss, has_aux=True)
    jaxpr, shapes = jax.make_jaxpr(differentiated, return_shape=True)(params, example)
    results = _evaluate(jaxpr, list(map(_Value, jax.tree.leaves((params, example)))))
    count = len(jax.tree.leaves(shapes[0]))
    outputs = [result.array for result in results[:count]]
    grads = list(map(_cheaper_form, results[count:]))
    return grads, jax.tree.unflatten(jax.tree.structure(shapes[0]), outputs)


def _cheaper_form(grad: _Value) -> LeafGradient:
    if grad.terms is None:
        return grad.array
    terms = [term.rows_first() for term in grad.terms]
    is_aligned = len({term.layout for term in terms}) <= 1
    return terms if is_aligned and _is_cheaper(terms, grad.array) else grad.array


def _is_cheaper(terms: list[Product], array: jax.Array) -> bool:
    """Whether `terms` take less memory than the array, and no more time."""
    lengths = (length for term in terms for length in term.sizes)
    if any(map(jax.export.is_symbolic_dim, lengths)):
        return False
    all_tokens = sum(term.sizes[0] for term in terms)
    stored = work = 0
    for term in terms:
        tokens, layers, _, _ = term.sizes
        for factor in (term.left, term.right):
            # Beside a factor lie its Gram matrix, and a wide copy for the sum.
            beside = layers * tokens * all_tokens + factor.size
            stored += factor.nbytes + beside * max(factor.itemsize, 4)
            work += 0 if term.is_lookup else factor.size * all_tokens
    return stored < array.nbytes and work < array.size * _PRODUCTS_PER_STORED_VALUE


def is_known_primitive(eqn: core.JaxprEqn) -> bool:
    """Whether we know the primitive and each of its parameters."""
    known = _PARAMETERS.get(eqn.primitive.name)
    return known is not None and eqn.params.keys() <= set(known.split())


def _evaluate(jaxpr: Any, args: Sequence[_Value]) -> list[_Value]:
    return interpret(jaxpr, args, _apply, _constant)


def _constant(value: Any) -> _Value:
    is_zero = not (isinstance(value, jax.Array) or jnp.ndim(value)) and value == 0
    return _Value(value, [] if is_zero else None)


def _apply(eqn: core.JaxprEqn, args: list[_Value]) -> list[_Value]:
    name, params = eqn.primitive.name if is_known_primitive(eqn) else None, eqn.params
    if name == "jit":
        return _evaluate(params["jaxpr"], args)
    if name == "remat2" and not eqn.effects:
        inputs = _prevent_cse(args) if params["prevent_cse"] else args
        return _evaluate(params["jaxpr"], inputs)
    if name == "scan" and _is_plain_scan(eqn):
        return _scan(eqn, args)
    results = _compat.bind(eqn, *(x.array for x in args))
    if name is None or eqn.primitive.multiple_results or not _is_float(eqn.outvars[0]):
        return list(map(_Value, results))
    return [_Value(results[0], _terms(eqn, args))]


def _prevent_cse(args: list[_Value]) -> list[_Value]:
    """Adds the barrier with which `remat` stops CSE from reusing the forward pass."""
    # A barrier makes all its operands vary over the same axes, so pass those that do.
    axes = [varying_axes(x.array) for x in args]
    chosen = {i: x.array for i, x in enumerate(args) if axes[i] == union(axes)}
    arrays = jax.lax.optimization_barrier(chosen)
    return [_Value(arrays.get(i, x.array), x.terms) for i, x in enumerate(args)]


def _is_float(atom: Any) -> bool:
    return str(getattr(atom.aval, "dtype", None)) in _FLOATS


def _terms(eqn: Any, args: list[_Value]) -> list[Any] | None:
    """The terms of an equation's only result."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    if name == "dot_general":
        return _dot(eqn, args[0].array, args[1].array)
    if (terms := args[0].terms) is None:
        return None
    before = eqn.invars[0].aval.shape
    if name in _RESHAPES:
        is_resized = math.prod(before) != math.prod(shape)
        return None if terms and (is_resized or _is_reordering(eqn)) else terms
    if name in ("add", "add_any"):
        is_broadcast = before != eqn.invars[1].aval.shape
        return None if is_broadcast or args[1].terms is None else terms + args[1].terms
    # The remaining primitives refer to axes, which a reshaped product no longer tracks.
    has_axes = all(isinstance(x, Product) and x.shape == before for x in terms)
    if name == "transpose":
        order = params["permutation"]
        return [term.transposed(order) for term in terms] if has_axes else None

    if name == "dynamic_update_slice":
        update, starts = args[1], dict(enumerate(x.array for x in args[2:]))
        rows = _lookup(starts, update.array, range(len(shape)), shape, clips=True)
    else:
        update = args[2]
        rows = _scatter(args[1].array, update.array, params, shape)
    if rows is None:
        return None
    if name == "scatter-add" or (name == "dynamic_update_slice" and not terms):
        return [*terms, rows]
    if update.terms == [] and has_axes:  # Rows are set to zero, as a padding row is.
        (axis,) = (axis for axis in rows.roles[1] if shape[axis] != 1)
        return [term.zeroed(axis, rows.left) for term in terms]
    return None


def _is_reordering(eqn: Any) -> bool:
    """Whether a reshape or a broadcast transposes too."""
    is_reshape = eqn.primitive.name == "reshape"
    order = eqn.params.get("dimensions" if is_reshape else "broadcast_dimensions") or ()
    return list(order) != sorted(order)


def _dot(eqn: Any, left: Any, right: Any) -> list[Product] | None:
    # We multiply factors at full precision, which would not match an 8-bit algorithm.
    precision = eqn.params["precision"]
    is_preset = isinstance(precision, jax.lax.DotAlgorithmPreset)
    is_wide = is_preset and "F8" not in precision.name
    if not (is_wide or precision is None or type(precision) is tuple):
        return None
    if not all(map(_is_float, eqn.invars)):
        return None
    (summed, shared), shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
    free = iter(range(len(shared[0]), len(shape)))

    def labels(side: int, rank: int) -> Axes:
        given = {axis: i for i, axis in enumerate(shared[side])}
        given |= {axis: -1 - i for i, axis in enumerate(summed[side])}
        return tuple(given[a] if a in given else next(free) for a in range(rank))

    left, right = jnp.asarray(left), jnp.asarray(right)
    return [Product(left, right, labels(0, left.ndim), labels(1, right.ndim), shape)]


def _scatter(indices: Any, updates: Any, params: Any, shape: Shape) -> Product | None:
    window_dims, inserted, indexed, *others = params["dimension_numbers"]
    mode = params["mode"].name
    if any(others) or mode not in _SCATTER_MODES:
        return None
    starts = {axis: indices[..., i] for i, axis in enumerate(indexed)}
    window = (axis for axis in range(len(shape)) if axis not in inserted)
    tokens = iter(range(-jnp.ndim(indices) + 1, 0))
    axes = [
        next(window if axis in window_dims else tokens)
        for axis in range(jnp.ndim(updates))
    ]
    return _lookup(starts, updates, axes, shape, clips=mode == "CLIP")


def _lookup(
    starts: dict[int, Any], updates: Any, axes: Sequence[int], shape: Shape, clips: bool
) -> Product | None:
    """The product that adds `updates` at `starts`, if each update is a whole row."""
    window = dict(zip(axes, jnp.shape(updates), strict=True))
    partial = [axis for axis, size in enumerate(shape) if window.get(axis, 1) != size]
    if len(partial) != 1:
        return None
    (row,) = partial
    if row not in starts or window.get(row, 1) != 1:
        return None
    if jax.export.is_symbolic_dim(shape[row]):
        return None
    # An index is compared in its own dtype, since a cast could wrap it around.
    start = jnp.asarray(starts[row])
    last = np.array(min(shape[row] - 1, jnp.iinfo(start.dtype).max), start.dtype)
    inside = jnp.clip(start, 0, last)
    index = inside.astype(int)
    if not clips:
        for axis, each in starts.items():
            index = jnp.where(each == (inside if axis == row else 0), index, shape[row])
    updates = jnp.squeeze(updates, [i for i, axis in enumerate(axes) if axis == row])
    kept = [axis for axis in axes if axis != row]
    tokens = tuple(range(-index.ndim, 0))
    return Product(index, updates, tokens, tuple(kept), shape)


def _is_plain_scan(eqn: Any) -> bool:
    """Whether a scan takes and gives arrays, one for each of its body's."""
    body = eqn.params["jaxpr"]
    outer = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    is_paired = len(outer) == len(body.in_avals) + len(body.out_avals)
    return is_paired and all(isinstance(x, jax.core.ShapedArray) for x in outer)


def _scan_arguments(eqn: Any, args: list[_Value]) -> tuple[list[_Value], ...]:
    """The constants, the first carries, and the sequences that are scanned."""

    # The parameters that hold these counts differ between JAX versions. So compare
    # ranks: only a scanned sequence has one more axis outside the body than inside.
    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(var.aval.ndim == aval.ndim for var, aval in pairs)

    body = eqn.params["jaxpr"]
    end = count_unstacked(eqn.invars, body.in_avals)
    start = end - count_unstacked(eqn.outvars, body.out_avals)
    return args[:start], args[start:end], args[end:]


def _scan(eqn: Any, args: list[_Value]) -> list[_Value]:
    """Runs a scan whose steps also return their products, and stacks those.

    The gradient of a stack of weights is an output, so the steps become its first axis.
    The gradient of a shared weight accumulates in a carry, so the steps become tokens.
    """
    constants, initial, sequences = _scan_arguments(eqn, args)
    # Within a step, a placeholder stands for the terms that a carry had on entry.
    placeholders = [object() for _ in initial]

    def step(carries: list[Any], slices: list[Any]) -> tuple[Any, Any]:
        inputs = [
            *(_Value(x.array) for x in constants),
            *(
                _Value(x, [placeholder])
                for x, placeholder in zip(carries, placeholders, strict=True)
            ),
            *map(_Value, slices),
        ]
        results = _evaluate(eqn.params["jaxpr"], inputs)
        updated, outputs = results[: len(carries)], results[len(carries) :]
        added = [
            _new_products([placeholder], x.terms)
            for x, placeholder in zip(updated, placeholders, strict=True)
        ]
        outputs = [_Value(x.array, _new_products([], x.terms)) for x in outputs]
        return [x.array for x in updated], (added, outputs)

    def as_carry(last: jax.Array, first: _Value, added: Any) -> _Value:
        if first.terms is None or added is None:
            return _Value(last)
        return _Value(last, first.terms + [term.summed() for term in added])

    def as_stack(output: _Value) -> _Value:
        if output.terms is None:
            return output
        return _Value(output.array, [term.stacked() for term in output.terms])

    final, (added, outputs) = jax.lax.scan(
        step,
        [x.array for x in initial],
        [x.array for x in sequences],
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )
    return [*map(as_carry, final, initial, added), *map(as_stack, outputs)]


def _new_products(placeholders: list[object], terms: list[Any] | None) -> Any:
    """The products in `terms`, or `None` unless the rest is exactly `placeholders`."""
    if terms is None:
        return None
    rest = [term for term in terms if not isinstance(term, Product)]
    products = [term for term in terms if isinstance(term, Product)]
    return products if rest == placeholders else None
