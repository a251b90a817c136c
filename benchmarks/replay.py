"""Replays a logged run: what would each clipper and the guard have done to its norms?

The file is a CSV with the columns `step,loss,norm`, and a row for each step.
"""

import argparse
import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_clip as oc

# A spike is a norm over this many times the median of these many before it.
SPIKE_RATIO, SPIKE_WINDOW = 3, 128


class Trace(NamedTuple):
    """The columns of a log."""

    step: np.ndarray
    loss: np.ndarray
    norm: np.ndarray


def _parse(row: dict[str, str], where: str) -> list[float]:
    if None in row:
        raise ValueError(f"{where} has more values than the header has names.")
    numbers = []
    for column in Trace._fields:
        try:
            numbers.append(float(row[column]))
        except ValueError:
            raise ValueError(
                f"{where}: the {column} {row[column]!r} is no number such as 0.25, "
                "1e-3 or nan."
            ) from None
    if numbers[-1] < 0:
        raise ValueError(f"{where}: the norm {row['norm']!r} is negative.")
    return numbers


def read(path: Path) -> Trace:
    """Raises a `ValueError` that names the line, unless each row is the next step."""
    rows: list[list[float]] = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file, restval="")
        header = reader.fieldnames = [
            x.strip().lower() for x in reader.fieldnames or []
        ]
        if any(header.count(column) != 1 for column in Trace._fields):
            raise ValueError(
                "line 1 must name the columns step, loss and norm once each, with "
                f"commas between them; got {header}."
            )
        for row in reader:
            if not any(str(value).strip() for value in row.values()):
                continue
            rows.append(_parse(row, where := f"line {reader.line_num}"))
            if len(rows) > 1 and rows[-1][0] != rows[-2][0] + 1:
                raise ValueError(
                    f"{where}: step {row['step']} follows step {rows[-2][0]:.0f}. A "
                    "replay needs each step once, in order."
                )
    if not rows:
        raise ValueError("there is no row below the header.")
    return Trace(*np.array(rows).T)


def replay(tx: Any, trace: Trace) -> tuple[Any, np.ndarray]:
    """The last state, and what became of each norm as a scalar gradient."""

    def step(state: Any, row: jax.Array) -> tuple[Any, jax.Array]:
        norm, state = tx.update(row[1], state, value=row[0])
        return state, norm

    rows = np.c_[trace.loss, trace.norm].astype(np.float32)
    state, norms = jax.lax.scan(step, tx.init(np.float32(0)), rows)
    return state, np.asarray(norms)


def medians(norms: np.ndarray) -> np.ndarray:
    """The median of the window before each step, or inf until a window is full."""
    ordered = np.nan_to_num(norms, nan=np.inf, posinf=np.inf)
    result = np.full(len(norms), np.inf)
    for step in range(SPIKE_WINDOW, len(norms)):
        result[step] = np.median(ordered[step - SPIKE_WINDOW : step])
    return result


def candidates(report: oc.Report) -> dict[str, Any]:
    """What needs only the global norm. One limit is taken from the run's own report."""
    limit = float(f"{np.nan_to_num(report.quantile(0.9), nan=1):.2g}")
    return {
        "clip_by_global_norm(1.0)": oc.clip_by_global_norm(1.0),
        f"clip_by_global_norm({limit})": oc.clip_by_global_norm(limit),
        "zclip()": oc.zclip(),
        "zclip(max_norm=None)": oc.zclip(max_norm=None),
        "auto_clip(99.0, window=1000)": oc.auto_clip(99.0, window=1000),
        "skip_bad_steps(...)": oc.skip_bad_steps(optax.identity()),
    }


def comparison(trace: Trace, report: oc.Report) -> Iterator[str]:
    norms = trace.norm.astype(np.float32)
    ceiling = SPIKE_RATIO * medians(norms)
    is_spike = np.isfinite(ceiling) & ~(norms <= ceiling)
    yield (
        f"| candidate | steps changed | of them by over half | of {is_spike.sum()} "
        f"spikes, still over {SPIKE_RATIO} times the median |"
    )
    yield "|---|--:|--:|--:|"
    for name, tx in candidates(report).items():
        _, passed = replay(tx, trace)
        changed = (passed < norms) | (np.isfinite(passed) & ~np.isfinite(norms))
        halved = changed & ~(passed >= norms / 2)
        left = is_spike & ~(passed <= ceiling)
        yield (
            f"| `{name}` | {changed.sum():,} ({changed.mean():.1%}) "
            f"| {halved.sum():,} | {left.sum()} |"
        )


def watched(trace: Trace) -> oc.Report:
    """The report of the recommended chain, with a window over the whole run."""
    guarded = oc.skip_bad_steps(oc.clip_by_global_norm(1.0), num_stds=None)
    tx = optax.chain(oc.watch(window=len(trace.step), loss_name="value"), guarded)
    return oc.report(replay(tx, trace)[0])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--plot", type=Path, help="where to save the report's plot")
    args = parser.parse_args(argv)
    try:
        trace = read(args.path)
    except UnicodeDecodeError:
        parser.error(f"{args.path} is not UTF-8. Save it in that encoding.")
    except (OSError, ValueError, csv.Error) as error:
        parser.error(f"{args.path}: {error}")

    report = watched(trace)
    print(*comparison(trace, report), sep="\n")
    if first := int(trace.step[0]):
        print(f"\nThe report counts from 0, which is step {first} of the file.")
    print(f"\n{report}")
    if args.plot:
        report.plot().savefig(args.plot)


if __name__ == "__main__":
    main()
