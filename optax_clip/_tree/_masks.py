"""Matches patterns against paths, and turns any `mask` into one bool per leaf."""

import dataclasses
import difflib
import inspect
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optax_clip._arguments import static_hint
from optax_clip._tree._flat import (
    FlatTree,
    Keys,
    PyTree,
    align,
    flatten,
    is_absent,
    join,
    quote,
)

Pattern = str | re.Pattern[str]
Filter = Pattern | type | Callable[[Keys, Any], Any]
Mask = Pattern | Sequence[Pattern] | Callable[[PyTree], PyTree] | PyTree | None


def is_pattern(value: object) -> bool:
    return isinstance(value, (str, re.Pattern))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """A regex for paths that have a slash at each end."""
    regex = "^/" if pattern.startswith("/") else "/"
    for component in pattern.strip("/").split("/"):
        if component == "**":
            regex += "(?:.*/)?"
        else:
            literal = re.escape(component)
            regex += literal.replace(r"\*\*", ".*").replace(r"\*", "[^/]*") + "/"
    return re.compile(regex)


def _nearest(pattern: Pattern, paths: list[str]) -> list[str]:
    text = (pattern if isinstance(pattern, str) else pattern.pattern).strip("/")
    length = text.count("/") + 1

    def similarity(path: str) -> float:
        parts = path.split("/")
        runs = ("/".join(parts[i : i + length]) for i in range(len(parts)))
        return max(difflib.SequenceMatcher(None, text, run).ratio() for run in runs)

    return sorted(paths, key=similarity, reverse=True)[:5]


def _match(pattern: Pattern, tree: FlatTree, name: str) -> list[bool]:
    """Which leaves `pattern` matches. A pattern that matches none is a typo."""
    if isinstance(pattern, str):
        regex = compile_pattern(pattern)
        matches = [bool(regex.search(f"/{path}/")) for path in tree.paths]
    else:
        matches = [bool(pattern.search(path)) for path in tree.paths]
    if any(matches) or tree.may_hide_leaves:
        return matches
    nearest = ", ".join(map(repr, _nearest(pattern, tree.paths)))
    names_a_layer = isinstance(pattern, str) and re.search(r"\[\d+\]$", pattern)
    hint = " A pattern takes all layers of a stack, or none." if names_a_layer else ""
    raise ValueError(
        f"The pattern {pattern!r} in `{name}` matches no leaf. "
        f"The nearest paths are {nearest}.{hint}"
    )


def check_patterns(name: str, table: Mapping[Any, Any]) -> None:
    for key in table:
        if not is_pattern(key):
            raise ValueError(f"The keys of `{name}` must be patterns; got {key!r}.")


def first_matches(table: Mapping[Pattern, Any], tree: FlatTree, name: str) -> list[Any]:
    """For each leaf the entry of the first pattern that matches it, or `None`."""
    found: list[Any] = [None] * len(tree.values)
    for pattern, entry in reversed(list(table.items())):
        for position, matches in enumerate(_match(pattern, tree, name)):
            if matches:
                found[position] = entry
    return found


