"""Reads two states into one form, and matches all but their clippers and guards.

A checkpoint keeps keys but no types. Orbax gives lists, dicts and `None` for an empty
state; Flax gives dicts with the keys "0", "1" and so on; `nnx.state` leaves out all
that is empty. So clippers are told by what they hold, and `fresh` says what is a chain.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import jax

from optax_clip._state import ClipState, SkipState

Path = tuple[Any, ...]
Pair = tuple["Node", "Node"]
IsChain = Callable[["Node"], bool]
Role = Literal["clipper", "guard", "apply_if_finite", "injected_limits"]

# The keys of each history that a `ClipState` can hold, in alphabetical order.
_HISTORIES = ("", "leaves steps_seen", "pending running", "recent", "rule", "watch")
_IF_FINITE = {"last_finite", "notfinite_count", "total_notfinite"}
_INJECTED = {"count", "hyperparams", "hyperparams_states", "inner_state"}
# The arguments of the clippers that may have no state to be recognised by.
_LIMITS = {"clipping", "eps", "lower", "max_delta", "max_norm", "threshold", "upper"}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A leaf or a container of a state, with its keys as strings."""

    path: Path = ()
    value: Any = None
    children: dict[str, "Node"] = dataclasses.field(default_factory=dict)
    is_leaf: bool = False
    is_bare: bool = False
    """Whether it may have lost its types and all that is empty, as in `nnx.state`."""

    def __getitem__(self, key: str) -> "Node":
        return self.children.get(key, _ABSENT)

    def __str__(self) -> str:
        return spell(self.path) or "the root"

    def leaves(self) -> dict[Path, "Node"]:
        """Each leaf, by the keys that lead to it from here."""
        below = ((key, child.leaves()) for key, child in self.children.items())
        found = {(key, *keys): x for key, each in below for keys, x in each.items()}
        return {(): self} if self.is_leaf else found

    @property
    def key(self) -> str:
        return spell(self.path[-1:])

    @property
    def is_numbered(self) -> bool:
        return bool(self.children) and all(map(str.isdecimal, self.children))

    @functools.cached_property
    def fields(self) -> frozenset[str]:
        """The keys under which there is a leaf. Formats agree only on these."""
        return frozenset(k for k, c in self.children.items() if c.is_leaf or c.fields)

    @functools.cached_property
    def role(self) -> Role | None:
        """Set for the states that may come and go: those of clippers and guards."""
        return _our_role(self) or _optax_role(self)

    @functools.cached_property
    def has_values(self) -> bool:
        """Whether it holds a leaf that belongs to no clipper or guard."""
        if self.role:
            return self["inner_state"].has_values
        return self.is_leaf or any(c.has_values for c in self.children.values())

    @functools.cached_property
    def has_state(self) -> bool:
        """Whether it holds an optimizer's state, as a tree of weights does not."""
        if self.role or _is_state(self.value):
            return True
        inside = (child.has_state for child in self.children.values())
        return (self.is_bare and _is_count(self["count"])) or any(inside)

    def may_be_chain(self) -> bool:
        return self.is_numbered and self.key != "inner_states"  # Labels may be numbers.

    def is_chain(self) -> bool:
        """Whether the positions in this part of `fresh` may shift, unlike a list's."""
        if self.is_bare and isinstance(self.value, Mapping):
            return self.may_be_chain()
        nested = (c for c in self.children.values() if c.is_numbered and c.has_state)
        is_tuple = type(self.value) is tuple
        return is_tuple and self.has_state and all(c.is_chain() for c in nested)


_ABSENT = Node()


def spell(path: Path) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_state(value: Any) -> bool:
    return isinstance(value, tuple) and type(value).__name__.endswith("State")


def _is_count(node: Node) -> bool:
    return node.is_leaf and getattr(node.value, "dtype", None) == "int32"


def _our_role(node: Node) -> Role | None:
    keys, history, metrics = set(node.children), node["history"], node["clip_metrics"]
    if history.is_leaf or metrics.is_leaf:
        return None
    if not all(record["norm"].is_leaf for record in metrics.children.values()):
        return None
    kind = " ".join(sorted(history.fields))
    if keys <= {*SkipState._fields} and kind == "losses norms":
        return "guard" if "clip_metrics" in keys or node.is_bare else None
    if keys <= {*ClipState._fields} and kind in _HISTORIES and node["step"].is_leaf:
        is_ours = "clip_metrics" in keys or (node.is_bare and _is_count(node["step"]))
        return "clipper" if is_ours else None
    return None


def _optax_role(node: Node) -> Role | None:
    keys, inner = set(node.children), node["inner_state"]
    if "inner_state" not in keys and not node.is_bare:
        return None
    if keys - {"inner_state"} == _IF_FINITE:
        return "apply_if_finite"
    if keys <= _INJECTED and (names := node["hyperparams"].fields):
        clips = inner.role == "clipper" or (names <= _LIMITS and not inner.has_values)
        return "injected_limits" if clips and node["count"].is_leaf else None
    return None


