"""Orbax checkpoints of the whole training state."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from examples.common.run import UsageError
from examples.nfnet.parallel import Devices
from examples.nfnet.step import State

FORMAT = 1


class Checkpoints:
    """The newest two, in `run/checkpoints/STEP`. Each appears whole or not at all.

    `state.step` is also the place in the data: see `batches`.
    """

    def __init__(self, run: Path, devices: Devices, *, writes: bool = True) -> None:
        self._devices = devices
        self._manager = ocp.CheckpointManager(
            run.resolve() / "checkpoints",
            options=ocp.CheckpointManagerOptions(
                max_to_keep=2,
                enable_async_checkpointing=False,
                cleanup_tmp_directories=writes,
                create=writes,
            ),
        )

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, state: State, unreadable: list[str]) -> None:
        if int(state.step) != self.latest:
            items = ocp.args.Composite(
                state=ocp.args.StandardSave(self._devices.to_mesh(state)._asdict()),
                notes=ocp.args.JsonSave({"format": FORMAT, "unreadable": unreadable}),
            )
            self._manager.save(int(state.step), args=items)

    def restore(self, like: State) -> tuple[State, list[str]]:
        """The latest state, on these devices whichever wrote it."""

        def read(**item: Any) -> Any:
            args = ocp.args.Composite(**item)
            return self._manager.restore(self.latest, args=args)[next(iter(item))]

        def target(leaf: Any) -> jax.ShapeDtypeStruct:
            sharding = self._devices.sharding(leaf)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        if self.latest is None:
            raise UsageError(f"{self._manager.directory} holds no checkpoint.")
        notes = read(notes=ocp.args.JsonRestore())
        if notes["format"] != FORMAT:
            raise UsageError(
                f"The checkpoint in {self._manager.directory} has format "
                f"{notes['format']}; this version reads {FORMAT}."
            )
        targets = jax.tree.map(target, like._asdict())
        state = State(**read(state=ocp.args.StandardRestore(targets)))
        return state, notes["unreadable"]
