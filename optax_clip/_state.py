"""The states of all transformations. Their fields and keys are a stored format."""

from typing import Any, NamedTuple

import jax
import optax

History = dict[str, Any]


class ClipState(NamedTuple):
    """The state of a clipper.

    Attributes:
        step: The number of updates so far, for schedules.
        history: What a limit from history remembers.
        clip_metrics: `{name: {figure: scalar}}`, or empty under `stats=False`.
    """

    step: jax.Array
    history: History
    clip_metrics: dict[str, dict[str, Any]]


class SkipState(NamedTuple):
    """The state of `skip_bad_steps`."""

    history: History
    clip_metrics: dict[str, dict[str, Any]]
    inner_state: optax.OptState


class Figures(NamedTuple):
    """What one step of a clipper did."""

    norm: jax.Array
    clipped_norm: jax.Array
    clipped_fraction: jax.Array
    nonfinite: jax.Array


for _state in (ClipState, SkipState):
    jax.export.register_namedtuple_serialization(
        _state, serialized_name=f"optax_clip.{_state.__name__}"
    )
