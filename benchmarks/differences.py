"""Prints the README's table of inputs on which Optax and this library differ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_clip


def _clip(library: Any, grads: Any, limit: float = 1.0, **options: Any) -> Any:
    return library.clip_by_global_norm(limit, **options).update(grads, None)[0]


def _many_leaves(library: Any) -> Any:
    clipped = _clip(library, [jnp.ones(1, jnp.bfloat16)] * 1000)
    return np.linalg.norm(np.array(clipped, float)).round(2)


def _agc(library: Any) -> Any:
    grads = jnp.array([30, 40], jnp.float16)
    return library.adaptive_grad_clip(0.01).update(grads, None, 10 * grads)[0]


def _shards(library: Any) -> Any:
    options: dict[str, Any] = {"specs": jax.P("d")} if library is optax_clip else {}
    shards = jnp.array([[3.0], [4.0]])
    return jax.pmap(lambda shard: _clip(library, shard, **options), "d")(shards).ravel()


CASES: dict[str, Callable[[Any], Any]] = {
    "float16 `[300, 400]`": lambda m: _clip(m, jnp.array([300, 400], jnp.float16)),
    "float32 `[3e38, 3e38]`": lambda m: _clip(m, jnp.array([3e38, 3e38])),
    "1,000 bfloat16 leaves `[1]`: the norm afterwards": _many_leaves,
    '`[3]` and `[4]` on two devices (we take `specs=P("d")`)': _shards,
    "`[3, 4]` with a limit of -1": lambda m: _clip(m, jnp.array([3.0, 4.0]), -1.0),
    "AGC(0.01): float16 `[30, 40]`, weights `[300, 400]`": _agc,
}


def _outcome(case: Callable[[Any], Any], library: Any) -> str:
    try:
        result = np.asarray(case(library), float)
    except ValueError as error:
        return f"`{type(error).__name__}`"
    numbers = ", ".join(f"{value:.3g}" for value in result.ravel())
    return f"`[{numbers}]`" if result.ndim else f"`{numbers}`"


def table() -> str:
    rows = [
        f"| {name} | {_outcome(case, optax)} | {_outcome(case, optax_clip)} |"
        for name, case in CASES.items()
    ]
    return "\n".join(["| input | Optax | optax_clip |", "|---|---|---|", *rows])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    print(table())
