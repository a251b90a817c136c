"""Decides which axes of each leaf are reduced within one unit, and shows them."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optax_clip._arguments import check_static, explain_options, is_integer
from optax_clip._tree._flat import (
    Axes,
    FlatTree,
    PyTree,
    Shape,
    flatten,
    is_absent,
    quote,
)
from optax_clip._tree._leaves import (
    Leaf,
    Stacks,
    as_axes,
    is_axes,
    layer_names,
    without,
)
from optax_clip._tree._masks import Mask, Pattern, check_patterns, first_matches
from optax_clip._tree._selection import Selector, is_fp8_scale
from optax_clip._units._dimensions import by_rank, in_stacked_leaf, is_matrix
from optax_clip._units._models import UnitAxes, carried_parameters

LeafAxis = int | Sequence[int] | str | None
Axis = LeafAxis | Mapping[Pattern, LeafAxis] | UnitAxes

_NAMED = {"output_last": slice(-1), "output_first": slice(1, None), "leaf": slice(None)}
_HEADER = ("path", "shape", "dtype", "selected", "axes reduced", "units")


def _check_leaf_axis(axis: Any) -> None:
    check_static("axis", axis)
    if not (
        axis is None or is_axes(axis) or (isinstance(axis, str) and axis in _NAMED)
    ):
        raise ValueError(
            "`axis` must be `None`, an int, a tuple of ints, 'output_last', "
            "'output_first', 'leaf', a mapping from patterns to those, or the result "
            f"of `unit_axes`; got {axis!r}."
        )


def check_axis(axis: Axis) -> None:
    if isinstance(axis, Mapping):
        check_patterns("axis", axis)
        for leaf_axis in axis.values():
            _check_leaf_axis(leaf_axis)
    elif not isinstance(axis, UnitAxes):
        _check_leaf_axis(axis)


def _resolve_given(axis: Any, shape: Shape, path: str) -> Axes:
    everything = tuple(range(len(shape)))
    if len(shape) <= 1:
        return everything if is_integer(axis) or axis else ()
    if isinstance(axis, str):
        return everything[_NAMED[axis]]
    return as_axes("axis", axis, shape, path)


class _Choice(NamedTuple):
    axes: Axes
    is_guess: bool = False


class Units:
    """Resolves the `axis` argument for each leaf of a tree.

    If `axis` does not cover a leaf, that leaf is one unit under `whole_by_default`.
    Otherwise its Equinox layer decides, or its rank if it has no such layer.
    """

    def __init__(self, axis: Axis, tree: FlatTree, *, whole_by_default: bool) -> None:
        self._paths = tree.paths
        is_read = isinstance(axis, UnitAxes)
        if isinstance(axis, Mapping):
            self._given = first_matches(axis, tree, "axis")
        else:
            self._given = [None if is_read else axis] * len(tree.paths)
        if whole_by_default and not is_read:
            self._given = ["leaf" if each is None else each for each in self._given]
        self._parameters = carried_parameters(tree) if None in self._given else {}
        if isinstance(axis, UnitAxes):
            for position, parameter in axis.parameters_in(tree).items():
                if parameter.axes is not None:  # `unit_axes` has already warned.
                    self._parameters[position] = parameter._replace(is_uncertain=False)

    def choose(self, leaf: Leaf) -> _Choice:
        """The axes that a unit's norm reduces. They never include a stack's axes."""
        position, path, shape, stack = leaf.position, leaf.path, leaf.shape, leaf.stack
        given = self._given[position]
        known, layer = self._parameters.get(position), without(shape, stack)
        if given is not None:
            return _Choice(
                in_stacked_leaf(stack, _resolve_given(given, layer, path), len(shape))
            )
        if known and known.axes is not None:
            if len(stack) != len(known.stack):
                return _Choice(
                    tuple(a for a in known.axes if a not in stack),
                    known.is_uncertain and not stack,
                )
            # Trust `stacks` over the stack axes that were inferred from the shape.
            own = tuple(map(without(range(len(shape)), known.stack).index, known.axes))
            return _Choice(
                in_stacked_leaf(stack, own, len(shape)),
                known.is_uncertain and not stack,
            )
        if len(layer) > 5 and is_matrix(layer):
            raise ValueError(
                f"`axis=None` has no rule for the leaf at {quote(path)}, of shape "
                f"{shape}. Pass `axis`, for example `unit_axes(model)`."
            )
        is_guess = len(layer) == 3 and is_matrix(layer)
        if known:
            is_guess = known.is_uncertain and (is_matrix(layer) or not stack)
        return _Choice(in_stacked_leaf(stack, by_rank(layer), len(shape)), is_guess)

    def axes(self, leaves: Sequence[Leaf]) -> list[Axes]:
        return [self.choose(leaf).axes for leaf in leaves]


def check_units(
    axis: Axis, params: FlatTree, leaves: Sequence[Leaf], *, whole_by_default: bool
) -> None:
    """Raises if `axis` does not fit `params`, and warns where it is a guess."""
    units = Units(axis, params, whole_by_default=whole_by_default)
    if guessed := [quote(x.path) for x in leaves if units.choose(x).is_guess]:
        remedy = "" if isinstance(axis, UnitAxes) else "`axis=unit_axes(model)` or "
        warnings.warn(
            f"The units of these leaves are a guess: {', '.join(guessed)}. At rank 2 "
            "and 3 the guess reduces axis 0, which is wrong for attention's output, a "
            "1-D convolution, a scanned layer, and outputs that come first. Pass "
            f"{remedy}`axis={{pattern: axes}}`, or `stacks` for a scanned model.",
            stacklevel=3,  # The caller of `init`.
        )


class _Table(str):
    def __repr__(self) -> str:
        return str(self)


@explain_options
def describe(
    params: PyTree, *, mask: Mask = None, axis: Axis = None, stacks: Stacks = None
) -> str:
    """Tabulates which leaves `adaptive_grad_clip` would clip, and in which units.

    Args:
        params: A tree of arrays, or of their shapes and dtypes.
        axis: As for `adaptive_grad_clip`.

    Returns:
        A table. A `?` marks axes that are a guess from the rank.

    Examples:
        >>> params = {"body": jnp.ones((3, 4, 5)), "head": jnp.ones((5, 2))}
        >>> oc.describe(params, mask="body", axis="output_last")
        path  shape      dtype    selected  axes reduced  units
        body  (3, 4, 5)  float32  yes       (0, 1)        5
        head  (5, 2)     float32  no        -             -
    """
    check_axis(axis)
    tree = flatten(params)
    units = Units(axis, tree, whole_by_default=False)
    chosen = {
        x.position: x for x in Selector(mask, stacks=stacks).abstract_leaves(tree)
    }
    rows = [_HEADER]
    for position, value in enumerate(tree.values):
        if is_absent(value):
            continue
        shape, cells = tuple(np.shape(value)), ("no", "-", "-")
        dtype = getattr(value, "dtype", type(value).__name__)
        leaf = None if is_fp8_scale(tree, position) else chosen.get(position)
        if leaf:
            axes, is_guess = units.choose(leaf)
            axes = tuple(map(leaf.layer_axes.index, axes))
            shape = without(shape, leaf.stack)
            count = math.prod(without(shape, axes))
            cells = ("yes", f"{axes}{' ?' * is_guess}", str(count))
        path = tree.paths[position] or "root"
        names = layer_names(path, leaf.stack_shape if leaf else ())
        rows += [(name, str(shape), str(dtype), *cells) for name in names]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return _Table("\n".join(lines))
