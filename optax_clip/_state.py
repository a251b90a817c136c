"""The states of all transformations. Their fields and keys are a stored format."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import optax

from optax_clip._arguments import check_choice, check_name
from optax_clip._tree._flat import FlatTree, is_inexact
from optax_clip._tree._leaves import Leaf, sum_dtype

History = dict[str, Any]
Record = dict[str, dict[str, Any]]
Stats = bool | Literal["leaves"]
DetailedStats = Stats | Literal["details"]

# The tables of a clipper with `stats="details"`. `metrics` leaves out `_trace`.
DETAILS = ("leaf_norm", "leaf_scale", "leaf_clipped_fraction", "_trace")
# A layer that keeps less than this share of its norm is cut hard.
HARD_CUT = 0.5

# The arrays of a history whose length is an argument.
_LENGTHS = {"recent": "window", "raw": "window", "severity": "keep"}


class ClipState(NamedTuple):
    """The state of a clipper, or of `watch`.

    Attributes:
        step: The number of updates so far, for schedules.
        history: What a limit from history remembers.
        clip_metrics: `{name: {metric: scalar}}`, or empty under `stats=False`.
    """

    step: jax.Array
    history: History
    clip_metrics: dict[str, dict[str, Any]]


class SkipState(NamedTuple):
    """The state of `skip_bad_steps`.

    Attributes:
        history: The recent norms and losses.
        clip_metrics: `{name: {metric: scalar}}`, or empty under `stats=False`.
        inner_state: The state of the guarded optimizer.
    """

    history: History
    clip_metrics: dict[str, dict[str, Any]]
    inner_state: optax.OptState


class LayerTrace(NamedTuple):
    """The last axis of an entry of `_trace`, which is zero for a masked leaf."""

    units: Any
    """How many groups of the layer are clipped separately."""
    steps: Any
    """The number of steps that the next three are averaged over."""
    log_scale: Any
    cut: Any
    """Whether the layer was cut hard."""
    floored: Any
    """The share of its units whose weights were below AGC's `eps`."""

    @classmethod
    def of(cls, entry: Any) -> "LayerTrace":
        return cls(*(entry[..., i] for i in range(len(cls._fields))))


def foreign_state(owner: str, difference: str) -> str:
    """The message for a state that `owner` did not make."""
    return (
        f"`state` must come from the `init` of {owner}; {difference}. To change a "
        "clipper in mid-run, use `optax_clip.migrate(state, lambda: tx.init(params))`."
    )


def check_history(owner: str, history: History, fresh: History) -> None:
    """Raises if `history` is another rule's, and warns if its window is another."""
    for outline in (sorted, jax.tree.structure):
        if outline(history) != outline(fresh):
            difference = f"its history holds {outline(history)}, not {outline(fresh)}"
            raise ValueError(foreign_state(owner, difference))
    for (keys, held), new in zip(
        jax.tree.leaves_with_path(history), jax.tree.leaves(fresh), strict=True
    ):
        setting = _LENGTHS.get(jax.tree_util.keystr(keys[-1:], simple=True))
        if setting and held.shape[:1] != new.shape[:1]:
            difference = (
                f"it was made with `{setting}={len(held)}`, which stays in force "
                f"instead of {new.shape[0]}"
            )
            warnings.warn(foreign_state(owner, difference), stacklevel=3)
            return


def leaf_name(path: str) -> str:
    return path or "root"


def unknown_leaves(owner: str, leaves: Sequence[Leaf], table: Any) -> str | None:
    """The message for leaves that a table of metrics has no place for, if any."""
    held = table if isinstance(table, Mapping) else {}
    unknown = [leaf.path for leaf in leaves if leaf_name(leaf.path) not in held]
    if not unknown:
        return None
    if all(f"fast/{path}".rstrip("/") in held for path in unknown):
        return (
            f"{owner} was initialized with `LookaheadParams`, but gets the gradient of "
            "the fast weights alone. Put it inside `optax.lookahead`, as in "
            "`optax.lookahead(optax_clip.protect(optimizer), ...)`."
        )
    shown = f"{list(map(leaf_name, unknown[:3]))}" + " and more" * (len(unknown) > 3)
    difference = (
        f"it has no place for {shown}. `init` and `update` need trees with the same "
        "paths"
    )
    return foreign_state(owner, difference)


