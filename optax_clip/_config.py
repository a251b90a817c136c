"""Builds transformations from plain data. Nothing in it is evaluated or imported."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import optax

from optax_clip._clippers._adagc import adagc
from optax_clip._clippers._agc import adaptive_grad_clip
from optax_clip._clippers._guard import skip_bad_steps
from optax_clip._clippers._history import auto_clip, clip_by_rule
from optax_clip._clippers._norm import (
    clip_by_block_rms,
    clip_by_global_norm,
    clip_by_leaf_norm,
)
from optax_clip._clippers._value import clip, clip_by_value
from optax_clip._clippers._zclip import zclip
from optax_clip._protect import protect
from optax_clip._tree._masks import select
from optax_clip._watcher._watch import watch

_Factory = Callable[..., optax.GradientTransformationExtraArgs]
_MOST_NESTING, _MOST_VALUES = 32, 100_000
_FACTORIES: tuple[_Factory, ...] = (
    clip,
    clip_by_value,
    clip_by_global_norm,
    clip_by_leaf_norm,
    clip_by_block_rms,
    adaptive_grad_clip,
    auto_clip,
    zclip,
    adagc,
    clip_by_rule,
    skip_bad_steps,
    watch,
    protect,
)
_TYPES: dict[str, _Factory] = {factory.__name__: factory for factory in _FACTORIES} | {
    "value": clip_by_value,
    "global_norm": clip_by_global_norm,
    "agc": adaptive_grad_clip,
}
_WORDS = {"null": None, "none": None, "true": True, "false": False}


def _fold(word: Any) -> Any:
    return word.strip().lower().replace("-", "_") if isinstance(word, str) else word


def _is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _fold_keys(config: Mapping[Any, Any]) -> dict[Any, Any]:
    folded = {_fold(key): value for key, value in config.items()}
    if len(folded) < len(config):
        raise ValueError(f"A config gives a key twice, among {list(config)}.")
    return folded


def _check_keys(owner: str, given: Mapping[Any, Any], valid: Sequence[str]) -> None:
    for key in given:
        if key not in valid:
            raise ValueError(
                f"{owner} has no key {key!r}. The valid keys are {', '.join(valid)}."
            )


def _read_value(value: Any) -> Any:
    """Numbers and words that a file format left as strings."""
    if _is_list(value):
        return tuple(map(_read_value, value))
    if isinstance(value, Mapping):
        return {_read_patterns(key): _read_value(each) for key, each in value.items()}
    if not isinstance(value, str):
        return value
    for number in (int, float):
        try:
            return number(value.lower().replace(".inf", "inf"))
        except ValueError:
            continue
    return _WORDS.get(_fold(value), _fold(value))


def _read_patterns(value: Any) -> Any:
    # YAML reads the path component `0` as a number.
    if _is_list(value):
        return list(map(_read_patterns, value))
    return str(value) if type(value) is int else value


def _read_mask(mask: Any) -> Any:
    if not isinstance(mask, Mapping):
        return _read_patterns(mask)
    filters = _fold_keys(mask)
    _check_keys("`mask`", filters, ("include", "exclude"))
    return select(**{key: _read_patterns(value) for key, value in filters.items()})


def _read(key: str, value: Any) -> Any:
    if key in ("mask", "specs", "stacks") and _fold(value) in ("null", "none"):
        return None
    if key == "mask":
        return _read_mask(value)
    if key == "optimizer" and not hasattr(value, "init"):
        return _build(value)
    if key == "clip" and (isinstance(value, Mapping) or _is_list(value)):
        return value if hasattr(value, "init") else _build(value)
    if key in ("name", "loss_name", "specs", "optimizer", "rule", "history"):
        return value
    value = _read_value(value)
    is_count = key in ("window", "keep", "accumulate")
    if is_count and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def from_config(
    config: Mapping[str, Any] | Sequence[Mapping[str, Any]],
) -> optax.GradientTransformationExtraArgs:
    """Builds a transformation from a mapping, or a chain from a list of mappings.

    `type` names a transformation of this library, or is `value`, `global_norm` or
    `agc` for short (`value` is `clip` if given `max_delta`, else `clip_by_value`).
    The other keys are its arguments. Letter case is ignored except in
    patterns and names, and strings such as `"1e-3"`, `"inf"` and `"null"` are read
    as what they spell. `mask` is a pattern, a list of patterns, or a mapping with
    `include` and `exclude`. The `optimizer` of `protect` or `skip_bad_steps` is a
    transformation or a config in turn, and the `clip` of `protect` may be either.

    Args:
        config: Parsed YAML, JSON or TOML, of at most 100,000 values and nested at
            most 32 deep.

    Examples:
        >>> tx = oc.from_config({"type": "global_norm", "max_norm": "25e-1"})
        >>> tx.update(jnp.array([3.0, 4.0]), None)[0]
        Array([1.5, 2. ], dtype=float32)
    """
    _check_size(config)
    return _build(config)


def _check_size(config: Any) -> None:
    """A few lines of YAML can refer to themselves, or to each other a billion times."""
    pending, count = [(config, 1)], 1
    while pending:
        value, depth = pending.pop()
        if not (isinstance(value, Mapping) or _is_list(value)):
            continue
        if depth > _MOST_NESTING:
            raise ValueError(
                f"A config contains itself, or is nested over {_MOST_NESTING} deep."
            )
        if (count := count + len(value)) > _MOST_VALUES:
            raise ValueError(
                f"A config holds over {_MOST_VALUES:,} values, counting a part each "
                "time that it is referred to."
            )
        children = value.values() if isinstance(value, Mapping) else value
        pending += [(each, depth + 1) for each in children]


def _build(config: Any) -> optax.GradientTransformationExtraArgs:
    if _is_list(config):
        return optax.chain(*map(_build, config))
    if not isinstance(config, Mapping):
        raise TypeError(
            f"`config` must be a mapping or a list of them; got {config!r}."
        )
    arguments = _fold_keys(config)
    kind = arguments.pop("type", None)
    if not isinstance(kind, str) or _fold(kind) not in _TYPES:
        raise ValueError(
            f"A config's `type` must be one of {', '.join(_TYPES)}; got {kind!r}."
        )
    factory = _TYPES[_fold(kind)]
    if _fold(kind) == "value" and "max_delta" in arguments:
        factory = clip
    parameters = inspect.signature(factory).parameters
    _check_keys(factory.__name__, arguments, list(parameters))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise ValueError(f"The config of {factory.__name__} needs the key {key!r}.")
    return factory(**{key: _read(key, value) for key, value in arguments.items()})
