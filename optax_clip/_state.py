"""The states of all transformations. Their fields and keys are a stored format."""

import warnings
from typing import Any, NamedTuple

import jax
import jax.export
import optax

History = dict[str, Any]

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


def foreign_state(owner: str, difference: str) -> str:
    """The message for a state that `owner` did not make."""
    return (
        f"`state` must come from the `init` of {owner}; {difference}. To change a "
        "clipper in mid-run, use `optax_clip.migrate(state, tx.init(params))`."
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


for _state in (ClipState, SkipState):
    jax.export.register_namedtuple_serialization(
        _state, serialized_name=f"optax_clip.{_state.__name__}"
    )
