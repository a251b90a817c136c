"""Finds the norm, the loss and the step among the names of a log's columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from optax_clip._reporting._words import listed, quoted

_TRAIN = "((train|training|trainer|train_inner|learning|optim|optimizer)[/_])?"


class Kind(NamedTuple):
    """What a column may stand for."""

    noun: str
    flag: str
    usual: tuple[str, ...]
    """Patterns of its usual names. The first that fits any column decides."""
    hint: str
    """A pattern within the names that are worth offering if no usual one is there."""


NORM = Kind(
    "gradient norm",
    "--norm",
    (
        f"{_TRAIN}raw_grad_norm",  # MaxText's `grad_norm` is the one after clipping.
        f"{_TRAIN}((global_|total_)?grad(ient)?s?[/_]?|g|global_|total_)?norm",
        # The names that `metrics` gives, in the order of a chain.
        r"([^/]*/)?[^/]*watch[^/]*/norm",
        r"([^/]*/)?[^/]*skip[^/]*/norm",
        r"([^/]*/)?[^/]*(clip|adagc)[^/]*/norm",
    ),
    "norm|grad",
)
LOSS = Kind(
    "loss",
    "--loss",
    (
        "((train|training|learning)/)?loss",
        # Beside `loss`, Hugging Face's `train_loss` is the mean over the whole run.
        f"{_TRAIN}(lm_)?loss(_step)?|loss[/_]train",
    ),
    "loss",
)
STEP = Kind(
    "step",
    "--step-column",
    (
        f"{_TRAIN}global_step(/max_steps)?",
        f"{_TRAIN}steps?",
        f"{_TRAIN}(iter|iteration|num_updates)",
        "_step",  # W&B counts the calls of `log`.
    ),
    "step|iter",
)
# MLflow exports a row for each value, with the metric's name and its run beside it.
METRIC, VALUE, RUN = "key|metric|tag", "value", "run_id|run_uuid"
# These counters of `metrics` rise in a step that is not finite.
COUNTER = "(.*/)?(nonfinite|skipped)_steps"


class Flags(NamedTuple):
    """The names of the columns that the user chose."""

    norm: str | None = None
    loss: str | None = None
    step: str | None = None

    def may_need(self, name: str) -> bool:
        """Whether a reader must keep the values of a column."""
        patterns = *NORM.usual, *LOSS.usual, *STEP.usual, METRIC, VALUE, RUN, COUNTER
        return any(fits(name, pattern) for pattern in patterns) or any(
            _is_meant(name, flag) for flag in self if flag is not None
        )


def run_of(name: str) -> str:
    """W&B's charts export a column as "run - metric"."""
    return name.rpartition(" - ")[0]


def _spelling(name: str) -> str:
    return re.sub(r"[\s.-]+", "_", name.rpartition(" - ")[2].strip().lower())


def fits(name: str, pattern: str) -> bool:
    return re.fullmatch(pattern, _spelling(name)) is not None


def _is_meant(name: str, flag: str) -> bool:
    return _spelling(name) == _spelling(flag) and run_of(flag) in ("", run_of(name))


def candidates(kind: Kind, names: Sequence[str]) -> list[str]:
    """The names to offer when none is a usual one."""
    return [
        name
        for name in names
        if re.search(kind.hint, _spelling(name)) and not fits(name, ".*__(min|max)")
    ]


def choose(kind: Kind, names: Sequence[str], flag: str | None) -> str | None:
    """The one of `names` that `flag` means or that is usual, or else `None`."""
    if flag is None:
        tiers = ([x for x in names if fits(x, pattern)] for pattern in kind.usual)
        matches = next(filter(None, tiers), [])
    else:
        matches = [flag] if flag in names else [x for x in names if _is_meant(x, flag)]
        if not matches:
            raise ValueError(
                f"It has no values in a column {quoted(flag)}. For {kind.flag}, choose "
                f"among {listed(candidates(kind, names) or names)}."
            )
    if len(matches) > 1:
        raise ValueError(
            f"Several columns could be the {kind.noun}: {listed(matches)}. Choose one "
            f"with {kind.flag}."
        )
    return matches[0] if matches else None
