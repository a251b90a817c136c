"""Loads this library's part of a checkpoint, and leaves weights and moments on disk."""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_clip._reporting._files._messages import FORMS, check_size, first_line
from optax_clip._reporting._state import counters, needed
from optax_clip._reporting._words import listed
from optax_clip._tree._flat import Keys

MOST_LOADED_BYTES = 10**9
MOST_FLAX_BYTES = 50 * 10**9
_MORE_TRIES = 10
_MARKERS = "_METADATA", "_CHECKPOINT_METADATA"

# A step is named `12` or `prefix_12`. Orbax adds a suffix until it is complete.
_STEP_NAME = re.compile(r"([A-Za-z].*?)??(\d+)(\.orbax-checkpoint-tmp.*|\.msgpack)?")
# The number after such a prefix is no step.
_RUN_PREFIX = re.compile(r"(.*[_-])?(seed|run|trial|fold|rank|version|exp)[_=-]?", re.I)
# The key path of an array that stays on disk still shows the order of a chain.
_NOT_LOADED = jax.ShapeDtypeStruct((), np.float32)

Chooser = Callable[[Collection[Keys]], set[Keys]]
"""From all key paths to those whose arrays are to be loaded."""


class Checkpoint(NamedTuple):
    state: Any
    """Nested dicts and lists, with a placeholder for each array that is not loaded."""
    notes: list[str]
    has_steps: bool = False
    """Whether it is one of a folder of steps."""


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


def _is_orbax(path: Path) -> bool:
    """Whether `path` is a step or an item."""
    return (path / "_CHECKPOINT_METADATA").exists() or bool(_items(path))


def _is_flax(path: Path) -> bool:
    """Whether `path` is a file that starts with a MessagePack map that has entries."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(rb"[\x81-\x8f\xde\xdf]", file.read(1)) is not None


def _numbered(folder: Path) -> list[re.Match[str]]:
    """The names in a folder that are like those of its checkpoints."""
    if not folder.is_dir() or any((folder / x).exists() for x in _MARKERS):
        return []
    matches = [*filter(None, map(_STEP_NAME.fullmatch, sorted(os.listdir(folder))))]
    # Beside event files, Flax's files more likely lack the norms than the log does.
    has_events, prefixes = any(folder.glob("*tfevents*")), set()
    for match in matches:
        path = folder / match[0]
        with contextlib.suppress(FileNotFoundError):  # A manager has just deleted it.
            if _is_orbax(path) or (not has_events and _is_flax(path)):
                prefixes.add(match[1])
    return [match for match in matches if match[1] in prefixes]


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is one checkpoint, or a folder of steps."""
    if path.is_file():
        return _is_flax(path)
    return bool(_numbered(path)) or _is_orbax(path)


def _list_steps(folder: Path) -> list[tuple[int, Path]]:
    """The steps in a folder, complete or not, with the latest first."""
    matches = _numbered(folder)
    prefixes = {match[1] or "" for match in matches}
    if len(prefixes) > 1 or (
        len(matches) > 1 and any(map(_RUN_PREFIX.fullmatch, prefixes))
    ):
        matches.sort(key=lambda x: -int(x[2]))
        raise ValueError(
            "Its checkpoints are not the steps of one run. Pass one of "
            f"{listed(match[0] for match in matches)} within it."
        )
    return sorted(((int(x[2]), folder / x[0]) for x in matches), reverse=True)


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


def _read_item(folder: Path, choose: Chooser) -> Any:
    import orbax.checkpoint as ocp
    from etils import epath

    # Unlike a manager, a handler never creates or cleans up a folder.
    handler, path = ocp.PyTreeCheckpointHandler(), epath.Path(folder.resolve())
    with _unreadable_on_error():
        stored = handler.metadata(path).tree
    leaves = {_keys(path): x for path, x in jax.tree.leaves_with_path(stored)}
    arrays = {
        keys: leaves[keys]
        for keys in choose(leaves)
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


def _read_orbax(folder: Path, choose: Chooser) -> Any:
    items = _items(folder)
    if not (items and all(map(_is_complete, [folder, *items]))):
        raise _Unreadable("was only half written.")
    trees = {item.name: _read_item(item, choose) for item in items}
    return trees if len(trees) > 1 else trees[items[0].name]


def _leaves(unpacker: Any, keys: Keys = ()) -> Iterator[Keys]:
    """The key path of each leaf. The caller must unpack or skip that leaf."""
    try:
        length = unpacker.read_map_header()
    except ValueError:  # The next value is no map, and has not been consumed.
        yield keys
        return
    for _ in range(length):
        yield from _leaves(unpacker, (*keys, str(unpacker.unpack())))


def _read_flax(path: Path, choose: Chooser) -> Any:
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
            wanted = choose(spans)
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
            raise _Unreadable(
                f"is cut off, or is no file of Flax's `to_bytes`. {FORMS}"
            ) from None
    _check_loaded(size)
    return state


def _read_step(path: Path, choose: Chooser = needed) -> Any:
    """The state in one checkpoint, which a manager may delete meanwhile."""
    try:
        return (_read_flax if path.is_file() else _read_orbax)(path, choose)
    except FileNotFoundError:
        raise _Unreadable("was deleted while it was read.") from None


def read_checkpoint(path: Path, step: int | None = None) -> Checkpoint:
    """From a folder of steps, `step` or else the latest that can be read."""
    if not (steps := _list_steps(path)):
        if step is not None:
            raise ValueError("It is one checkpoint. --step needs a folder of steps.")
        try:
            return Checkpoint(_read_step(path), [])
        except _Unreadable as fault:
            raise ValueError(f"It {fault}") from None
    numbers = dict.fromkeys(number for number, _ in steps)
    if step not in (None, *numbers):
        raise ValueError(f"It has no step {step}. Its steps are {listed(numbers)}.")

    faults: dict[Path, str] = {}
    # A manager may replace every step during one read, so each try lists them anew.
    for _ in range(len(steps) + _MORE_TRIES):
        untried = [x for x in steps if step in (None, x[0]) and x[1] not in faults]
        if not untried:
            break
        number, latest = untried[0]
        try:
            notes = [*faults.values()][:3]
            notes.append(f"This is the checkpoint of step {number}.")
            return Checkpoint(_read_step(latest), notes, has_steps=True)
        except _Unreadable as fault:
            faults[latest] = f"Step {number} {fault}"
        steps = _list_steps(path)
    first, *others = faults.values()
    raise ValueError(first + " No other step can be read." * bool(others))


def newest_step(folder: Path, is_early: Callable[[Any], bool]) -> int | None:
    """The last of a folder's steps that `is_early`, given its counters.

    It bisects, since one read can take a second for a large model.
    """
    steps, newest = _list_steps(folder)[::-1], None
    while steps:
        number, path = steps[middle := len(steps) // 2]
        try:
            if is_early(_read_step(path, counters)):
                newest, steps = number, steps[middle + 1 :]
            else:
                steps = steps[:middle]
        except _Unreadable:
            del steps[middle]
    return newest
