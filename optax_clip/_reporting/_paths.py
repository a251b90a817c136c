"""The public `report`, which takes a state, or the path of a checkpoint or a log."""

import concurrent.futures
import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from optax_clip._reporting._clock import read_clock
from optax_clip._reporting._files._checkpoints import (
    is_checkpoint,
    newest_step,
    read_checkpoint,
)
from optax_clip._reporting._files._columns import Flags
from optax_clip._reporting._files._messages import FORMS, needs_extra
from optax_clip._reporting._replay import run_of_log
from optax_clip._reporting._report import (
    Report,
    make_report,
    report_of_state,
    report_without_watcher,
    with_notes,
    with_paragraphs,
)
from optax_clip._reporting._state import State
from optax_clip._reporting._words import listed, quoted

_SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".msgpack"


def _report_of_restored(state: State, name: str | None) -> Report:
    if not state.records:
        raise ValueError(
            "It holds no metrics of a watcher, guard or clipper of optax_clip. Pass "
            "the run's log instead, and use `optax_clip.protect` in the next run."
        )
    if not state.watchers:
        advice = "The run's log may tell more: pass it in place of the checkpoint."
        return with_paragraphs(report_without_watcher(state), [[advice]])
    return report_of_state(state, name)


def _safe_step(folder: Path, name: str | None, rewind_to: int) -> int | None:
    def is_safe(tree: Any) -> bool:
        state = State(tree)
        clock = read_clock(state, state.watcher(name) if state.watchers else None)
        # One that counts nothing is older than the watcher.
        return clock.updates <= rewind_to if clock else rewind_to > 0

    return newest_step(folder, is_safe)


def _report_of_checkpoint(path: Path, name: str | None, step: int | None) -> Report:
    state, notes, has_steps = read_checkpoint(path, step)
    try:
        report, safe = _report_of_restored(State(state), name), None
        if has_steps and report.rewind_to is not None:
            safe = _safe_step(path, name, report.rewind_to)
            notes.append(
                "No checkpoint from before the trouble is left in this folder."
                if safe is None
                else f"The newest one from before the trouble is that of step {safe}."
            )
        return with_notes(dataclasses.replace(report, _checkpoint=safe), notes)
    except KeyError as error:
        raise ValueError(
            f"Its state lacks {quoted(error.args[0])}. Only a part of the state was "
            "saved, or a later version of optax_clip wrote it."
        ) from None


def _report_of_log(path: Path, flags: Flags, *, with_comparison: bool) -> Report:
    file = path if path.is_file() or _has_events(path) else _log_within(path)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(run_of_log, [1.0], None, None)  # The watcher compiles meanwhile.
        from optax_clip._reporting._files._logs import read_log

        log = read_log(file, flags)
    run = run_of_log(log.norms, log.losses, log.steps)
    run = dataclasses.replace(run, log_end=log.end, is_clipped=log.is_clipped)
    notes = [f"This is {quoted(str(file.relative_to(path)))}."] * (file != path)
    report = with_notes(make_report("log", run), notes + log.notes)
    if not with_comparison:
        return report
    from optax_clip._reporting import _comparison

    return with_paragraphs(report, _comparison.paragraphs(log, report.onset))


def _has_events(folder: Path) -> bool:
    return any(folder.glob("*tfevents*"))


def _trainer_states(folder: Path) -> list[Path]:
    """Hugging Face's `Trainer` writes one in each checkpoint, and may at the end."""
    name = "trainer_state.json"
    return [*folder.glob(name), *folder.glob(f"checkpoint-*/{name}")]


def _global_step(trainer_state: Path) -> int:
    """The keys are sorted, so it stands before the log."""
    with contextlib.suppress(FileNotFoundError), trainer_state.open("rb") as file:
        if match := re.search(rb'"global_step": *(\d+)', file.read(4096)):
            return int(match[1])
    step = re.fullmatch(r"checkpoint-(\d+)", trainer_state.parent.name)
    return int(step[1]) if step else 0


def _log_within(folder: Path) -> Path:
    if not folder.is_dir():
        raise ValueError("It is no regular file. Save the log to one first.")
    if states := _trainer_states(folder):
        return max(states, key=_global_step)
    inside = [
        x.name
        for x in sorted(folder.iterdir())
        if x.suffix in _SUFFIXES
        or (x.is_dir() and (is_checkpoint(x) or _has_events(x) or _trainer_states(x)))
    ]
    advice = f"Pass one of {listed(inside)} within it." if inside else FORMS
    raise ValueError(f"It is no checkpoint, and has no event files. {advice}")


def report_of_path(
    given: str | os.PathLike[str],
    name: str | None,
    step: int | None,
    flags: Flags,
    *,
    with_comparison: bool = False,
) -> Report:
    """Raises a `ValueError` that names the path and the cause."""
    given = os.fspath(given)
    if not os.path.exists(path := Path(os.path.expanduser(given))):
        advice = " Copy or mount a bucket first." * ("://" in given)
        raise FileNotFoundError(f"There is no file or folder {given!r}.{advice}")
    try:
        with needs_extra():
            if is_checkpoint(path):
                if flags != Flags() or with_comparison:
                    raise ValueError(
                        "It is a checkpoint. --compare, --run and the flags for "
                        "columns are for a log."
                    )
                return _report_of_checkpoint(path, name, step)
            if name is not None or step is not None:
                raise ValueError(
                    "It is a log. --name and --step are for a checkpoint, and "
                    "--step-column chooses the column of steps."
                )
            return _report_of_log(path, flags, with_comparison=with_comparison)
    except ValueError as error:
        raise ValueError(f"{given}: {error}") from None


def report(state: Any, name: str | None = None) -> Report:
    """Says how a run ended, which steps and layers stood out, and what to do.

    It covers each guard and clipper in the watcher's chain. It warns of one that skips
    or clips too much, and of a chain that is in a wrong order.

    Args:
        state: Any optimizer state from `protect` or with a `watch`: live, from `pmap`,
            restored from a checkpoint, or in an `nnx.Optimizer` or a `TrainState`. Or
            the path of a checkpoint or a log, which needs the `report` extra. The
            command `optax-clip report` reads the same, and has flags to choose a step,
            a run or a column.
        name: The name of the watcher, if there are several.

    Raises:
        ValueError: If the state holds no watcher, or several and `name` picks none, or
            if a file cannot be read.
        FileNotFoundError: If there is nothing at the path.

    Examples:
        >>> tx = oc.watch()
        >>> grads = {"body": jnp.ones(100), "head": jnp.ones(100)}
        >>> grads["head"] = grads["head"].at[70].set(50.0)
        >>> step = lambda state, g: tx.update(g, state)[::-1]
        >>> state, _ = jax.lax.scan(step, tx.init({"body": 0.0, "head": 0.0}), grads)
        >>> (incident,) = oc.report(state).incidents
        >>> incident.step, incident.layers[0]
        (70, Layer(path='head', norm=50.0, usual=1.0))
    """
    if isinstance(state, (str, os.PathLike)):
        return report_of_path(state, name, None, Flags())
    return report_of_state(State(state), name)
