"""Finds the norm, the loss and the step among the names of a log's columns."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from optax_clip._reporting._words import listed, quoted

_TRAIN = "((train|training|trainer|train_inner|learning|optim|optimizer)[/_])?"
# Any prefix, unless it makes the column an evaluation, an extreme or a setting.
_ANY = r"(?!(.*[/_])?(eval|val|valid\w*|evaluation|test|best|max|min)[/_])(.*[/_])?"
_NORM = (
    "((global|total)_)?(grad(ient)?s?[/_]?((l?2(_0)?|global|total)_|g)?norms?|g_?norm"
    "|l2_grads?)([/_](total|global))?(_step)?"
)
_RAW, _CUT = (
    "(raw|unclipped|(pre|before)_?clip[a-z]*)",
    "(clipped|(post|after)_?clip[a-z]*)",
)
_BEFORE = f"({_RAW}_{_NORM}|{_NORM}[/_]{_RAW})"
AFTER_CLIPPING = f"{_ANY}({_CUT}_{_NORM}|{_NORM}[/_]{_CUT})"
_WHOLE = "(train|training|total|global|reduced|avg|mean|ce|cross_?entropy|lm|nll)"
_LOSS = f"({_WHOLE}_?)*loss(es)?([/_]({_WHOLE}|step))?"


class Kind(NamedTuple):
    """What a column may stand for."""

    noun: str
    flag: str
    usual: tuple[str, ...]
    """Patterns of its usual names. The first that fits any column decides."""
    possible: tuple[str, ...]
    """Patterns that come next, of which one must fit exactly one column."""
    hint: str
    """A pattern within the names that are worth offering if none was taken."""


NORM = Kind(
    "gradient norm",
    "--norm",
    (
        _TRAIN + _BEFORE,
        f"{_TRAIN}((global_|total_)?grad(ient)?s?[/_]?|g|global_|total_)?norm",
        # The names that `metrics` gives, in the order of a chain.
        r"([^/]*/)?[^/]*watch[^/]*/norm",
        r"([^/]*/)?[^/]*skip[^/]*/norm",
        r"([^/]*/)?[^/]*(clip|adagc)[^/]*/norm",
        f"{_TRAIN}({_NORM}|norms)",
    ),
    (
        _ANY + _BEFORE,
        f"(?!.*clip(ped)?_grad){_ANY}{_NORM}",
        f"{_ANY}{_NORM}[/_](mean|avg|epoch)",
        AFTER_CLIPPING,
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
    # Only words for the whole loss may qualify it: a `kl_loss` need not fall.
    (_TRAIN + _LOSS, f"(?!.*samples/){_ANY}(?<!_){_LOSS}"),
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
    (f"{_TRAIN}(iters|iterations)",),
    "step|iter",
)
EPOCH = f"{_TRAIN}(current_)?(epochs?|ep)"
# MLflow exports a row for each value, with the metric's name beside it.
METRIC, VALUE, IS_NAN = "key|metric|tag", "value", "is_nan"
RUN = "(run|trial|experiment|exp)(_?(id|uuid|name))?|id"
# These often tell runs apart, but may also change within one.
SETTING = "name|seed|rank|fold|model|optimizer|method|variant|config"
# These counters of `metrics` rise in a step that is not finite.
COUNTER = "(.*/)?(nonfinite|skipped)_steps"


class Flags(NamedTuple):
    """The columns and the run that the user chose."""

    norm: str | None = None
    loss: str | None = None
    step: str | None = None
    run: str | None = None

    def may_need(self, name: str) -> bool:
        """Whether a reader must keep the values of a column."""
        name = name.removesuffix("__MAX")
        patterns = [EPOCH, METRIC, VALUE, IS_NAN, RUN, SETTING, COUNTER]
        for kind, flag in ((NORM, self.norm), (LOSS, self.loss), (STEP, self.step)):
            if flag is None:
                patterns += *kind.usual, *kind.possible
            elif _is_meant(name, flag):
                return True
        return any(fits(name, pattern) for pattern in patterns)


def run_of(name: str) -> str:
    """W&B's charts export a column as "run - metric"."""
    return name.rpartition(" - ")[0]


def _spelling(name: str) -> str:
    return re.sub(r"[\s.-]+", "_", name.rpartition(" - ")[2].strip().lower())


def fits(name: str, pattern: str) -> bool:
    return re.fullmatch(pattern, _spelling(name)) is not None


def _is_meant(name: str, flag: str) -> bool:
    runs = {run_of(name), run_of(flag)} - {""}
    return _spelling(name) == _spelling(flag) and len(runs) < 2


def candidates(kind: Kind, names: Sequence[str]) -> list[str]:
    """The names to offer. Those of single layers are long, and so come last."""
    hinted = (x for x in names if re.search(kind.hint, _spelling(x)))
    return sorted((x for x in hinted if not fits(x, ".*__(min|max)")), key=len)


def choose(kind: Kind, names: Sequence[str], flag: str | None) -> str | None:
    """The one of `names` that `flag` means or that fits best, or else `None`."""

    def best(patterns: Sequence[str]) -> list[str]:
        tiers = ([x for x in names if fits(x, pattern)] for pattern in patterns)
        return next(filter(None, tiers), [])

    if flag is not None:
        matches = [flag] if flag in names else [x for x in names if _is_meant(x, flag)]
        if not matches:
            raise ValueError(
                f"It has no values in a column {quoted(flag)}. For {kind.flag}, choose "
                f"among {listed(candidates(kind, names) or names)}."
            )
    elif not (matches := best(kind.usual)):
        matches = best(kind.possible)
        if len(matches) > 1 and kind is not NORM:  # A report can do without the others.
            return None
    if len(matches) > 1:
        raise ValueError(
            f"Several columns could be the {kind.noun}: {listed(matches)}. Choose one "
            f"with {kind.flag}."
        )
    return matches[0] if matches else None
