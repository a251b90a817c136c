"""Decides which new clipper or guard continues an old one, and what it keeps."""

import collections
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from optax_clip._migrate._matching import Node, Pair, Path, Place
from optax_clip._watcher._incidents import rank

Group = tuple[list[Node], list[Node]]
Leaves = dict[Path, Node]

DEVICE_REMEDY = (
    "If `pmap` added an axis, take it off both states with "
    "`jax.tree.map(lambda x: x[0], state)`."
)
# The fields in which Optax's wrappers keep an optimizer of the same weights.
_WRAPPED = ("base_optimizer_state", "fast_state", "inner_opt_state", "inner_state")
# A history is one part, but a watcher's is divided again at each of these keys.
_DIVIDED = ("watch", "loss", "incidents")


def _name(node: Node) -> frozenset[str]:
    """Empty under `stats=False`, which stores no name."""
    owner = node["inner_state"] if node.role == "injected_limits" else node
    return owner["clip_metrics"].fields


def _kind(node: Node) -> Hashable:
    return node.role, node["history"].fields, node["hyperparams"].fields


def _identity(node: Node) -> Hashable:
    return (node.role, _name(node)) if _name(node) else _kind(node)


def _branch(node: Node, place: Place) -> Hashable:
    """Whose gradients it sees, by the labels of `partition` and the user's own keys."""
    if place[-2:-1] == (node.key,) and not (node.key.isdecimal() or node.has_values):
        place = place[:-2]  # Its own key in `named_chain` may change.
    return tuple(x for x in place if isinstance(x, str) and x not in _WRAPPED)


def _label(node: Node) -> str:
    return f"{''.join(map(repr, _name(node))) or 'The state'} at {node}"


def _pair(
    saved: dict[Node, Place], fresh: dict[Node, Place]
) -> tuple[list[Pair], list[str]]:
    """The old and new states that belong together, and notes on those that may."""
    pairs: list[Pair] = []

    def groups(key: Callable[[Node, Place], Hashable]) -> list[Group]:
        found: dict[Hashable, Group] = collections.defaultdict(lambda: ([], []))
        for side, clippers in enumerate((saved, fresh)):
            for node, place in clippers.items():
                if all(node is not pair[side] for pair in pairs):
                    found[key(node, place)][side].append(node)
        return [group for group in found.values() if all(group)]

    def pair_in_order(olds: list[Node], news: list[Node], is_clear: bool) -> None:
        if not is_clear:
            raise ValueError(
                f"It is ambiguous which state in `saved` ({', '.join(map(str, olds))}) "
                f"belongs to which in `fresh` ({', '.join(map(str, news))}), because "
                "no name tells them apart. Give each clipper that should start afresh "
                "a new `name`, and `stats=True`."
            )
        pairs.extend(zip(olds, news, strict=True))

    # In the same place, where their order tells equal names apart.
    for olds, news in groups(lambda node, place: (_identity(node), place)):
        pair_in_order(olds, news, len(olds) == len(news))
    # Moved.
    for olds, news in groups(lambda x, place: (_identity(x), _branch(x, place))):
        pair_in_order(olds, news, len(olds) == len(news) == 1)
    # With `stats` turned on or off, so that only one of the two has a name.
    for olds, news in groups(lambda node, place: (_kind(node), place)):
        if len(olds) == len(news):
            pairs += (p for p in zip(olds, news, strict=True) if not all(map(_name, p)))

    notes = []
    for olds, news in groups(lambda node, _: node.role):  # All that is left.
        for old, new in itertools.product(olds, news):
            if _identity(old) == _identity(new):
                reason = "it has moved to other weights"
            elif _kind(old) == _kind(new) and not (_name(old) and _name(new)):
                reason = "with `stats=False` only an unchanged place shows that"
            else:
                continue
            notes.append(
                f"{_label(new)} starts afresh. It may continue {old}, but {reason}."
            )
    return pairs, notes


def _parts(node: Node) -> dict[Path, Leaves]:
    """Its own leaves, in the groups that are carried over whole or not at all."""
    parts: dict[Path, Leaves] = collections.defaultdict(dict)
    for field in sorted(node.fields - {"inner_state"}):
        for keys, leaf in node[field].leaves().items():
            path, length = (field, *keys), 1
            if field != "history":
                length = len(path)
            elif keys[0] == "watch":
                length = 2 + sum(key in _DIVIDED for key in keys[:-1])
            parts[path[:length]][path[length:]] = leaf
    return parts


