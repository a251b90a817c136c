"""Replays a logged run: what would each clipper and the guard have done to its norms?

This is `optax-clip report` for a log, with the table in Markdown.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import optax_clip as oc
from optax_clip._reporting._comparison import SPIKE_RATIO, Comparison, compare
from optax_clip._reporting._files._columns import Flags
from optax_clip._reporting._files._logs import read_log


def markdown(comparison: Comparison) -> Iterator[str]:
    rows, spikes, effects = comparison
    yield (
        f"| candidate | of {rows:,} steps, changed | of them by over half "
        f"| of {spikes} spikes, still over {SPIKE_RATIO} times the median |"
    )
    yield "|---|--:|--:|--:|"
    for name, changed, halved, left in effects:
        yield f"| `{name}` | {changed:,} ({changed / rows:.1%}) | {halved:,} | {left} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--plot", type=Path, help="where to save the report's plot")
    args = parser.parse_args(argv)
    try:
        log = read_log(args.path, Flags())
    except (OSError, ValueError) as error:
        parser.error(f"{args.path}: {error}")

    report = oc.replay(log.norms, log.losses, log.steps)
    print(*markdown(compare(log, report.onset)), sep="\n")
    print("", *log.notes, "", report, sep="\n")
    if args.plot:
        report.plot().savefig(args.plot)


if __name__ == "__main__":
    main()
