"""Finds the products that a traced function's results are sums of.

The interpreter computes every value as usual, and beside it keeps the value's terms
where it knows them. The caller takes one or the other, and `jit` drops the rest. So an
unknown primitive only leaves its results without terms.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from optax_clip import _compat
from optax_clip._jaxprs import interpret
from optax_clip._per_example._products import Product
from optax_clip._tree._shards import union, varying_axes

# These keep the order of the values, as long as they keep their number.
_RESHAPES = {
    *("reshape", "squeeze", "broadcast_in_dim", "reduce_sum", "convert_element_type"),
    *("copy", "name", "pvary", "reshard", "sharding_constraint"),
}
# These name an axis, but move nothing. Any other primitive that does is a collective.
_LOCAL = ("axis_index", "pvary")
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_SCATTER_MODES = ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS")


class Known(NamedTuple):
    """A value, and the terms that add up to it: `[]` for zero, `None` if unknown."""

    value: Any
    terms: list[Any] | None = None


def evaluate(jaxpr: Any, args: Sequence[Known]) -> list[Known]:
    """Runs a jaxpr, closed or not."""
    return interpret(jaxpr, args, _apply, _constant)


def _constant(value: Any) -> Known:
    is_zero = not (isinstance(value, jax.Array) or jnp.ndim(value)) and value == 0
    return Known(value, [] if is_zero else None)


def _apply(eqn: core.JaxprEqn, args: list[Known]) -> list[Known]:
    primitive, params, values = eqn.primitive, eqn.params, [x.value for x in args]
    if primitive is core.primitives.jit_p:
        return evaluate(params["jaxpr"], args)
    if primitive is core.primitives.scan_p and _is_plain_scan(eqn):
        return _scan(eqn, args)
    if primitive.name == "remat2" and not eqn.effects:
        return evaluate(
            params["jaxpr"], _fenced(args) if params["prevent_cse"] else args
        )
    results = _compat.bind(eqn, *values)
    if primitive.multiple_results or not _is_float(eqn.outvars[0]):
        return list(map(Known, results))
    return [Known(results[0], _terms(eqn, args))]


def _fenced(args: list[Known]) -> list[Known]:
    """Keeps XLA from reusing the forward pass, as `remat` itself would."""
    # A barrier makes each of its values vary over every device that one of them does.
    axes = [varying_axes(x.value) for x in args]
    chosen = {i: x.value for i, x in enumerate(args) if axes[i] == union(axes)}
    values = jax.lax.optimization_barrier(chosen)
    return [Known(values.get(i, x.value), x.terms) for i, x in enumerate(args)]


def _is_float(atom: Any) -> bool:
    return str(getattr(atom.aval, "dtype", None)) in _FLOATS


def _terms(eqn: Any, args: list[Known]) -> list[Any] | None:
    """The terms of an equation's only result."""
    name, params, shape = eqn.primitive.name, eqn.params, eqn.outvars[0].aval.shape
    if name == "dot_general" and all(map(_is_float, eqn.invars)):
        return [_dot(args[0].value, args[1].value, params["dimension_numbers"], shape)]
    if not args or (terms := args[0].terms) is None:
        return None
    before = eqn.invars[0].aval.shape
    if name in _RESHAPES and not (name == "reshape" and params["dimensions"]):
        return terms if not terms or math.prod(before) == math.prod(shape) else None
    if name == "transpose" and all(getattr(x, "shape", 0) == before for x in terms):
        return [term.transposed(params["permutation"]) for term in terms]
    if name in ("add", "add_any") and args[1].terms is not None:
        is_broadcast = before != eqn.invars[1].aval.shape
        return None if is_broadcast else terms + args[1].terms
    if name == "scatter-add" and params["mode"].name in _SCATTER_MODES:
        lookup = _scatter(args[1].value, args[2].value, params, shape)
        return None if lookup is None else [*terms, lookup]
    if name == "dynamic_update_slice" and not terms:
        update, *starts = (x.value for x in args[1:])
        axes = range(len(shape))
        lookup = _lookup(dict(enumerate(starts)), update, axes, shape, clips=True)
        return None if lookup is None else [lookup]
    return None


