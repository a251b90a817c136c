"""Measures `optax-clip report` on a large checkpoint, and on a long log of each form.

Each file is written to a temporary folder, read by the command in a process of its own,
and deleted. The time includes Python's start and all imports.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tensorboard.compat.proto.event_pb2 import Event

import optax_clip as oc
from optax_clip._reporting._files._events import checksum

Writer = Callable[[Path, int], Path]


def _state(megabytes: int) -> dict[str, Any]:
    """Adam's two moments take `megabytes`, over 100 layers of random numbers."""
    rng, length = np.random.default_rng(0), megabytes * 10**6 // (2 * 100 * 4)
    params = {f"layer{i}": rng.random(length, np.float32) for i in range(100)}
    tx = oc.protect(optax.adam(1e-3))
    _, state = jax.jit(tx.update)(params, tx.init(params), params)
    return {"params": params, "opt_state": state}


def orbax(folder: Path, megabytes: int) -> Path:
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(folder) as manager:
        manager.save(1, args=ocp.args.StandardSave(_state(megabytes)))
    return folder


def flax(folder: Path, megabytes: int) -> Path:
    from flax import serialization

    (folder / "state.msgpack").write_bytes(serialization.to_bytes(_state(megabytes)))
    return folder / "state.msgpack"


def _rows(count: int) -> Iterator[dict[str, Any]]:
    noise = np.random.default_rng(0).lognormal(0, 0.1, (count, 2)).tolist()
    for step, (loss, norm) in enumerate(noise):
        yield {"step": step, "loss": 2.5 * loss, "grad_norm": 0.5 * norm, "lr": 3e-4}


def csv(folder: Path, count: int) -> Path:
    lines = (",".join(map(str, row.values())) for row in _rows(count))
    (folder / "log.csv").write_text("\n".join(["step,loss,grad_norm,lr", *lines]))
    return folder / "log.csv"


def json_lines(folder: Path, count: int) -> Path:
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, _rows(count))))
    return folder / "log.jsonl"


def trainer_state(folder: Path, count: int) -> Path:
    state = {"log_history": list(_rows(count))}
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))
    return folder / "trainer_state.json"


def _events(folder: Path, count: int, fields: Callable[[float], dict]) -> Path:
    """Each value is an event, as from a `SummaryWriter`, which would take minutes."""
    with (folder / "events.out.tfevents.0").open("wb") as file:
        for row in _rows(count):
            step = row.pop("step")
            for name, value in row.items():
                event = Event(wall_time=1.7e9, step=step)
                event.summary.value.add(tag=f"train/{name}", **fields(value))
                record = event.SerializeToString()
                for part in (struct.pack("<Q", len(record)), record):
                    file.write(part + struct.pack("<I", checksum(part)))
    return folder


def tensorboard_scalars(folder: Path, count: int) -> Path:
    return _events(folder, count, lambda value: {"simple_value": value})


def tensorboard_tensors(folder: Path, count: int) -> Path:
    """The form of TensorFlow 2."""

    def fields(value: float) -> dict[str, Any]:
        tensor = {"dtype": "DT_FLOAT", "tensor_content": struct.pack("<f", value)}
        return {
            "tensor": tensor,
            "metadata": {"plugin_data": {"plugin_name": "scalars"}},
        }

    return _events(folder, count, fields)


def measure(write: Writer, size: int) -> str:
    with tempfile.TemporaryDirectory() as name:
        # A child's peak memory starts from its parent's, so the parent stays small.
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            path = pool.submit(write, Path(name), size).result()
        on_disk = sum(x.stat().st_size for x in Path(name).rglob("*") if x.is_file())
        command = [sys.executable, "-m", "optax_clip", "report", str(path)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The command failed for {write.__name__}.")
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    return (
        f"| {write.__name__} | {size:,} | {on_disk / 1e6:,.0f} "
        f"| {seconds:.1f} | {peak / 1e6:,.0f} |"
    )


def main() -> None:
    checkpoints = [orbax, flax]
    logs = [csv, json_lines, trainer_state, tensorboard_scalars, tensorboard_tensors]
    writers = {write.__name__: write for write in checkpoints + logs}
    parser = argparse.ArgumentParser("python -m benchmarks.files", description=__doc__)
    parser.add_argument("--forms", nargs="+", choices=writers, default=list(writers))
    parser.add_argument("--megabytes", type=int, default=2000, help="of moments")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    args = parser.parse_args()
    print("| form | MB of moments, or rows | MB on disk | CPU seconds | peak MB |")
    print("|---|--:|--:|--:|--:|")
    for write in map(writers.__getitem__, args.forms):
        for size in [args.megabytes] if write in checkpoints else args.rows:
            print(measure(write, size), flush=True)


if __name__ == "__main__":
    main()
