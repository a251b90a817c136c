"""The command `optax-clip`."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from optax_clip._reporting._files._columns import Flags
from optax_clip._reporting._files._messages import FORMS, first_line
from optax_clip._reporting._paths import report_of_path
from optax_clip._reporting._report import Report
from optax_clip._reporting._words import number, printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("optax-clip")
    summary = "Say how a training run went, from its checkpoint or its log."
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "report", help=summary, description=summary, epilog=FORMS, allow_abbrev=False
    )
    add = command.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a checkpoint, a log, or a folder of either",
    )
    add("--check", action="store_true", help="exit with 1 if a run diverged or stalled")
    add("--plot", type=Path, metavar="FILE", help="save a plot, as in run.png")
    add = command.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one line of JSON for each run")
    add("--compare", action="store_true", help="show what each clipper does to a log")
    add = command.add_argument_group("for a checkpoint").add_argument
    add("--step", type=int, help="the step to read (default: the latest)")
    add("--name", help="the watcher, if there are several")
    add = command.add_argument_group("for a log").add_argument
    add("--norm", metavar="COLUMN", help="the global gradient norm before clipping")
    add("--loss", metavar="COLUMN", help="the training loss")
    add("--step-column", metavar="COLUMN", help="the step")
    add("--run", help="the run, if there are several")
    return parser


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(x) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(x) for x in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _fields(path: str, report: Report) -> dict[str, Any]:
    public = "status", "onset", "rewind_to", "steps", "limits", "incidents"
    return {
        "path": path,
        **{x: getattr(report, x) for x in public},
        "reason": report._verdict.reason,
        "notes": report._notes,
        "checkpoint": report._checkpoint,
        "best_loss": report._loss and report._loss.best,
        "last_loss": report._loss and report._loss.last,
    }


def _table(runs: list[dict[str, Any]]) -> Iterator[str]:
    """A row for each run. The limit is the one that would clip 10% of the steps."""
    rows = [["status", "onset", "best loss", "last loss", "limit", "run"]]
    for run in runs:
        floats = (
            run.get("best_loss"),
            run.get("last_loss"),
            run.get("limits", {}).get(0.1),
        )
        onset = "-" if run.get("onset") is None else f"{run['onset']:,}"
        figures = ("-" if x is None else number(x) for x in floats)
        rows.append([run["status"], onset, *figures, printable(run["path"])])
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for status, *cells, path in rows:
        yield "  ".join([status.ljust(first), *map(str.rjust, cells, widths), path])


def _save_plot(report: Report, path: Path) -> None:
    try:
        report.plot().savefig(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot save the plot: {first_line(error)}") from None


def _read(path: str, args: argparse.Namespace) -> tuple[Report | None, dict[str, Any]]:
    """The report and its fields. An error goes to standard error."""
    flags = Flags(args.norm, args.loss, args.step_column, args.run)
    try:
        report = report_of_path(
            path, args.name, args.step, flags, with_comparison=args.compare
        )
        if args.plot:
            _save_plot(report, args.plot)
        return report, _fields(path, report)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        reason = str(error)
    except MemoryError:
        reason = f"{path}: Memory ran out. A log can take up to 4 GB."
    print(printable(f"error: {reason}"), file=sys.stderr)
    return None, {"path": path, "status": "error", "reason": reason}


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 2 after an error, 1 if `--check` finds a lost run, and otherwise 0."""
    parser = _parser()
    args = parser.parse_args(argv)
    if (is_sweep := len(args.paths) > 1) and (args.plot or args.compare):
        parser.error("--plot and --compare take one path")
    runs = []
    try:
        for path in args.paths:
            report, fields = _read(path, args)
            runs.append(fields)
            if args.json and (report or is_sweep):
                print(json.dumps(_plain(fields), allow_nan=False), flush=True)
            elif report and not is_sweep:
                print(report)
    except KeyboardInterrupt:
        return 130
    if is_sweep and not args.json:
        print(*_table(runs), sep="\n")
    statuses = {run["status"] for run in runs}
    if "error" in statuses:
        return 2
    return int(args.check and not statuses.isdisjoint(["diverged", "stalled"]))
