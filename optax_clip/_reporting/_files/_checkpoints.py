"""Loads this library's part of a checkpoint, and leaves weights and moments on disk."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._reporting._files._messages import FORMS, check_size, first_line
from optax_clip._reporting._state import needed
from optax_clip._reporting._words import listed
from optax_clip._tree._flat import Keys

MOST_LOADED_BYTES = 10**9
MOST_FLAX_BYTES = 50 * 10**9
ONLY_ONE_STEP = "It is one checkpoint. --step needs a folder of steps."

# Orbax names a step `12` or `prefix_12`, with a suffix until the step is complete.
_STEP_NAME = re.compile(r"(?:[A-Za-z].*?)?(\d+)(\.orbax-checkpoint-tmp.*)?")
# The key path of an array that stays on disk still shows the order of a chain.
_NOT_LOADED = jax.ShapeDtypeStruct((), np.float32)


class Checkpoint(NamedTuple):
    state: Any
    """Nested dicts and lists, with a placeholder for each array that is not loaded."""
    notes: list[str]


class _Unreadable(ValueError):
    """A checkpoint that is incomplete or damaged, so that an earlier one may serve."""


@contextlib.contextmanager
def _unreadable_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise errors of many types.
        raise _Unreadable(f"cannot be read ({first_line(error)}).") from None


def _check_loaded(size: int) -> None:
    what = "Its watchers, guards and clippers take"
    check_size(size, MOST_LOADED_BYTES, what, "Pass the restored state to `report`.")


def _items(folder: Path) -> list[Path]:
    """The trees of arrays in a step, or `folder` itself if it is one."""
    if (folder / "_METADATA").is_file():
        return [folder]
    return sorted(path.parent for path in folder.glob("*/_METADATA"))


def _steps(folder: Path) -> list[tuple[int, Path]]:
    """The steps of a `CheckpointManager`, complete or not, with the latest first."""
    if any((folder / name).exists() for name in ("_METADATA", "_CHECKPOINT_METADATA")):
        return []
    matches = (
        (_STEP_NAME.fullmatch(x.name), x) for x in folder.iterdir() if x.is_dir()
    )
    return sorted(((int(match[1]), x) for match, x in matches if match), reverse=True)


def is_orbax(folder: Path) -> bool:
    """Whether `folder` is a manager's root, a step or an item."""
    folders = [folder, *(path for _, path in _steps(folder))]
    return any(_items(x) or (x / "_CHECKPOINT_METADATA").exists() for x in folders)


def _is_complete(folder: Path) -> bool:
    """Orbax renames a complete step on a disk. In a bucket it only notes the time."""
    if ".orbax-checkpoint-tmp" in folder.name:
        return False
    try:
        metadata = json.loads((folder / "_CHECKPOINT_METADATA").read_bytes())
        is_committed = metadata["commit_timestamp_nsecs"] is not None
    except FileNotFoundError:  # An item has no such file.
        return True
    except (KeyError, TypeError, ValueError):
        return False
    # A copy that was interrupted may have that time, but lack an item.
    handlers = metadata.get("item_handlers")
    return is_committed and all(
        (folder / item / "_METADATA").is_file()
        for item, handler in (handlers.items() if isinstance(handlers, dict) else ())
        if re.search("Standard|PyTree", str(handler))
    )


def _keys(path: tuple[Any, ...]) -> Keys:
    return tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)


def _read_item(folder: Path) -> Any:
    import orbax.checkpoint as ocp
    from etils import epath

    # Unlike a manager, a handler never creates or cleans up a folder.
    handler, path = ocp.PyTreeCheckpointHandler(), epath.Path(folder.resolve())
    with _unreadable_on_error():
        stored = handler.metadata(path).tree
    leaves = {_keys(path): x for path, x in jax.tree.leaves_with_path(stored)}
    arrays = {
        keys: leaves[keys]
        for keys in needed(leaves)
        if getattr(leaves[keys], "dtype", None) is not None
    }
    _check_loaded(sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays.values()))
    target = jax.tree.map_with_path(
        lambda path, _: 0 if _keys(path) in arrays else ocp.PLACEHOLDER, stored
    )
    # NumPy arrays need none of the devices that wrote them.
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), target)
    with _unreadable_on_error():
        tree = handler.restore(path, args=ocp.args.PyTreeRestore(target, as_numpy))
    return jax.tree.map(lambda x: _NOT_LOADED if x is ocp.PLACEHOLDER else x, tree)


