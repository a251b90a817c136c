import collections
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import tyro
from tqdm import tqdm

import optax_clip as oc
from benchmarks.verdicts import training
from benchmarks.verdicts.moving_targets import TASKS
from benchmarks.verdicts.training import Run

SEEDS: dict[str, Sequence[int]] = {
    "tuning": [*range(20), *range(100, 116)],
    "reported": range(200, 216),
}
_STATUSES = ("healthy", "recovered", "unclear", "diverged", "stalled")
_TRUTHS = ("sound", "damaged", "failed")

Result = tuple[Run, oc.Report]


def confusion_table(results: Sequence[Result]) -> Iterator[str]:
    counts: dict[tuple[str, str], collections.Counter[str]]
    counts = collections.defaultdict(collections.Counter)
    for run, report in results:
        for scenario in (run.scenario, "**all**"):
            counts[run.truth, scenario][report.status] += 1
    yield f"| truth | scenario | {' | '.join(_STATUSES)} |"
    yield "|---|---|" + "--:|" * len(_STATUSES)
    for truth in _TRUTHS:
        for scenario in (*training.BENIGN, *TASKS, *training.FAULTS, "**all**"):
            if row := counts[truth, scenario]:
                cells = " | ".join(str(row[status] or "") for status in _STATUSES)
                yield f"| {truth} | {scenario} | {cells} |"


def onset_table(results: Sequence[Result]) -> Iterator[str]:
    leads = collections.defaultdict(list)
    for run, report in results:
        if run.truth == "failed" and run.first_bad_step and report.onset is not None:
            leads[run.scenario].append(run.first_bad_step - report.onset)
    yield "| scenario | onsets | late | exact | steps early: median | most |"
    yield "|---|--:|--:|--:|--:|--:|"
    for scenario, each in leads.items():
        late, median = sum(lead < 0 for lead in each), statistics.median(each)
        cells = scenario, len(each), late, each.count(0), f"{median:g}", max(each)
        yield f"| {' | '.join(map(str, cells))} |"


def stopping_table(runs: Sequence[Run]) -> Iterator[str]:
    """How many sound runs a loop would stop, if it asked every 100 steps."""
    stopped = collections.defaultdict(list)
    for run in tqdm([x for x in runs if x.truth == "sound"], "asking"):
        ends = range(100, len(run.norms) + 1, 100)
        statuses = (oc.replay(run.norms[:n], run.losses[:n]).status for n in ends)
        stopped[run.scenario].append(any(x in _STATUSES[-2:] for x in statuses))
    yield "| scenario | sound runs | stopped on the way |"
    yield "|---|--:|--:|"
    for scenario, flags in stopped.items():
        yield f"| {scenario} | {len(flags)} | {sum(flags)} |"


def verdicts(
    out: Path = Path("runs/verdicts"), seeds: Literal["reported", "tuning"] = "reported"
) -> None:
    """Train small models, some until they fail, and compare each report with the truth.

    Args:
        out: Keeps the log of each run, so that a second call trains nothing.
        seeds: The verdict's rules were chosen on the tuning seeds alone.
    """
    runs = list(tqdm(training.runs(SEEDS[seeds], out), "runs"))
    results = [(run, oc.replay(run.norms, run.losses)) for run in runs]
    print(*confusion_table(results), "", *onset_table(results), sep="\n")
    print("", *stopping_table(runs), sep="\n")
    blind = [(run, oc.replay(run.norms)) for run in runs]
    print("\nWithout the loss:\n", *confusion_table(blind), sep="\n")


if __name__ == "__main__":
    tyro.cli(verdicts, prog="python -m benchmarks.verdicts")
