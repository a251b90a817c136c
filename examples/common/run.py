"""A run's directory: the settings that own it, and its log of JSON lines."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

FORMAT = 1
Record = dict[str, Any]


class UsageError(ValueError):
    """A fault that the user can mend. Commands print it without a traceback."""


def write_atomically(path: Path, content: bytes) -> None:
    """A reader finds the old file or the new one, wherever the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)


class Run:
    """A directory with `settings.json` and `metrics.jsonl`.

    Args:
        path: The directory.
        writes: False on every host but one, so that a shared log has one writer.
    """

    def __init__(self, path: Path, *, writes: bool = True) -> None:
        self.path, self._writes = path, writes
        self._settings, self._log = path / "settings.json", path / "metrics.jsonl"

    def claim(self, settings: Mapping[str, Any]) -> None:
        """Takes a new or empty directory, or one claimed with the same settings."""
        if self._settings.exists():
            old = dict(_flatten(self.settings()))
            new = dict(_flatten(json.loads(json.dumps(settings))))
            changes = [
                f"  {name}: {old.get(name, 'unset')} -> {new.get(name, 'unset')}"
                for name in old | new
                if old.get(name) != new.get(name)
            ]
            if changes:
                raise UsageError(
                    f"{self.path} holds a run with other settings. Restore them to "
                    "resume it, or choose another directory:\n" + "\n".join(changes)
                )
        elif self.path.is_file() or any(self.path.glob("[!.]*")):
            raise UsageError(
                f"{self.path} is neither empty nor a run. Choose another directory."
            )
        elif self._writes:
            text = json.dumps({"format": FORMAT, "settings": settings}, indent=2)
            write_atomically(self._settings, f"{text}\n".encode())

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps out a second writer. The lock dies with its process."""
        with contextlib.ExitStack() as stack:
            if self._writes:
                try:
                    stack.enter_context(filelock.FileLock(self.path / ".lock", 0))
                except filelock.Timeout:
                    raise UsageError(
                        f"Another process is writing to {self.path}."
                    ) from None
            yield

    def settings(self) -> Record:
        try:
            stored = json.loads(self._settings.read_bytes())
            version, settings = stored["format"], stored["settings"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{self.path} is not a run: cannot read settings.json ({error})."
            ) from None
        if version != FORMAT:
            raise UsageError(
                f"{self._settings} has format {version}; this version reads {FORMAT}."
            )
        return settings

    def log(self, record: Mapping[str, Any]) -> None:
        """Appends a flat record. Array scalars become numbers, NaN and inf null."""
        if self._writes:
            with self._log.open("a") as file:
                file.write(_line(record))

    def records(self) -> list[Record]:
        """The log, less a last line that a killed writer left unfinished."""
        lines = self._log.read_text().split("\n")[:-1] if self._log.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, step: float = math.inf) -> None:
        """Before resuming: drops an unfinished line, and records after `step`."""
        if self._writes:
            kept = (r for r in self.records() if r.get("step", 0) <= step)
            write_atomically(self._log, "".join(map(_line, kept)).encode())


def _line(record: Mapping[str, Any]) -> str:
    def plain(value: Any) -> Any:
        value = value.item() if hasattr(value, "item") else value
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({name: plain(value) for name, value in record.items()}) + "\n"


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
