"""Validation and documentation of the arguments that several functions share."""

import inspect
import math
import numbers
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Scalar = float | jax.Array | np.ndarray | np.number
Limit = Scalar | Callable[[jax.Array], Any] | None
Nonfinite = Literal["propagate", "zero", "raise"]


def static_hint(name: str) -> str:
    return f"Under `optax.inject_hyperparams`, list {name!r} in `static_args`."


def check_static(name: str, value: Any) -> None:
    if isinstance(value, jax.Array):
        raise ValueError(
            f"`{name}` must be a Python value, not the array {value!r}. "
            + static_hint(name)
        )


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(type(value) is type(each) and value == each for each in choices):
        valid = ", ".join(map(repr, choices))
        raise ValueError(f"`{name}` must be one of {valid}; got {value!r}.")


def check_name(name: str, value: Any) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"`{name}` must be a non-empty string; got {value!r}.")


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def known_number(name: str, value: Any) -> float | None:
    """The value of a scalar argument, or `None` if it is traced."""
    is_array = isinstance(value, (jax.Array, np.ndarray, np.generic))
    if isinstance(value, bool) or not (is_array or isinstance(value, numbers.Real)):
        raise TypeError(f"`{name}` must be a number; got {value!r}.")
    if np.shape(value):
        raise ValueError(
            f"`{name}` must be a scalar; got {value!r} of shape {np.shape(value)}."
        )
    # `optax.inject_hyperparams` makes numbers complex when the parameters are.
    return None if isinstance(value, jax.core.Tracer) else complex(value).real


def check_number(
    name: str, value: Any, is_valid: Callable[[float], bool], expected: str
) -> None:
    number = known_number(name, value)
    if number is not None and not is_valid(number):
        raise ValueError(f"`{name}` must be {expected}; got {value!r}.")


def check_limit(name: str, limit: Limit, *, schedule: bool = True) -> None:
    if limit is not None and not (schedule and callable(limit)):
        expected = "zero or more (`None` switches clipping off)"
        check_number(name, limit, lambda number: number >= 0, expected)


def check_ord(ord: Any) -> float:
    check_static("ord", ord)
    if ord is None:
        return 2.0
    is_real = isinstance(ord, numbers.Real) and not isinstance(ord, bool)
    if not (is_real and ord >= 1):
        raise ValueError(f"`ord` must be a number from 1 to `inf`; got {ord!r}.")
    return float(ord)


def check_fraction(name: str, value: Scalar) -> None:
    check_number(name, value, lambda x: 0 <= x <= 1, "from 0 to 1")


def check_positive(name: str, value: Scalar) -> None:
    check_number(name, value, lambda x: 0 < x < math.inf, "positive and finite")


def check_warmup(steps: Scalar) -> None:
    expected = "a whole number of at least 1"
    check_number("warmup_steps", steps, lambda x: x >= 1 and x.is_integer(), expected)


def check_length(name: str, length: Any, *, default: int, least: int = 1) -> int:
    check_static(name, length)
    if length is None:
        return default
    if not is_integer(length) or length < least:
        raise ValueError(
            f"`{name}` must be an integer of at least {least}; got {length!r}."
        )
    return int(length)


def as_float(value: Any, dtype: Any) -> Any:
    """Casts a scalar argument to `dtype`. A value out of its range becomes inf."""
    if isinstance(value, jax.Array):
        return jnp.real(value).astype(dtype)
    with np.errstate(over="ignore"):
        return np.asarray(np.real(value), dtype)


def unlimited(dtype: Any) -> float:
    """The value for "no limit": inf, or the largest float under `jax_debug_infs`."""
    is_debugging = jax.config.values["jax_debug_infs"]
    return float(jnp.finfo(dtype).max) if is_debugging else math.inf


def as_limit(value: Any, dtype: Any) -> jax.Array:
    """Casts a limit to `dtype`. A traced limit cannot raise, so it is clamped at 0."""
    limit = as_float(math.inf if value is None else value, dtype)
    # Use NumPy for constants, so that `jax_debug_infs` never sees the inf.
    where: Any = jnp.where if isinstance(limit, jax.Array) else np.where
    limit = where(limit > unlimited(dtype), unlimited(dtype), limit)
    return jnp.asarray(where(limit < 0, 0, limit))


_Function = TypeVar("_Function", bound=Callable[..., Any])

_OPTIONS = {
    "ord": "The order of the norm: any p from 1 to `inf`. `None` means 2.",
    "stacks": "For a scanned model, `{pattern: axis or axes}` or `unit_axes(model)`. "
    "Each index along those axes is then a leaf of its own, named like `kernel[3]`.",
    "mask": "Which leaves to act on: a path pattern or a list of them, the result of "
    "`select`, an NNX variable type, or a tree of bools or a function that gives one. "
    "The others pass through, and do not count toward the norm. `None` means all.",
    "nonfinite": "What happens to values that are clipped together with NaN or inf. "
    '"propagate" makes them NaN, "zero" makes them zero, and "raise" raises a '
    "`RuntimeError` that names the leaf.",
    "specs": "Inside `shard_map` or `pmap`, the `PartitionSpec` of the leaves, or a "
    "tree of them, so that a norm covers all shards. `jit` needs none.",
    "stats": 'Whether the state keeps `metrics`. "leaves" adds the norm of each leaf. '
    'For a clipper of leaves or units, "details" also adds what it did to each leaf.',
    "name": "The prefix of the metrics. It is part of a checkpoint.",
}


def explain_options(function: _Function) -> _Function:
    """Appends the shared options that `function` takes to its docstring's `Args`."""
    text = inspect.getdoc(function) or ""
    wrap = textwrap.TextWrapper(84, initial_indent=" " * 4, subsequent_indent=" " * 8)
    added = "".join(
        f"{wrap.fill(f'{name}: {_OPTIONS[name]}')}\n"
        for name in inspect.signature(function).parameters
        if name in _OPTIONS and f"\n    {name}:" not in text
    )
    function.__doc__ = re.sub(r"Args:\n(?: .*\n)+", lambda m: m[0] + added, text)
    return function
