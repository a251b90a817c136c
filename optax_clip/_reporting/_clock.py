"""Counts updates as a training loop does, from the counters in a state.

Skipped steps count, and micro-batches do not. A watcher that `migrate` added has seen
only the latest of them. What a state leaves open is settled towards fewer updates
before the trouble, so that a checkpoint is never wrongly called safe.
"""

import math
from typing import NamedTuple

from optax_clip._metrics import Found
from optax_clip._reporting._state import State, is_within, scalar
from optax_clip._tree._flat import Keys


class Clock(NamedTuple):
    """Relates a watcher's steps to a loop's updates."""

    updates: int
    steps: int
    """The watcher's, at the time of the latest update."""
    steps_per_update: int = 1

    def updates_before(self, step: int) -> int:
        return self.updates - math.ceil((self.steps - step) / self.steps_per_update)


def _skipped(state: State, keys: Keys) -> int:
    """The steps that the guards around a counter kept from it."""
    guards = (x for x in state.guards.values() if is_within(keys, x.root))
    of_optax = (
        scalar(x)
        for k, x in state.counters.items()
        if k[-1] == "total_notfinite" and is_within(keys, k[:-1])
    )
    return sum(scalar(x.scalars["skipped_steps"]) for x in guards) + sum(of_optax)


def _accumulating(state: State, window: Keys, steps: int) -> Clock:
    done, pending = (state.value(*window, x) for x in ("gradient_step", "mini_step"))
    # Without it, the mean length errs low, since the watcher may be the younger.
    stored = max(map(state.window_length, state.guards.values()), default=0)
    length = stored or max(pending + 1, (steps - pending) // max(done, 1))
    return Clock(done, steps - pending, length)


def read_clock(whole: State, watcher: Found | None) -> Clock | None:
    """`None` if the state counts nothing."""
    state = whole.around(watcher) if watcher else whole
    steps = state.value(*watcher.root, "step") if watcher else 0
    own = state.accumulators(watcher.root) if watcher else set()
    if windows := state.multi_steps - own:
        return min(_accumulating(state, window, steps) for window in windows)
    totals = {
        keys: scalar(x) + _skipped(state, keys)
        for keys, x in state.counters.items()
        if state.accumulators(keys) == own
    }
    # Without a count of the optimizer's, take that of a clipper or a `TrainState`.
    others = [x for k, x in totals.items() if k[-1] in ("step", "gradient_step")]
    outer = (*state.root[:-1], "step")
    if not own and state.root[-1:] == ("opt_state",) and outer in whole.counters:
        others.append(whole.value(*outer))
    # A count below the watcher's starts over now and then.
    counts = [x for k, x in totals.items() if k[-1] == "count" and x >= steps]
    if not (counts or others):
        return None
    return Clock(max(steps, min(counts) if counts else max(others)), steps)