class Recorder(NamedTuple):
    """Writes one transformation's `clip_metrics`."""

    name: str
    stats: Any
    floats: tuple[str, ...]
    """Metrics that each step overwrites."""
    counters: tuple[str, ...]
    """Metrics that count the steps for which a flag is set."""
    integers: tuple[tuple[str, int], ...] = ()
    """Integers that each step overwrites, with their first values."""
    tables: tuple[str, ...] = ()
    """Metrics with an entry for each leaf."""

    def checked(self, choices: Sequence[Any] = (True, False, "leaves")) -> "Recorder":
        check_choice("stats", self.stats, choices)
        check_name("name", self.name)
        return self._replace(tables=("leaf_norm",)) if self.stats == "leaves" else self

    def init(self, params: FlatTree, leaves: Sequence[Leaf]) -> Record:
        if not self.stats:
            return {}
        dtype = sum_dtype(params.values)
        entries: dict[str, Any] = {key: jnp.zeros((), dtype) for key in self.floats}
        entries |= {key: jnp.zeros((), jnp.int32) for key in self.counters}
        entries |= {key: jnp.int32(first) for key, first in self.integers}
        for key in self.tables:
            shapes = {x.path: x.stack_shape for x in leaves}
            if key == "_trace":
                # Masked leaves have an entry too, so that a report can extend the mask.
                every = itertools.compress(params.paths, map(is_inexact, params.values))
                width = len(LayerTrace._fields)
                shapes = {path: (*shapes.get(path, ()), width) for path in every}
            table = {leaf_name(k): jnp.zeros(x, dtype) for k, x in shapes.items()}
            # `optax.tree_map_params` needs the state of a tree without leaves to be a
            # prefix of the real one, which a leaf is and an empty dict is not.
            entries[key] = table if params.values else jnp.zeros((0,), dtype)
        return {self.name: entries}

    def check(self, record: Record, leaves: Sequence[Leaf]) -> None:
        """Raises if `record` is another's, and warns if it is for another `stats`."""
        if self.stats and record and list(record) != [self.name]:
            difference = (
                f"it holds metrics for {list(record)}, but this transformation is "
                f"named {self.name!r}"
            )
            raise ValueError(foreign_state(self.name, difference))
        if self.keeps(record, "leaf_norm"):
            self._check_table(record[self.name]["leaf_norm"], leaves)
        keys = {*self.floats, *self.counters, *dict(self.integers), *self.tables}
        held = {key for entries in record.values() for key in entries}
        if differing := sorted(held ^ (keys if self.stats else set())):
            difference = (
                f"it was made with another `stats`, and differs in {differing}. Only "
                "the metrics that it holds can be kept"
            )
            warnings.warn(foreign_state(self.name, difference), stacklevel=3)

    def _check_table(self, table: Any, leaves: Sequence[Leaf]) -> None:
        if not (isinstance(table, Mapping) and table):
            return
        shapes = {leaf_name(leaf.path): leaf.stack_shape for leaf in leaves}
        if shapes and shapes.keys().isdisjoint(table):  # Every norm would read 0.
            raise ValueError(unknown_leaves(self.name, leaves, table))
        for name, shape in shapes.items():
            if name in table and table[name].shape != shape:
                difference = f"it was made with other `stacks` for {name!r}"
                raise ValueError(foreign_state(self.name, difference))

    def keeps(self, record: Record, key: str) -> bool:
        """Whether `update` will record `key`. A state's structure never changes."""
        return bool(self.stats) and key in record.get(self.name, ())

    def update(self, record: Record, values: Mapping[str, Any]) -> Record:
        entries = dict(record[self.name])
        for key, old in entries.items():
            if key not in values:
                continue
            if key in self.counters:
                entries[key] = jnp.where(values[key], optax.safe_increment(old), old)
            elif isinstance(old, Mapping):
                entries[key] = {
                    path: jnp.asarray(values[key][path], each.dtype)
                    if path in values[key]
                    else jnp.zeros_like(each)
                    for path, each in old.items()
                }
            elif not isinstance(values[key], Mapping):
                entries[key] = jnp.asarray(values[key], old.dtype)
        return jax.lax.stop_gradient({self.name: entries})


for _state in (ClipState, SkipState):
    jax.export.register_namedtuple_serialization(
        _state, serialized_name=f"optax_clip.{_state.__name__}"
    )