def _dot(left: Any, right: Any, dimensions: Any, shape: tuple[int, ...]) -> Product:
    summed, shared = dimensions
    free = iter(range(len(shared[0]), len(shape)))

    def labels(side: int, rank: int) -> tuple[int, ...]:
        given = {axis: i for i, axis in enumerate(shared[side])}
        given |= {axis: -1 - i for i, axis in enumerate(summed[side])}
        return tuple(given[a] if a in given else next(free) for a in range(rank))

    left, right = jnp.asarray(left), jnp.asarray(right)
    return Product(left, right, labels(0, left.ndim), labels(1, right.ndim), shape)


def _scatter(
    indices: Any, updates: Any, params: Any, shape: tuple[int, ...]
) -> Product | None:
    numbers = params["dimension_numbers"]
    if numbers.operand_batching_dims:
        return None
    indexed = enumerate(numbers.scatter_dims_to_operand_dims)
    starts = {axis: indices[..., i] for i, axis in indexed}
    window = (a for a in range(len(shape)) if a not in numbers.inserted_window_dims)
    tokens = iter(range(-jnp.ndim(indices) + 1, 0))
    axes = [
        next(window if axis in numbers.update_window_dims else tokens)
        for axis in range(jnp.ndim(updates))
    ]
    return _lookup(starts, updates, axes, shape, params["mode"].name == "CLIP")


def _lookup(
    starts: dict[int, Any],
    updates: Any,
    axes: Sequence[int],
    shape: tuple[int, ...],
    clips: bool,
) -> Product | None:
    """Windows added at `starts`, if each is one whole row of the result."""
    window = dict(zip(axes, jnp.shape(updates), strict=True))
    partial = [axis for axis, size in enumerate(shape) if window.get(axis, 1) != size]
    if len(partial) != 1:
        return None
    (row,) = partial
    if row not in starts or window.get(row, 1) != 1:
        return None
    index = jnp.asarray(starts[row]).astype(int)
    if clips:
        index = jnp.clip(index, 0, shape[row] - 1)
    else:
        for axis, start in starts.items():
            is_inside = index >= 0 if axis == row else start == 0
            index = jnp.where(is_inside, index, shape[row])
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


def _scan(eqn: Any, args: list[Known]) -> list[Known]:
    """Stacks each step's factors, for a stack of weights or a shared one."""
    body = eqn.params["jaxpr"]

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(var.aval.ndim == aval.ndim for var, aval in pairs)

    # JAX's versions spell these two numbers differently, but the shapes tell them.
    carries = unstacked(eqn.outvars, body.out_avals)
    first_slice = unstacked(eqn.invars, body.in_avals)
    first_carry = first_slice - carries
    consts, starts = args[:first_carry], args[first_carry:first_slice]

    def step(carry: list[Any], slices: list[Any]) -> tuple[Any, Any]:
        # A marker stands for all that a carry has gathered in earlier steps.
        earlier = [Known(value, [object()]) for value in carry]
        fixed = [Known(x.value) for x in consts]
        results = evaluate(body, [*fixed, *earlier, *map(Known, slices)])
        expected = [x.terms for x in earlier] + [[]] * (len(results) - carries)
        outputs = [
            Known(None if i < carries else x.value, _added(x.terms, expected[i]))
            for i, x in enumerate(results)
        ]
        return [x.value for x in results[:carries]], outputs

    finals, outputs = jax.lax.scan(
        step,
        [x.value for x in starts],
        [x.value for x in args[first_slice:]],
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )
    results = []
    for value, start, (_, terms) in zip(finals, starts, outputs, strict=False):
        if terms is None or start.terms is None:
            results.append(Known(value))
        else:
            results.append(Known(value, start.terms + [x.summed() for x in terms]))
    for value, terms in outputs[carries:]:
        results.append(Known(value, terms and [x.stacked() for x in terms]))
    return results


def _added(terms: list[Any] | None, markers: Any) -> list[Product] | None:
    """The products in `terms`, if the rest is exactly `markers`."""
    if terms is None or [x for x in terms if not isinstance(x, Product)] != markers:
        return None
    return [term for term in terms if isinstance(term, Product)]


def collective_axes(jaxpr: Any) -> set[Any]:
    """The named axes along which anything in a jaxpr passes between devices."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    found: set[Any] = set()
    for eqn in jaxpr.eqns:
        found.update(*map(collective_axes, _compat.inner_jaxprs(eqn)))
        if eqn.primitive.name not in _LOCAL:
            axes = eqn.params.get("axis_name") or eqn.params.get("axes") or ()
            found.update(axes if isinstance(axes, tuple) else [axes])
    return found