def _read_step(folder: Path) -> Any:
    items = _items(folder)
    if not (items and all(map(_is_complete, [folder, *items]))):
        raise _Unreadable("was only half written.")
    trees = {item.name: _read_item(item) for item in items}
    return trees if len(trees) > 1 else trees[items[0].name]


def read_orbax(folder: Path, step: int | None = None) -> Checkpoint:
    """From a manager's root, `step` or else the latest that can be read."""
    if not (steps := _steps(folder)):
        if step is not None:
            raise ValueError(ONLY_ONE_STEP)
        try:
            return Checkpoint(_read_step(folder), [])
        except _Unreadable as fault:
            raise ValueError(f"It {fault}") from None
    numbers = dict.fromkeys(number for number, _ in steps)
    if step not in (None, *numbers):
        raise ValueError(f"It has no step {step}. Its steps are {listed(numbers)}.")

    faults: list[str] = []
    for number, path in (x for x in steps if step in (None, x[0])):
        try:
            state = _read_step(path)
        except _Unreadable as fault:
            faults.append(f"Step {number} {fault}")
            continue
        return Checkpoint(
            state, [*faults[:3], f"This is the checkpoint of step {number}."]
        )
    raise ValueError(faults[0] + " No other step can be read." * (len(faults) > 1))


def is_flax(start: bytes) -> bool:
    """Whether a file starts with a MessagePack map that has entries."""
    return bool(start) and (0x80 < start[0] <= 0x8F or start[0] in (0xDE, 0xDF))


def _leaves(unpacker: Any, keys: Keys = ()) -> Iterator[Keys]:
    """The key path of each leaf. The caller must unpack or skip that leaf."""
    try:
        length = unpacker.read_map_header()
    except ValueError:  # The next value is no map, and has not been consumed.
        yield keys
        return
    for _ in range(length):
        yield from _leaves(unpacker, (*keys, str(unpacker.unpack())))


def read_flax(path: Path) -> Checkpoint:
    """Streams the file, where Flax's `msgpack_restore` would load all its arrays."""
    import msgpack

    check_size(path.stat().st_size, MOST_FLAX_BYTES, "It has", "Save it with Orbax.")

    def decode_array(code: int, data: bytes) -> np.ndarray:
        shape, dtype, buffer = msgpack.unpackb(data)
        return np.frombuffer(buffer, jnp.dtype(dtype)).reshape(shape)

    spans: dict[Keys, tuple[int, int]] = {}
    state: dict[Any, Any] = {}
    with path.open("rb") as file:
        try:
            unpacker = msgpack.Unpacker(file, max_buffer_size=2**31 - 1)
            for keys in _leaves(unpacker):
                start = unpacker.tell()
                unpacker.skip()
                spans[keys] = start, unpacker.tell() - start
            wanted = needed(spans)
            size = sum(spans[keys][1] for keys in wanted)
            for keys, (start, length) in spans.items():
                value = _NOT_LOADED
                if keys in wanted and size <= MOST_LOADED_BYTES:
                    file.seek(start)
                    value = msgpack.unpackb(file.read(length), ext_hook=decode_array)
                node = state
                for key in keys[:-1]:
                    node = node.setdefault(key, {})
                node[keys[-1]] = value
        except (msgpack.UnpackException, RecursionError, TypeError, ValueError):
            raise ValueError(
                f"It is cut off, or is no file of Flax's `to_bytes`. {FORMS}"
            ) from None
    _check_loaded(size)
    return Checkpoint(state, [])
