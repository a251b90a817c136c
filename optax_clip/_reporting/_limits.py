"""Suggests limits on the global norm, from the latest healthy steps of a run."""

import decimal

import numpy as np

from optax_clip._reporting._run import Run

# The shares for which a limit is offered, and how many rows each needs.
_LEAST_ROWS = {0.1: 50, 0.01: 200, 0.001: 5000}
_LATEST_ROWS = 100


def _latest_stretch(norms: np.ndarray) -> np.ndarray:
    """As many of the last norms as are like the very last."""
    while len(norms) > _LATEST_ROWS:
        limit = np.quantile(norms, 0.9)
        shares = [np.mean(x > limit) for x in (norms[-_LATEST_ROWS:], norms)]
        if 0.3 * shares[1] <= shares[0] <= 2 * shares[1]:
            break
        norms = norms[-max(len(norms) * 3 // 4, _LATEST_ROWS) :]
    return norms


def _from_histogram(run: Run, onset: int) -> float:
    """A limit for 10%, if the norms before `onset` were the smallest that are not 0."""
    counts = np.r_[0, run.histogram[1:]].astype(np.int64)
    return run.quantile(0.9, np.diff(np.minimum(np.cumsum(counts), onset), prepend=0))


def suggest_limits(run: Run, onset: int | None) -> dict[float, float]:
    """For each share of the steps, the limit that would clip it."""
    end = run.length if onset is None else onset
    steps, norms, _ = run.log_rows or run.rows
    norms = norms[(steps >= end // 2) & (steps < end) & np.isfinite(norms)]
    norms = _latest_stretch(norms)
    limits = {
        share: float(np.quantile(norms, 1 - share, method="higher"))
        for share, least in _LEAST_ROWS.items()
        if len(norms) >= least
    }
    if not limits and not run.is_whole and onset and onset >= _LATEST_ROWS:
        limits = {0.1: _from_histogram(run, onset)}
    upwards = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)
    return {
        share: float(upwards.create_decimal(f"{limit:.7g}"))
        for share, limit in limits.items()
        if limit > 0
    }
