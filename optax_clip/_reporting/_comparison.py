"""What each clipper and the guard would have done to the norms of a log."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import pandas as pd

from optax_clip._clippers._guard import skip_bad_steps
from optax_clip._clippers._zclip import zclip
from optax_clip._reporting._files._logs import Log
from optax_clip._reporting._files._tables import progress
from optax_clip._reporting._words import wrapped

# A spike is a norm over this many times the median of these many before it.
SPIKE_RATIO, SPIKE_WINDOW = 3, 128
# The guard takes about 50 microseconds for a row.
MOST_ROWS = 50_000
_BLOCK = 1000
_ZCLIP, _UNCAPPED_ZCLIP = zclip(), zclip(max_norm=None)
_GUARD = skip_bad_steps(optax.identity(), num_stds=6)


class Effect(NamedTuple):
    """Counts of rows for one candidate."""

    candidate: str
    changed: int
    halved: int
    spikes_left: int


class Comparison(NamedTuple):
    rows: int
    spikes: int
    effects: list[Effect]


@functools.partial(jax.jit, static_argnums=0)
def _scan(tx: Any, state: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
    def step(state: Any, row: jax.Array) -> tuple[Any, jax.Array]:
        norm, loss = row
        return tx.update(norm, state, value=loss)[::-1]

    return jax.lax.scan(step, state, rows)


def _passed(tx: Any, norms: np.ndarray, losses: np.ndarray) -> np.ndarray:
    """What `tx` makes of each norm, taken as a scalar gradient."""
    # Blocks of one length compile once, and let a progress bar advance.
    rows = np.pad(np.c_[norms, losses], [(0, -len(norms) % _BLOCK), (0, 0)])
    blocks, state, passed = rows.reshape(-1, _BLOCK, 2), tx.init(np.float32(0)), []
    for block in progress("Comparing clippers", len(blocks), blocks):
        state, outputs = _scan(tx, state, block)
        passed.append(np.asarray(outputs))
    return np.concatenate(passed)[: len(norms)]


def _limited(norms: np.ndarray, limit: Any) -> np.ndarray:
    return np.where(np.isfinite(norms), np.fmin(norms, limit, dtype=norms.dtype), norms)


def _auto_clip_limits(norms: np.ndarray) -> pd.Series:
    """Those of `auto_clip(99.0, window=1000)`, without its sort in every step."""
    series = pd.Series(norms)
    usable = series[np.isfinite(norms) & (norms > 0)]
    return usable.rolling(1000, min_periods=1).quantile(0.99).reindex(series.index)


def _candidates(
    norms: np.ndarray, losses: np.ndarray, usual: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """Each one's output. The second fixed limit is the 90% quantile of `usual`."""
    usual = usual[np.isfinite(usual) & (usual > 0)]
    quantile = float(f"{np.quantile(usual, 0.9):.2g}") if len(usual) else 1.0
    for limit in dict.fromkeys([1.0, quantile]):
        yield f"clip_by_global_norm({limit})", _limited(norms, limit)
    yield "zclip()", _passed(_ZCLIP, norms, losses)
    yield "zclip(max_norm=None)", _passed(_UNCAPPED_ZCLIP, norms, losses)
    limits = _auto_clip_limits(norms).to_numpy(np.float32)
    yield "auto_clip(99.0, window=1000)", _limited(norms, limits)
    yield "skip_bad_steps(..., num_stds=6)", _passed(_GUARD, norms, losses)


@np.errstate(over="ignore")
def compare(log: Log, onset: int | None) -> Comparison:
    """Replays the last `MOST_ROWS` rows."""
    # The guard leaves a loss of zero out of its window, as if there were none.
    filled = np.zeros_like(log.norms) if log.losses is None else log.losses.filled(0)
    norms, losses = (x[-MOST_ROWS:].astype(np.float32) for x in (log.norms, filled))
    usual = log.norms if onset is None else log.norms[log.steps < onset]

    ordered = pd.Series(np.fmin(norms, np.finfo(np.float32).max), dtype=float)
    ceiling = SPIKE_RATIO * ordered.rolling(SPIKE_WINDOW).median().shift().to_numpy()
    is_spike = ~np.isnan(ceiling) & ~(norms <= ceiling)
    effects = []
    for name, passed in _candidates(norms, losses, usual[-MOST_ROWS:]):
        changed = (passed < norms) | (np.isfinite(passed) & ~np.isfinite(norms))
        halved = changed & ~(passed >= norms / 2)
        left = is_spike & ~(passed <= ceiling)
        effects.append(Effect(name, *(int(x.sum()) for x in (changed, halved, left))))
    return Comparison(len(norms), int(is_spike.sum()), effects)


def paragraphs(log: Log, onset: int | None) -> Iterator[list[str]]:
    """The table, and what it cannot show."""
    rows, spikes, effects = compare(log, onset)
    which = "these norms" if rows == len(log.norms) else f"the last {rows:,} norms"
    cells = [("", "steps changed", "cut by over half", "spikes left")]
    for name, changed, halved, left in effects:
        share = f"{changed:,} ({changed / rows:.1%})"
        cells.append((name, share, f"{halved:,}", f"{left:,} of {spikes:,}"))
    # Too short a log has no median to measure a spike by.
    shown = list(zip(*cells, strict=True))[: 4 if rows > SPIKE_WINDOW else 3]
    names, *numbers = (
        [(str.rjust if i else str.ljust)(x, max(map(len, column))) for x in column]
        for i, column in enumerate(shown)
    )
    table = map("  ".join, zip(names, *numbers, strict=True))
    yield [f"What each clipper and the guard would have done to {which}:", *table]

    text = "The table does not show how training would then have gone."
    if sum(x.candidate.startswith("clip_by_global_norm") for x in effects) > 1:
        span = "in the table" if onset is None else f"before step {onset:,}"
        text += f" The second fixed limit clips 10% of all rows {span}, early ones too."
    if rows > SPIKE_WINDOW:
        text += (
            f" A spike is any norm over {SPIKE_RATIO} times the median of the "
            f"{SPIKE_WINDOW} before it, so a noisy norm has many that are no "
            "incidents. A spike is left if it is still that high after clipping."
        )
    if rows > 1 and (interval := np.median(np.diff(log.steps))) > 1:
        text += (
            f" This log has one row for every {interval:,.0f} steps. It cannot show a "
            "spike or NaN between two rows, its counts are of rows, and the windows of "
            "zclip, auto_clip and the guard span more steps than in training."
        )
    yield wrapped(text, later="")
