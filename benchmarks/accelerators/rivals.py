"""What is compiled against what."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optax

import optax_clip as oc

_ADAMW = optax.adamw(1e-3)


class Rival(NamedTuple):
    build: Callable[[Any], optax.GradientTransformation]
    """From a value for `stacks` to the whole optimizer."""
    baseline: str | None = None
    most_work: float = 1.02
    is_drop_in: bool = False
    """Optax has the same clipper, so ours may add no kernel and no collective."""


def _before_adamw(clipper: Callable[[], Any]) -> Callable[[Any], Any]:
    return lambda stacks: optax.chain(clipper(), _ADAMW)


def _pair(label: str, name: str, limit: float, most: float = 1.02) -> dict[str, Rival]:
    def build(library: Any) -> Callable[[Any], Any]:
        return _before_adamw(lambda: getattr(library, name)(limit))

    baseline = f"optax-{label}"
    return {
        baseline: Rival(build(optax)),
        label: Rival(build(oc), baseline, most, is_drop_in=True),
    }


def _guarded(stats: Any) -> Any:
    return oc.skip_bad_steps(optax.chain(oc.zclip(stats=stats), _ADAMW))


def _guarded_agc() -> Any:
    return oc.skip_bad_steps(optax.chain(oc.adaptive_grad_clip(0.01), _ADAMW))


def _protected_without_timeline(stacks: Any) -> Any:
    clipped = optax.chain(oc.clip_by_global_norm(1.0), _ADAMW)
    return optax.chain(
        oc.watch(stacks=stacks), oc.skip_bad_steps(clipped, num_stds=None)
    )


def _stacked_agc(stacks: Any, stats: Any = True) -> Any:
    return optax.chain(oc.adaptive_grad_clip(0.01, stacks=stacks, stats=stats), _ADAMW)


def _protected_agc(stacks: Any) -> Any:
    agc = oc.adaptive_grad_clip(0.01, stacks=stacks)
    return oc.protect(_ADAMW, agc, stacks=stacks)


def _multi_steps(stacks: Any) -> Any:
    return optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), _ADAMW), 4)


_GLOBAL = "optax-global"
RIVALS = {
    "none": Rival(_before_adamw(optax.identity), _GLOBAL),
    **_pair("global", "clip_by_global_norm", 1.0),
    **_pair("agc", "adaptive_grad_clip", 0.01, 1.03),
    **_pair("rms", "clip_by_block_rms", 1.0),
    **_pair("value", "clip", 1.0),
    "zclip": Rival(_before_adamw(oc.zclip), _GLOBAL, 1.03),
    "auto_clip": Rival(_before_adamw(oc.auto_clip), _GLOBAL, 1.03),
    "adagc": Rival(_before_adamw(oc.adagc), _GLOBAL, 1.03),
    "leaves": Rival(
        _before_adamw(lambda: oc.clip_by_global_norm(1.0, stats="leaves")),
        _GLOBAL,
        1.03,
    ),
    "guarded": Rival(lambda stacks: _guarded("leaves"), _GLOBAL, 1.05),
    "watched": Rival(
        lambda stacks: optax.chain(oc.watch(stacks=stacks), _guarded(True)),
        _GLOBAL,
        1.05,
    ),
    "stacked-agc": Rival(_stacked_agc, "optax-agc", 1.03),
    "detailed-agc": Rival(
        lambda stacks: _stacked_agc(stacks, "details"), "optax-agc", 1.03
    ),
    "guarded-agc": Rival(lambda stacks: _guarded_agc(), "optax-agc", 1.03),
    "watched-agc": Rival(
        lambda stacks: optax.chain(oc.watch(stacks=stacks), _guarded_agc()),
        "optax-agc",
        1.03,
    ),
    "no-timeline": Rival(_protected_without_timeline, _GLOBAL, 1.03),
    "protected": Rival(lambda stacks: oc.protect(_ADAMW, stacks=stacks), _GLOBAL, 1.03),
    "protected-agc": Rival(_protected_agc, "optax-agc", 1.03),
    "optax-accumulated": Rival(_multi_steps),
    "accumulated": Rival(
        lambda stacks: oc.protect(_ADAMW, accumulate=4, stacks=stacks),
        "optax-accumulated",
        1.1,  # The guard reads the gradient before it may enter the mean.
    ),
}
MAIN_RIVALS = ("global", "agc", "protected", "protected-agc")
