"""Relates a watcher to the guards, clippers and optimizer around it."""

from collections.abc import Iterator

import numpy as np

from optax_clip._metrics import Found
from optax_clip._reporting._clock import Clock, read_clock
from optax_clip._reporting._run import Run
from optax_clip._reporting._state import State, is_within, scalar
from optax_clip._reporting._verdict import Skips
from optax_clip._reporting._words import rounded
from optax_clip._tree._flat import Keys


def _precedes(one: Keys, other: Keys) -> bool:
    """Whether `one` is earlier in a chain. A `named_chain` keeps no order."""
    for a, b in zip(map(str, one), map(str, other), strict=False):
        if a != b:
            return a.isdecimal() and b.isdecimal() and int(a) < int(b)
    return False


def _steps_since(value: float, window: np.ndarray) -> int:
    """How many entries follow the last that is `value`, or all if none is."""
    is_same = np.isclose(window[::-1], value, rtol=1e-6, atol=0)
    return int(np.argmax(np.r_[is_same, True]))


class Chain:
    """The optimizer in which a watcher stands, or without one, the whole state."""

    def __init__(self, state: State, watcher: Found | None, run: Run) -> None:
        self.state = state.around(watcher) if watcher else state
        self.watcher, self.run = watcher, run
        self.guards, self.clippers = self.state.guards, self.state.clippers
        self.clock = read_clock(state, watcher) or Clock(0, 0)
        self.optimizers = self.state.optimizers()

    def _is_beside_watcher(self, record: Found) -> bool:
        own = self.state.accumulators(self.watcher.root if self.watcher else ())
        return self.state.accumulators(record.root) == own

    def skips(self) -> Skips | None:
        """The longest series of skips in which the run ends, if it ends in any."""
        found = [
            self._last_skips(guard)
            for guard in self.guards.values()
            if scalar(guard.scalars["skipped"]) and self._is_beside_watcher(guard)
        ]
        return max(found, default=None)

    def _last_skips(self, guard: Found) -> Skips:
        """Counts back to the last values that the guard accepted, or let through."""
        _, norms, losses = self.run.rows.take(slice(-len(self.run.window), None))
        last_norm = scalar(guard.scalars["norm"])
        marks = {}
        if not _steps_since(last_norm, norms):
            cause = f"their norms, near {rounded(last_norm)}, were above its `max_norm`"
            marks[cause] = _steps_since(
                self.state.series(guard, "norms", "raw")[0], norms
            )
            if np.isfinite(losses[-1]) and self.state.series(guard, "losses", "filled"):
                accepted = self.state.series(guard, "losses", "raw")[0]
                cause = "their losses were above its `max_loss`"
                marks[cause] = _steps_since(accepted, losses)
        cause = "it rejected their losses, or found them outliers"
        marks[cause] = 1
        for clipper in self.clippers.values():
            if is_within(clipper.root, guard.root) and self._sees_same_norms(clipper):
                marks[cause] = _steps_since(scalar(clipper.scalars["norm"]), norms)
        cause = max(marks, key=marks.__getitem__)
        steps, most = marks[cause], scalar(guard.scalars["skipped_steps"])
        if "skipped_in_a_row" in guard.scalars:
            steps = scalar(guard.scalars["skipped_in_a_row"])
        elif steps == len(norms):
            steps = most  # The window is too short to tell, so this errs early.
        steps = min(steps, most, self.run.length)
        return Skips(steps, cause, self.is_ruined_by_accumulation(guard))

    def _sees_same_norms(self, clipper: Found) -> bool:
        """Whether the last norm that it saw is one of the watcher's, or may be."""
        norms, last = self.run.window[:, 0], scalar(clipper.scalars["norm"])
        skipped = (
            scalar(guard.scalars["skipped_steps"]) * scalar(guard.scalars["skipped"])
            for guard in self.guards.values()
        )
        is_seen = np.isclose(last, norms, rtol=1e-5, atol=0, equal_nan=True).any()
        return bool(is_seen or max(skipped, default=0) >= len(norms))

    def is_ruined_by_accumulation(self, guard: Found) -> bool:
        """Whether NaN can reach an accumulator around `guard`, where it stays."""
        return any(
            not any(
                _precedes(other.root, each) or is_within(each, other.root)
                for other in self.guards.values()
            )
            for each in self.state.accumulators(guard.root)
        )

    def _follows_optimizer(self, record: Found) -> bool:
        return any(_precedes(each, record.root) for each in self.optimizers)

    def _clipper_before_watcher(self) -> str | None:
        """The name of a clipper whose input no watcher sees, though this one could."""
        if not self.watcher or self._follows_optimizer(self.watcher):
            return None
        watchers = self.state.watchers.values()
        for name, clipper in self.clippers.items():
            if all(_precedes(clipper.root, x.root) for x in watchers):
                return name
        return None

    def wrong_orders(self) -> Iterator[str]:
        """Each mistake in the order of the chain that the state shows."""
        clippers = self.clippers.values()
        if all(self._follows_optimizer(x) for x in clippers):
            for name, clipper in self.clippers.items():
                if not scalar(clipper.scalars["clipped_steps"]):
                    yield (
                        f"{name} comes after the optimizer, so it sees updates and not "
                        "gradients, and it has never clipped. Put it before the "
                        "optimizer."
                    )
        if first := self._clipper_before_watcher():
            yield (
                f"the watcher comes after {first}, so it sees clipped gradients and "
                "misses their spikes. Put the watcher first."
            )
        for name, guard in self.guards.items():
            if any(_precedes(x.root, guard.root) for x in clippers):
                yield (
                    f"a clipper comes before {name}, so the guard sees clipped norms, "
                    "and cannot skip a large one. Put the clipper inside the guard."
                )
            if any(
                _precedes(guard.root, each)
                and self.state.accumulators(each) == self.state.accumulators(guard.root)
                for each in self.optimizers
            ):
                yield (
                    f"the optimizer is outside {name}, so it takes a skipped step with "
                    "a gradient of zero, and any momentum still moves the weights. Put "
                    "the optimizer inside the guard."
                )
            if self.is_ruined_by_accumulation(guard):
                yield (
                    f"`MultiSteps` is around {name}, so one NaN stays in its "
                    "accumulator, and every later update is skipped. Use "
                    "`protect(optimizer, accumulate=...)` in its place."
                )

    def takes_global_limit(self) -> bool:
        """Whether a limit on the global norm means anything to its clippers, if any."""
        clippers = self.clippers.values()
        return not clippers or any("limit" in x.scalars for x in clippers)

    def means(self) -> Run | None:
        """What a second watcher saw of the accumulated gradients, if there is one."""
        inner = self.watcher and self.state.watcher_of_means(self.watcher)
        if (
            inner
            and Chain(self.state, inner, run := self.state.run(inner)).why_no_limits()
            is None
        ):
            return run
        return None

    def why_no_limits(self) -> str | None:
        """Why the watcher's norms suit no clipper, or "" if that needs no saying."""
        own = self.state.accumulators(self.watcher.root if self.watcher else ())
        beside = {k: x for k, x in self.clippers.items() if self._is_beside_watcher(x)}
        is_global = self.takes_global_limit()
        if self.watcher and self._follows_optimizer(self.watcher) and not beside:
            return ""
        # Optax's clippers, and ours without `stats`, leave no trace in a state.
        if not beside and (self.clippers or len(own) < len(self.state.multi_steps)):
            return is_global * (
                "the watcher sees micro-batches, and the clipper sees their mean, "
                "whose norm is smaller. To get limits, put a second watcher before the "
                'clipper, as in `clip=optax.chain(oc.watch(name="mean"), clipper)`.'
            )
        if self._clipper_before_watcher():
            return ""
        if not beside or any(map(self._sees_same_norms, beside.values())):
            return None
        if not is_global or any(map(self._follows_optimizer, beside.values())):
            return ""
        return (
            f"{next(iter(beside))} sees other norms than the watcher. A watcher with "
            "the same `mask` right before it would give limits."
        )
