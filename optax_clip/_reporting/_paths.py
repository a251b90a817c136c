"""The public `report`, which takes a state, or the path of a checkpoint or a log."""

import os
from pathlib import Path
from typing import Any

from optax_clip._reporting._files import _checkpoints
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


def _report_of_checkpoint(path: Path, name: str | None, step: int | None) -> Report:
    if path.is_dir():
        state, notes = _checkpoints.read_orbax(path, step)
    elif step is None:
        state, notes = _checkpoints.read_flax(path)
    else:
        raise ValueError(_checkpoints.ONLY_ONE_STEP)
    try:
        return with_notes(_report_of_restored(State(state), name), notes)
    except KeyError as error:
        raise ValueError(
            f"Its state lacks {quoted(error.args[0])}. Only a part of the state was "
            "saved, or a later version of optax_clip wrote it."
        ) from None


def _report_of_log(path: Path, flags: Flags, *, with_comparison: bool) -> Report:
    from optax_clip._reporting import _comparison
    from optax_clip._reporting._files import _logs

    log = _logs.read_log(path, flags)
    report = with_notes(
        make_report("log", run_of_log(log.norms, log.losses, log.steps)), log.notes
    )
    table = _comparison.paragraphs(log, report.onset) if with_comparison else ()
    return with_paragraphs(report, table)


def _has_events(folder: Path) -> bool:
    return any(folder.glob("*tfevents*"))


def _is_checkpoint(path: Path) -> bool:
    """Otherwise `path` is taken for a log. Raises if it can be neither."""
    if path.is_file():
        with path.open("rb") as file:
            return _checkpoints.is_flax(file.read(1))
    if not path.is_dir():
        raise ValueError("It is no regular file. Save the log to one first.")
    if _checkpoints.is_orbax(path):
        return True
    if _has_events(path):
        return False
    inside = [
        x.name
        for x in sorted(path.iterdir())
        if x.suffix in _SUFFIXES
        or (x.is_dir() and (_checkpoints.is_orbax(x) or _has_events(x)))
    ]
    advice = f"Pass one of {listed(inside)} within it." if inside else FORMS
    raise ValueError(f"It is no checkpoint, and has no event files. {advice}")


def report_of_path(
    given: str | os.PathLike[str],
    name: str | None,
    step: int | None,
    flags: Flags,
    *,
    with_comparison: bool = True,
) -> Report:
    """Raises a `ValueError` that names the path and the cause."""
    given = os.fspath(given)
    if not os.path.exists(path := Path(os.path.expanduser(given))):
        advice = " Copy or mount a bucket first." * ("://" in given)
        raise FileNotFoundError(f"There is no file or folder {given!r}.{advice}")
    try:
        with needs_extra():
            if _is_checkpoint(path):
                if flags != Flags():
                    raise ValueError("It is a checkpoint, which has no columns.")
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
            command `optax-clip report` reads the same, and has flags to choose a step
            or a column.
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
