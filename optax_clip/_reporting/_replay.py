"""Makes a report from a log's arrays, with a watcher's own detectors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from optax_clip._reporting._report import Report, make_report
from optax_clip._reporting._rises import stretches
from optax_clip._reporting._run import Peak, Peaks, Rows, Run
from optax_clip._reporting._words import counted
from optax_clip._state import History
from optax_clip._watcher import _incidents, _timeline
from optax_clip._watcher._incidents import Incident
from optax_clip._watcher._watch import KEEP, WINDOW

# One step of a scan costs about the same for many lanes as for one. So segments of a
# log run side by side, each after more earlier rows than a detector remembers.
_LANES, _SEGMENT, _OVERLAP = 16, 2048, 1024
_FLOAT32 = np.finfo(np.float32)


class _Findings(NamedTuple):
    """What the detectors made of each row."""

    of_norm: np.ndarray
    of_loss: np.ndarray
    usual_norm: np.ndarray
    usual_loss: np.ndarray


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


def _scan_segment(rows: jax.Array, first: int, end: int) -> jax.Array:
    """The columns of `_Findings`, from those of a norm and an encoded loss."""

    def step(i: jax.Array, carry: tuple[History, History, jax.Array, jax.Array]) -> Any:
        (levels, losses, window, found), norm = carry, rows[i, :1]
        usual_norm = _incidents.usual_norms(levels)[0]
        of_norm, levels = _incidents.follow(levels, norm, window)
        of_loss, usual_loss, losses = _incidents.follow_loss(losses, rows[i, 1])
        row = jnp.stack([of_norm[0], of_loss, usual_norm, usual_loss])
        found = jax.lax.dynamic_update_index_in_dim(found, row, i, 0)
        return levels, losses, jnp.append(window[1:], norm), found

    losses = _incidents.init_losses(WINDOW, KEEP, rows.dtype)
    start = (
        _incidents.init_levels(1, rows.dtype),
        {key: losses[key] for key in ("capped", "seen")},
        jnp.zeros(WINDOW, rows.dtype),
        jnp.zeros((len(rows), len(_Findings._fields)), rows.dtype),
    )
    return jax.lax.fori_loop(first, end, step, start)[-1][_OVERLAP:]


_scan_segments = jax.jit(jax.vmap(_scan_segment, (0, None, None)))


def _detect(log: Rows) -> _Findings:
    length = len(log.steps)
    lanes = _LANES if length > 4 * _SEGMENT else 1
    batch = lanes * _SEGMENT
    # The detectors pass over a norm of 0 without a loss, so that can pad the log.
    rows = np.zeros((_OVERLAP + length + -length % batch, 2), np.float32)
    rows[:, 1] = _incidents.NO_LOSS
    norms, losses = rows[_OVERLAP : _OVERLAP + length].T
    most = _FLOAT32.max / 2
    norms[:] = np.where(np.isfinite(log.norms), np.minimum(log.norms, most), np.inf)
    losses[:] = np.select(
        [np.isnan(log.losses), np.isinf(log.losses)],
        [_incidents.NO_LOSS, _FLOAT32.max],
        np.clip(log.losses, -most, most),
    )
    segments = sliding_window_view(rows, _OVERLAP + _SEGMENT, axis=0)[::_SEGMENT].mT
    cpu = jax.local_devices(backend="cpu")[0]  # A GPU is slow at so many tiny steps.
    found = []
    for start in range(0, length, batch):
        lane_rows = jax.device_put(segments[start // _SEGMENT :][:lanes], cpu)
        first = _OVERLAP if start == 0 and lanes == 1 else 0
        end = _OVERLAP + min(_SEGMENT, length - start)
        found.append(_scan_segments(lane_rows, first, end))
    return _Findings(*np.reshape(found, (-1, len(_Findings._fields)))[:length].T)


def _worst_incidents(log: Rows) -> tuple[list[tuple[Incident, Peak]], int]:
    """Those that a watcher would keep, and how many there are in all."""
    found = _detect(log)
    severity = np.maximum(found.of_norm, found.of_loss)
    starts, ends = stretches(severity > 0).T
    if not len(starts):
        return [], 0
    ranks = _incidents.rank(
        np.maximum.reduceat(severity, starts), ends - starts, np.where
    )
    kept = {
        *np.argsort(-ranks, kind="stable")[:KEEP],
        *np.flatnonzero(ends == len(severity)),
    }

    def incident(start: int, end: int) -> tuple[Incident, Peak]:
        norm, usual = float(log.norms[start]), float(found.usual_norm[start])
        with np.errstate(over="ignore"):
            ratio = float(np.exp(float(found.of_norm[start:end].max())))
        loss = float(np.fmax.reduce(log.losses[start:end]))
        usual_loss = float(_incidents.decode_losses(found.usual_loss[start]))
        return Incident(start, end - start, norm, usual, ()), Peak(
            ratio, "", loss, usual_loss
        )

    return [incident(int(starts[i]), int(ends[i])) for i in sorted(kept)], len(starts)


def _as_run(log: Rows, log_steps: np.ndarray | None) -> Run:
    length, (incidents, count) = len(log.steps), _worst_incidents(log)
    sampled, edges = _timeline.sampled_steps(), _timeline.PEAKS.edges()
    starts = edges[edges < length]
    norms, losses = (np.where(np.isfinite(x), x, np.nan) for x in log[1:])
    largest = int(np.argmax(np.nan_to_num(norms)))
    return Run(
        length=length,
        nonfinite_steps=int(log.is_nonfinite.sum()),
        paths=[],
        rows=log.take(np.union1d(sampled[sampled < length], log.steps[-WINDOW:])),
        window=log.norms[-WINDOW:, None],
        incidents=incidents,
        incident_count=count,
        histogram=_incidents.histogram_of(log.norms),
        without_gradient=[],
        largest=(float(norms[largest]), largest),
        peaks=Peaks(
            np.r_[starts, length],
            np.fmax.reduceat(norms, starts),
            np.fmax.reduceat(losses, starts),
            np.add.reduceat(log.is_nonfinite, starts),
        ),
        usual_norms=np.zeros((0, 1)),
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
    norm = _column("norms", norms)
    _check_rows("norms", norm, _is_masked(norms), "have no masked row")
    _check_rows("norms", norm, norm < 0, "not be negative")
    loss = np.full(len(norm), np.nan)
    if losses is not None:
        loss = _column("losses", losses, len(norm))
        loss[~np.isfinite(loss) & ~_is_masked(losses)] = np.inf
    log_steps = None if steps is None else _steps(steps, len(norm))
    log = Rows(np.arange(len(norm)), norm, loss)
    return make_report("log", _as_run(log, log_steps))
