"""The report, put together from a verdict and its text."""

import dataclasses
import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import jax

from optax_clip._reporting import _text
from optax_clip._reporting._activity import activity_lines
from optax_clip._reporting._chain import Chain
from optax_clip._reporting._clock import Clock
from optax_clip._reporting._decoding import decode
from optax_clip._reporting._limits import suggest_limits
from optax_clip._reporting._losses import ROUNDING, Course, course
from optax_clip._reporting._run import Incident, Run
from optax_clip._reporting._state import Clipping, State
from optax_clip._reporting._table import incident_table
from optax_clip._reporting._verdict import Status, Verdict, judge
from optax_clip._reporting._words import printable, wrapped
from optax_clip._watcher._watch import watch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Paragraph = Sequence[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """How a run ended, and what led there. Printed, it also says what to do.

    Attributes:
        name: The watcher's name.
        steps: How many updates it saw, or how many rows a log has.
        nonfinite_steps: In how many of those the gradient or a watched loss was not
            finite.
        incidents: The worst incidents, in order of step.
        status: "healthy", "recovered" after incidents, "diverged", "stalled" if the
            last 20 steps or more were skipped or had no gradient, or "unclear" if
            the loss and the norm cannot tell.
        onset: The first step of the trouble that did not end, or `None`. It errs early.
        rewind_to: A checkpoint made after at most this many updates is from before the
            trouble, and before the update that may have caused it. It counts as a
            training loop does: skipped steps count, and micro-batches do not. For a
            log it is in the log's steps. It is `None` without an onset.
        limits: For a share of steps, such as 0.1, the limit on the global norm that
            would clip that share of the latest healthy ones. It is empty if no limit
            can be known.
    """

    name: str
    steps: int
    nonfinite_steps: int
    incidents: list[Incident]
    status: Status
    onset: int | None
    rewind_to: int | None
    limits: dict[float, float]
    _run: Run
    _verdict: Verdict
    _paragraphs: list[Paragraph]
    _loss: Course | None = None
    _notes: Sequence[str] = ()
    _checkpoint: int | None = None
    _clipping: Clipping | None = None

    def quantile(self, q: float) -> float:
        """The global norm below which a share `q` of all finite ones lay, within 5%.

        It covers the whole run, trouble included. To choose a limit, see `limits`.

        Args:
            q: From 0 to 1. Before the first finite norm, the result is NaN.
        """
        if not 0 <= q <= 1:
            raise ValueError(f"`q` must be from 0 to 1; got {q!r}.")
        return self._run.quantile(q)

    def plot(self) -> "Figure":
        """The loss, the global norm and a heat map of layers, over the whole run.

        For a clipper with `stats="details"`, it also shows the layers cut hardest.
        It needs Matplotlib, which is the `plot` extra.
        """
        if not importlib.util.find_spec("matplotlib"):
            raise ModuleNotFoundError(
                "`plot` needs Matplotlib. Run `pip install matplotlib`."
            )
        from optax_clip._reporting._plot import plot

        return plot(
            self.name, self._run, self._verdict, self._clipping or Clipping([], {})
        )

    def __repr__(self) -> str:
        paragraphs = (map(printable, lines) for lines in self._paragraphs if lines)
        return "\n\n".join(map("\n".join, paragraphs))


def with_notes(report: Report, notes: Sequence[str]) -> Report:
    """The report, with what a reader says of a file right after its verdict."""
    verdict, *rest = report._paragraphs
    paragraphs = [verdict, wrapped(" ".join(notes), later=""), *rest]
    return dataclasses.replace(report, _paragraphs=paragraphs, _notes=notes)


def with_paragraphs(report: Report, more: Iterable[Paragraph]) -> Report:
    return dataclasses.replace(report, _paragraphs=[*report._paragraphs, *more])


def _in_own_steps(run: Run, incident: Incident) -> Incident:
    first = run.step(incident.step)
    last = run.step(incident.step + incident.length - 1)
    return incident._replace(step=first, length=last - first + 1)


def _rewind_to(run: Run, onset: int, clock: Clock | None) -> int:
    if onset == 0:  # The trouble may be older than the watcher or the log.
        return 0
    updates = clock.updates_before(onset) if clock else run.earliest(onset)
    # A log that counts from 1 gives a loss the number of the update after it.
    counts_from_one = run.step(0) > 0
    return max(updates - 1 - counts_from_one, 0)


def _limits(
    run: Run, verdict: Verdict, chain: Chain | None
) -> tuple[dict[float, float], str]:
    """The limits, and a sentence that gives them or says why there are none."""
    onset, why_not = verdict.onset, chain.why_no_limits() if chain else None
    before = None if onset is None else run.earliest(onset)
    # No limit helps a run without a gradient.
    is_dead = (
        verdict.status == "stalled" and run.window[-1, 0] <= ROUNDING * run.largest[0]
    )
    if run.is_clipped or is_dead:
        return {}, ""
    if chain and (means := chain.means()):
        if onset is not None:
            since = chain.clock.updates - chain.clock.updates_before(onset)
            onset = max(means.length - since, 0)
        run = means
    elif why_not is not None:
        return {}, f"No limit is offered, because {why_not}" * bool(why_not)
    limits = suggest_limits(run, onset)
    is_of_use = limits and (chain is None or chain.takes_global_limit())
    return limits, _text.limits_sentence(limits, before) if is_of_use else ""


def make_report(name: str, run: Run, chain: Chain | None = None) -> Report:
    loss = course(run.rows)
    verdict = judge(run, loss, chain.skips() if chain else None)
    clock, onset, rewind_to = chain.clock if chain else None, None, None
    if verdict.onset is not None:
        onset = run.earliest(verdict.onset)
        rewind_to = _rewind_to(run, verdict.onset, clock)
    advice = [verdict.advice, _text.way_back(run, verdict, rewind_to, clock)]
    if mistakes := list(chain.wrong_orders()) if chain else []:
        advice = [
            "Put the chain in the right order.",
            *advice * (verdict.status == "diverged"),
        ]
    activity = [*activity_lines(chain)] if chain else []
    if any(line.startswith("  Warning:") for line in activity):
        advice.append("See the warning below.")
    opening = _text.headline(run, verdict), _text.loss_sentence(loss), *advice
    limits, on_limits = _limits(run, verdict, chain)
    if remarks := list(_text.remarks(run, verdict)):
        remarks.append(on_limits)

    def lines(sentences: Iterable[str]) -> Iterator[str]:
        for sentence in sentences:
            yield from wrapped(sentence)

    return Report(
        name=name,
        steps=run.length,
        nonfinite_steps=run.nonfinite_steps,
        incidents=[_in_own_steps(run, incident) for incident, _ in run.incidents],
        status=verdict.status,
        onset=onset,
        rewind_to=rewind_to,
        limits=limits,
        _run=run,
        _verdict=verdict,
        _loss=loss,
        _clipping=chain.state.clipping() if chain else None,
        _paragraphs=[
            [
                *wrapped(" ".join(filter(None, opening)), later=""),
                *wrapped(_text.how_steps_count(clock), later=""),
            ],
            [*lines(f"Wrong order: {mistake}" for mistake in mistakes)],
            [*_text.summary(name, run), *activity],
            incident_table(run, verdict.onset),
            [*lines(remarks)],
        ],
    )


def report_without_watcher(state: State) -> Report:
    """What the guards and clippers of a state did, which is too little for a status."""
    run = decode(jax.device_get(watch().init({}).history["watch"]), 0, 0, [])
    chain = Chain(state, None, run)
    verdict = Verdict(
        "unclear",
        "the state holds no watcher, so it does not show how the run went",
        "Use `optax_clip.protect`, and `migrate` the state to it.",
    )
    paragraphs: list[Paragraph] = [
        wrapped(f"{_text.headline(run, verdict)} {verdict.advice}", later=""),
        [*activity_lines(chain)],
    ]
    paragraphs += (wrapped(f"Wrong order: {x}") for x in chain.wrong_orders())
    return Report(
        "", 0, 0, [], verdict.status, None, None, {}, run, verdict, paragraphs
    )


def report_of_state(state: State, name: str | None) -> Report:
    """The report of the watcher in a state. `name` picks one of several."""
    watcher = state.watcher(name)
    run = state.run(watcher)
    return make_report(watcher.name, run, Chain(state, watcher, run))
