"""The command `optax-clip`."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optax_clip._reporting._files._columns import Flags
from optax_clip._reporting._files._messages import FORMS, first_line
from optax_clip._reporting._paths import report_of_path
from optax_clip._reporting._report import Report
from optax_clip._reporting._words import printable


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("optax-clip")
    summary = "Say how a training run went, from its checkpoint or its log."
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "report", help=summary, description=summary, epilog=FORMS, allow_abbrev=False
    )
    add = command.add_argument
    add("path", metavar="PATH", help="a checkpoint, a log, or a folder of either")
    add("--plot", type=Path, metavar="FILE", help="save a plot, as in run.png")
    add = command.add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="print one JSON object and nothing else")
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


def _as_json(report: Report) -> str:
    fields = "status", "onset", "steps", "limits", "incidents"
    values = {x: getattr(report, x) for x in fields} | {"notes": report._notes}
    return json.dumps(_plain(values), allow_nan=False)


def _save_plot(report: Report, path: Path) -> None:
    try:
        report.plot().savefig(path)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot save the plot: {first_line(error)}") from None


def main(argv: Sequence[str] | None = None) -> int:
    """Gives 0 if a report was made, whatever its verdict, and 2 if not."""
    args = _parser().parse_args(argv)
    flags = Flags(args.norm, args.loss, args.step_column, args.run)
    try:
        report = report_of_path(
            args.path, args.name, args.step, flags, with_comparison=args.compare
        )
        if args.plot:
            _save_plot(report, args.plot)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    except MemoryError:
        print("error: Memory ran out. A log can take up to 4 GB.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(_as_json(report) if args.json else report)
    return 0
