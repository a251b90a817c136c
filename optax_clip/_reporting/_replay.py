"""Makes a report from a log's arrays, by showing them to a watcher."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from optax_clip._reporting._decoding import decode
from optax_clip._reporting._report import Report, make_report
from optax_clip._reporting._run import Rows, Run
from optax_clip._reporting._words import counted
from optax_clip._state import History
from optax_clip._watcher._incidents import NO_LOSS, encode_loss
from optax_clip._watcher._timeline import extend
from optax_clip._watcher._watch import remember, watch

# A log is shown in blocks of this many rows, so that one program serves every length.
_BLOCK, _BATCH = 2**14, 64


def _column(name: str, values: ArrayLike, length: int | None = None) -> np.ndarray:
    """`values` in float64, with NaN where they are masked."""
    try:
        array: Any = np.ma.asarray(values)
        if array.dtype.kind in "bcOSUMm":
            raise TypeError(f"its type is {array.dtype}")
        column = array.astype(float).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold real numbers, but {error}.") from None
    if column.ndim != 1 or not column.size:
        raise ValueError(
            f"`{name}` must have one number for each row; got the shape {column.shape}."
        )
    if length not in (None, len(column)):
        raise ValueError(
            f"`{name}` has {counted(len(column), 'row')}, but `norms` has {length:,}."
        )
    return column


def _is_masked(values: Any) -> np.ndarray:
    return np.ma.getmaskarray(np.ma.asarray(values))


def _check_rows(name: str, column: np.ndarray, is_bad: np.ndarray, rule: str) -> None:
    if is_bad.any():
        row = int(np.argmax(is_bad))
        raise ValueError(f"`{name}` must {rule}; got {column[row]:.15g} in row {row}.")


def _steps(steps: ArrayLike, length: int) -> np.ndarray:
    column = _column("steps", steps, length)
    is_whole = (np.abs(column) <= 2**53) & (column == np.floor(column))
    _check_rows("steps", column, ~is_whole, "be whole numbers")
    _check_rows("steps", column, np.diff(column, prepend=-np.inf) <= 0, "increase")
    return column.astype(np.int64)


@jax.jit
def _watch_block(memory: History, first: int, rows: jax.Array, count: int) -> History:
    """Shows the watcher the first `count` of the rows, each a norm and a loss.

    XLA's CPU runtime hands the operations of a loop from thread to thread if any array
    in it is large, which takes up to six times as long. So the watcher sees the rows in
    small batches, and its timeline has a loop of its own.
    """
    no_layers = jnp.zeros(0), np.zeros(0, int)

    def show_batch(j: jax.Array, memory: History) -> History:
        start = j * _BATCH
        batch = jax.lax.dynamic_slice_in_dim(rows, start, _BATCH)

        def show(i: jax.Array, memory: History) -> History:
            norm, loss = batch[i]
            return remember(memory, first + start + i, norm, *no_layers, loss)

        return jax.lax.fori_loop(0, jnp.minimum(_BATCH, count - start), show, memory)

    def add(i: jax.Array, timeline: History) -> History:
        # The usual norms are read only for layers, of which a log has none.
        norm, loss = rows[i]
        loss = encode_loss(loss, loss.dtype)
        return extend(timeline, first + i, norm, loss, jnp.zeros(1, loss.dtype))

    timeline = jax.lax.fori_loop(0, count, add, memory.pop("timeline"))
    memory = jax.lax.fori_loop(0, -(-count // _BATCH), show_batch, memory)
    return memory | {"timeline": timeline}


@functools.cache
def _empty_memory() -> History:
    memory = jax.device_get(jax.jit(watch(timeline=True).init)({}).history["watch"])
    # A log's quantiles come from its rows, so two bins do: zeros, and all the rest.
    return memory | {"histogram": memory["histogram"][:2]}


def _watched(log: Rows) -> History:
    """What the watcher of `protect` would remember of these steps."""
    rows = np.c_[log.norms, np.where(np.isnan(log.losses), NO_LOSS, log.losses)]
    # The watcher saturates too, and its largest float stands for a loss of NaN.
    most = np.finfo(np.float32).max / 2
    rows = np.where(np.isfinite(rows), rows.clip(-most, most), rows).astype(np.float32)
    # A GPU is slow at so many tiny steps.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        memory = jax.device_put(_empty_memory())
        for first in range(0, len(rows), _BLOCK):
            block = rows[first : first + _BLOCK]
            memory = _watch_block(
                memory,
                np.int32(first),
                np.resize(block, (_BLOCK, 2)),
                np.int32(len(block)),
            )
    return jax.device_get(memory)


def run_of_log(
    norms: ArrayLike, losses: ArrayLike | None, steps: ArrayLike | None
) -> Run:
    norm = _column("norms", norms)
    _check_rows("norms", norm, _is_masked(norms), "have no masked row")
    _check_rows("norms", norm, norm < 0, "not be negative")
    loss = np.full(len(norm), np.nan)
    if losses is not None:
        loss = _column("losses", losses, len(norm))
        loss[~np.isfinite(loss) & ~_is_masked(losses)] = np.inf
    log_steps = None if steps is None else _steps(steps, len(norm))
    log = Rows(np.arange(len(norm)), norm, loss)
    run = decode(_watched(log), len(log.steps), int(log.is_nonfinite.sum()), [])
    largest = int(np.argmax(np.nan_to_num(log.norms, posinf=0)))
    # The watcher rounds to float32, whose range a log may exceed.
    return dataclasses.replace(
        run,
        rows=log.take(run.rows.steps),
        largest=(float(log.norms[largest]), largest),
        log_rows=log,
        log_steps=log_steps,
    )


def replay(
    norms: ArrayLike, losses: ArrayLike | None = None, steps: ArrayLike | None = None
) -> Report:
    """The report of a run from its log, as `protect` would have given it.

    Args:
        norms: The global norm of the gradient in each row, before clipping.
        losses: The loss in each row. NaN is a loss that was not finite. To say that a
            row has none, mask it in a `numpy.ma` array.
        steps: The step of each row, increasing at any interval. The report speaks of
            these. `None` means 0, 1, 2 and so on.

    Raises:
        ValueError: If the arrays differ in length, or hold what a log cannot.

    Examples:
        >>> losses = [2.5] * 600 + [10.5] * 400
        >>> report = oc.replay([0.5] * 1000, losses)
        >>> report.status, report.onset, report.limits
        ('diverged', 600, {0.1: 0.5, 0.01: 0.5})
    """
    return make_report("log", run_of_log(norms, losses, steps))