def _shapes(leaves: Leaves) -> dict[Path, tuple[int, ...]]:
    return {keys: np.shape(leaf.value) for keys, leaf in leaves.items()}


def _check_device_axes(saved: Node, fresh: Node) -> None:
    """Every state has a count, so any axis that all of its leaves have was added."""
    was, now = (min(_shapes(x.leaves()).values(), key=len) for x in (saved, fresh))
    if was != now:
        raise ValueError(
            f"{_label(saved)} has the leading axes {was}, but `fresh` has {now}. "
            + DEVICE_REMEDY
        )


def _has_other_layers(saved: Node, fresh: Node) -> bool:
    """Whether the metrics show that the two histories are about other norms."""
    if not (saved["clip_metrics"].fields and fresh["clip_metrics"].fields):
        return False
    old, new = (x["clip_metrics"][min(_name(x))] for x in (saved, fresh))
    olds, news = (_shapes(x["leaf_norm"].leaves()).items() for x in (old, new))
    history = fresh["history"].fields
    if ("limit" in old.fields) != ("limit" in new.fields):  # Another `per_leaf`.
        return True
    if history & {"leaves", "rule"} and "limit" not in new.fields:
        # Masked leaves have slots too, so a mask may grow or shrink.
        return not (olds <= news or news <= olds)
    return olds != news and bool("watch" in history or (olds and news))


def _worst(rows: Leaves, keep: int) -> tuple[Leaves, bool]:
    """The worst incidents in `keep` rows, and whether others are left out."""
    severity = rows["severity",].value
    axis = np.ndim(severity) - 1  # `pmap` puts its devices first.

    def padded(column: Any) -> np.ndarray:
        widths = [(0, keep * (i == axis)) for i in range(np.ndim(column))]
        return np.pad(np.asarray(column), widths)

    # One order serves all devices, whose watchers are copies.
    lengths = padded(rows["length",].value)[(0,) * axis]
    first = rank(padded(severity)[(0,) * axis], lengths, np.where)
    order = np.sort(np.argsort(-first, kind="stable")[:keep])
    worst = {
        k: Node(x.path, padded(x.value).take(order, axis)) for k, x in rows.items()
    }
    return worst, bool(np.count_nonzero(first) > keep)


def _take_over(
    part: Path, olds: Leaves, news: Leaves, has_other_layers: bool
) -> tuple[Leaves, str | None]:
    """The leaves of one part that go on, and why any do not."""
    if olds.keys() != news.keys():
        return {}, "the new one has no place for such values"
    is_of_layers = part[-1] != "total" and part[-2:-1] != ("loss",)
    if has_other_layers and part[0] == "history" and is_of_layers:
        return {}, "that is about other layers, after a change such as of `mask`"
    if _shapes(olds) == _shapes(news):
        return olds, None
    if part[-2:] != ("incidents", "kept"):
        return {}, "the shapes differ, after a change such as of `window` or `stacks`"
    keep = _shapes(news)["severity",][-1]
    worst, has_more = _worst(olds, keep)
    return worst, f"only the worst {keep} fit" if has_more else None


def carry(
    saved: dict[Node, Place], fresh: dict[Node, Place]
) -> tuple[list[Pair], list[str]]:
    """The leaves of clippers and guards that go on, and notes on those that cannot."""
    states, notes = _pair(saved, fresh)
    pairs: list[Pair] = []
    for old, new in states:
        _check_device_axes(old, new)
        has_other_layers, places = _has_other_layers(old, new), _parts(new)
        lost = collections.defaultdict(list)
        for part, leaves in _parts(old).items():
            kept, reason = _take_over(part, leaves, places[part], has_other_layers)
            pairs += [(leaf, places[part][keys]) for keys, leaf in kept.items()]
            if reason and part[0] != "clip_metrics":  # Those are as `stats` asks.
                lost[reason].append("/".join(part))
        notes += (
            f"{_label(old)} loses {', '.join(x)}: {why}." for why, x in lost.items()
        )
    return pairs, notes