def read(saved: Any, fresh: Any) -> tuple[Node, Node]:
    """The nodes of both trees."""
    # A tree can hold an NNX variable only if its owner has imported NNX.
    variable = getattr(sys.modules.get("flax.nnx"), "OptState", ())
    leaves = jax.tree.leaves(fresh, is_leaf=lambda x: isinstance(x, variable))
    boxed = [isinstance(leaf, variable) for leaf in leaves]
    has_types = any(map(_is_state, jax.tree.leaves(fresh, is_leaf=_is_state)))
    is_nnx = any(boxed) or not has_types  # `nnx.to_pure_dict` leaves neither.

    def node(tree: Any, path: Path, is_bare: bool) -> Node:
        entries = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
        if entries and not entries[0][0]:
            return Node(path, tree, is_leaf=True)
        is_bare |= is_nnx and spell(path[-1:]) == "opt_state"
        children = {spell(key): node(x, path + key, is_bare) for key, x in entries}
        found = Node(path, tree, children, is_bare=is_bare)
        # A Flax box is saved as `{"value": array}`, or as the bare array.
        is_box = found["value"].is_leaf and found.fields == {"value"}
        return found["value"] if is_box else found

    is_bare = any(boxed) and all(boxed)  # An `opt_state` that was passed alone.
    return node(saved, (), is_bare), node(fresh, (), is_bare)


Place = tuple[int | str, ...]
"""A position that clippers do not shift: the optimizers passed, and fields entered."""


@dataclasses.dataclass
class Side:
    """What was set aside from one of the two states."""

    clippers: dict[Node, Place] = dataclasses.field(default_factory=dict)
    unmatched: list[Node] = dataclasses.field(default_factory=list)

    def reject(self, node: Node) -> None:
        """Notes the leaves of `node` as unmatched, except those of clippers."""
        if node.is_leaf:
            self.unmatched.append(node)
        for child in [node["inner_state"]] if node.role else node.children.values():
            self.reject(child)

    def optimizers(self, state: Node, place: Place, is_chain: IsChain) -> list[Node]:
        """The states in `state` that must be matched. Its clippers are set aside."""
        found: list[Node] = []
        for link in _links(state, is_chain):
            here = (*place, len(found))
            if link.role:
                self.clippers[link] = here
            elif link.has_values:
                found.append(link)
            else:  # Such as `optax.masked` around a clipper.
                for key, child in link.children.items():
                    self.optimizers(child, (*here, key), Node.may_be_chain)
        return found


def _links(state: Node, is_chain: IsChain) -> Iterator[Node]:
    """The states of a chain in order, through nested chains and guards."""
    if state.role:
        yield state
        yield from _links(state["inner_state"], is_chain)
    elif is_chain(state):
        for key in sorted(state.children, key=int):
            yield from _links(state[key], is_chain)
    else:
        yield state


class Match:
    """The leaves of two states that correspond, and what is left of each.

    With chains flattened, and clippers, guards and empty states taken out, the same
    optimizers must be left in the same order. Everywhere else, keys must agree exactly.
    """

    def __init__(self, saved: Node, fresh: Node) -> None:
        self.pairs: list[Pair] = []
        self.conflicts: list[str] = []
        self.saved, self.fresh = Side(), Side()
        self._states(saved, fresh, ())

    def _states(self, saved: Node, fresh: Node, place: Place) -> None:
        is_list = fresh.has_state and fresh.is_numbered and not fresh.is_chain()
        if is_list or fresh.key == "inner_states":
            self._fields(saved, fresh, (*place, 0))  # Only a chain's keys may shift.
            return
        news = self.fresh.optimizers(fresh, place, Node.is_chain)
        # In a checkpoint, a list of weights looks like a chain.
        lists = [new.leaves().keys() for new in news if new.is_numbered]
        olds = self.saved.optimizers(
            saved, place, lambda x: x.may_be_chain() and x.leaves().keys() not in lists
        )
        if len(olds) != len(news):
            # Blame only the kinds of state whose number has changed.
            surplus = collections.Counter(old.fields for old in olds)
            surplus.subtract(new.fields for new in news)
            for side, nodes in ((self.saved, olds), (self.fresh, news)):
                for node in nodes:
                    if surplus[node.fields]:
                        side.reject(node)
            return
        for index, (old, new) in enumerate(zip(olds, news, strict=True)):
            types = [type(x.value).__name__ for x in (old, new) if _is_state(x.value)]
            if len(set(types)) > 1:
                self.conflicts.append(
                    f"{old} is a {types[0]}, but `fresh` has a {types[1]}"
                )
            self._fields(old, new, (*place, index))

    def _fields(self, saved: Node, fresh: Node, place: Place) -> None:
        if saved.is_leaf or fresh.is_leaf:
            self._values(saved, fresh)
            return
        may_wrap = fresh.is_bare or _is_state(fresh.value)
        for key in sorted(saved.fields | fresh.fields):
            old, new = saved[key], fresh[key]
            is_inner = key.endswith(("_state", "_states")) and (may_wrap or new.is_bare)
            if old.has_state or new.has_state or is_inner:
                self._states(old, new, (*place, key))
            else:
                self._values(old, new)

    def _values(self, saved: Node, fresh: Node) -> None:
        olds, news = saved.leaves(), fresh.leaves()
        self.pairs += [(olds[keys], new) for keys, new in news.items() if keys in olds]
        self.saved.unmatched += [x for keys, x in olds.items() if keys not in news]
        self.fresh.unmatched += [x for keys, x in news.items() if keys not in olds]
