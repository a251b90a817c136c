"""Times tracing and compiling beside Optax's, on one device and on a mesh."""

import argparse
import functools
import gc
import re
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_clip as oc
from benchmarks.accelerators import chips

_Build = Callable[[], optax.GradientTransformation]
_ADAMW = optax.adamw(1e-3)


def _clipped() -> optax.GradientTransformation:
    return optax.chain(oc.clip_by_global_norm(1.0), _ADAMW)


# In each race, the first is Optax's, by which the others are divided.
_STEPS: dict[str, _Build] = {
    "Optax's global clip": lambda: optax.chain(optax.clip_by_global_norm(1.0), _ADAMW),
    "ours": _clipped,
    "with a guard": lambda: oc.skip_bad_steps(_clipped()),
    "with a watcher": lambda: optax.chain(oc.watch(), _clipped()),
    "with both": lambda: optax.chain(oc.watch(), oc.skip_bad_steps(_clipped())),
    "with both, without outliers": lambda: optax.chain(
        oc.watch(), oc.skip_bad_steps(_clipped(), num_stds=None)
    ),
    "protect": lambda: oc.protect(_ADAMW),
    "accumulate": lambda: oc.protect(_ADAMW, accumulate=4),
}
_WITHOUT_A_TWIN: dict[str, list[_Build]] = {
    "clip": [],
    "clip_by_global_norm": [oc.zclip, oc.auto_clip],
    "clip_by_block_rms": [oc.adagc],
    "adaptive_grad_clip": [],
}
_ALONE: list[dict[str, _Build]] = [
    {
        f"Optax's {name}": functools.partial(getattr(optax, name), 1.0),
        name: functools.partial(getattr(oc, name), 1.0),
        **{other.__name__: other for other in others},
    }
    for name, others in _WITHOUT_A_TWIN.items()
]
_LAYER = {
    "up": ((128, 512), P("data", "model")),
    "up_bias": ((512,), P("model")),
    "down": ((512, 128), P("model", "data")),
    "down_bias": ((128,), P()),
}


def _compile(
    build: _Build, params: Any, mesh: Mesh, applies: bool
) -> tuple[float, int]:
    """Processor seconds to trace and compile an update, and how often it gathers."""
    tx = optax.with_extra_args_support(build())
    state = jax.eval_shape(tx.init, params)
    state = jax.tree.map(lambda x: x.update(sharding=NamedSharding(mesh, P())), state)

    def step(params: Any, state: Any, grads: Any, loss: Any) -> Any:
        updates, state = tx.update(grads, state, params, value=loss)
        return optax.apply_updates(params, updates) if applies else updates, state

    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    compiled = jax.jit(step).lower(params, state, params, np.float32(0)).compile()
    seconds = time.process_time() - start
    gathers = r" (all-gather|all-to-all|collective-permute)(-start)?\("
    return seconds, len(re.findall(gathers, compiled.as_text() or ""))


def _race(rivals: dict[str, _Build], mesh: Mesh, leaves: int, repeats: int) -> None:
    """On one device the update is also applied."""
    is_single = mesh.size == 1
    layer = {
        key: jax.ShapeDtypeStruct(
            shape, jnp.float32, sharding=NamedSharding(mesh, spec)
        )
        for key, (shape, spec) in _LAYER.items()
    }
    params = [layer] * (leaves // len(layer))
    _compile(optax.identity, layer, mesh, is_single)  # Starts the compiler.
    rounds = [
        [_compile(build, params, mesh, is_single) for build in rivals.values()]
        for _ in range(repeats)
    ]
    times = np.median([[seconds for seconds, _ in each] for each in rounds], axis=0)
    for name, seconds, (_, gathers) in zip(rivals, times, rounds[0], strict=True):
        ratio = seconds / times[0]
        cells = mesh.size, leaves, name, f"{seconds:.1f}", f"{ratio:.2f}", gathers
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compiling", description=__doc__
    )
    add = parser.add_argument
    add("--leaves", nargs="*", type=int, default=[400], help="of a step with AdamW")
    add("--steps", nargs="+", choices=[*_STEPS][1:], default=[*_STEPS][1:])
    add("--sharded-leaves", nargs="*", type=int, default=[152], help="of a clipper")
    add("--axes", choices=["Auto", "Explicit"], default="Auto")
    add("--repeats", type=int, default=3)
    add("--chip", choices=["cpu", "H100", "v5e"], default="cpu")
    args = parser.parse_args()
    if args.chip == "cpu":
        jax.config.update("jax_num_cpu_devices", 8)
        devices = jax.devices("cpu")
    else:
        chips.configure()
        devices = chips.devices(args.chip)
    names, kinds = ("data", "model"), (getattr(AxisType, args.axes),) * 2
    single = Mesh(np.reshape(devices[:1], (1, 1)), names)
    mesh = Mesh(np.reshape(devices, (2, -1)), names, kinds)

    print(f"JAX {jax.__version__}, {args.chip}, {args.axes} axes.\n")
    print("| devices | leaves | program | seconds | ÷ Optax | gathers |")
    print("|--:|--:|---|--:|--:|--:|")
    steps = {name: _STEPS[name] for name in [next(iter(_STEPS)), *args.steps]}
    for leaves in args.leaves:
        _race(steps, single, leaves, args.repeats)
    for leaves in args.sharded_leaves:
        for rivals in _ALONE:
            _race(rivals, mesh, leaves, args.repeats)


if __name__ == "__main__":
    main()