def _reads_variables(candidate: Any) -> bool:
    """Whether this is an NNX filter that needs a leaf's `Variable`, or such a type."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return False
    if isinstance(candidate, type):
        return issubclass(candidate, nnx.Variable)
    if isinstance(candidate, nnx.Not):
        return _reads_variables(candidate.predicate)
    if isinstance(candidate, (nnx.All, nnx.Any)):
        return any(map(_reads_variables, candidate.predicates))
    return isinstance(candidate, (nnx.OfType, nnx.WithTag))


class _VariableFilter:
    """Caches its results, since `nnx.Optimizer` passes `Variable`s only to `init`."""

    def __init__(self, nnx_filter: Any) -> None:
        self._predicate = sys.modules["flax.nnx"].filterlib.to_predicate(nnx_filter)
        self._cache: dict[Keys, bool] = {}

    def __call__(self, keys: Keys, variable: Any) -> bool:
        if variable is not None:
            self._cache[keys] = self._predicate(keys, variable)
        elif keys not in self._cache:
            raise ValueError(
                f"The mask {self._predicate} reads NNX variables, but the leaf at "
                f"{quote(join(keys))} is a bare array. Build the mask once with "
                "`select`, and give `init` the result of `nnx.state(model, wrt)`."
            )
        return self._cache[keys]


def _matches_any(filters: Sequence[Any], tree: FlatTree, name: str) -> list[bool]:
    matches = np.zeros(len(tree.values), bool)
    for each in filters:
        if callable(each):
            shown = tree.boxes if isinstance(each, _VariableFilter) else tree.values
            row = [
                not is_absent(value) and bool(each(keys, leaf))
                for keys, value, leaf in zip(tree.keys, tree.values, shown, strict=True)
            ]
        else:
            row = _match(each, tree, name)
        matches |= np.array(row, bool)
    return matches.tolist()


def _as_filters(name: str, value: Any) -> tuple[Filter, ...]:
    given = value if isinstance(value, (list, tuple)) else (value,)
    filters = tuple(_VariableFilter(x) if _reads_variables(x) else x for x in given)
    for each in filters:
        if isinstance(each, type) or not (is_pattern(each) or callable(each)):
            raise TypeError(
                f"`{name}` takes patterns and functions of (keys, leaf), and NNX "
                f"variable types; got {each!r}."
            )
    return filters


@dataclasses.dataclass(frozen=True)
class _FilterMask:
    include: tuple[Filter, ...]
    exclude: tuple[Filter, ...]

    def __call__(self, tree: PyTree) -> PyTree:
        if isinstance(tree, jax.Array) and (tree.shape, tree.dtype) == ((), np.int32):
            raise ValueError(
                "`select` was called on a step count, as if it were a schedule. "
                + static_hint("mask")
            )
        flat = flatten(tree)
        included = _matches_any(self.include, flat, "include")
        excluded = _matches_any(self.exclude, flat, "exclude")
        return flat.rebuild(
            {
                position: included[position] and not excluded[position]
                for position, value in enumerate(flat.values)
                if not is_absent(value)
            }
        )


def select(
    include: Filter | Sequence[Filter] | None = None,
    *,
    exclude: Filter | Sequence[Filter] | None = None,
) -> Callable[[PyTree], PyTree]:
    """Builds a mask from patterns, for our clippers or for `optax.masked`.

    Args:
        include: A pattern, a compiled regex, a function of `(keys, leaf)`, an NNX
            filter or variable type, or a list of those. `None` includes every leaf.
        exclude: The same, for leaves to leave out even if they are included.

    Returns:
        A function from a tree to a tree of bools.

    Examples:
        >>> params = {"body": {"kernel": 1.0}, "head": {"bias": 0.0, "kernel": 1.0}}
        >>> oc.select("kernel", exclude="head")(params)
        {'body': {'kernel': True}, 'head': {'bias': False, 'kernel': False}}
    """
    return _FilterMask(
        _as_filters("include", "**" if include is None else include),
        _as_filters("exclude", () if exclude is None else exclude),
    )


def _is_bool(value: Any) -> bool:
    if isinstance(value, (jax.Array, np.ndarray, np.generic)):
        is_traced = isinstance(value, jax.core.Tracer)
        return value.dtype == bool and not value.shape and not is_traced
    return isinstance(value, bool)


def _as_patterns(mask: Any) -> Sequence[Pattern]:
    patterns: Any = mask if isinstance(mask, (list, tuple)) else [mask]
    return patterns if all(map(is_pattern, patterns)) else ()


def _is_function(mask: Mask) -> bool:
    # An Equinox module full of bools is callable too.
    leaves = jax.tree.leaves(mask)
    return callable(mask) and not (leaves and all(map(_is_bool, leaves)))


def check_mask(mask: Any) -> Mask:
    """Returns `mask` in the form that `apply_mask` takes, or raises."""
    if any(map(_reads_variables, mask if isinstance(mask, (list, tuple)) else [mask])):
        return select(mask)
    if _is_function(mask):
        try:
            inspect.signature(mask).bind("tree")
        except TypeError:
            raise TypeError(
                f"`mask` must be a function of the tree alone; got {mask!r}. "
                "A function of (keys, leaf) goes inside `select`."
            ) from None
    elif not _as_patterns(mask):
        _check_bools(mask)
    return mask


def _check_bools(mask: PyTree) -> None:
    flat = flatten(mask)
    for path, value in zip(flat.paths, flat.values, strict=True):
        if not (_is_bool(value) or is_absent(value)):
            raise TypeError(
                "`mask` must be patterns, a function or a tree of bools known at trace "
                f"time; got {value!r} at {quote(path)}. " + static_hint("mask")
            )


def apply_mask(mask: Any, tree: FlatTree) -> list[bool]:
    """Whether `mask` selects each leaf of `tree`."""
    if mask is None or not tree.values:
        return [True] * len(tree.values)
    if patterns := _as_patterns(mask):
        return _matches_any(patterns, tree, "mask")
    mask = check_mask(mask)
    if _is_function(mask):
        mask = mask(tree.rebuild({}))
        _check_bools(mask)
    return [bool(flag) for flag in align(mask, tree, "mask", prefix=True)]
