"""Replays a logged run: what would each clipper and the guard have done to its norms?

The file is a CSV with the columns `step,loss,norm`, and a row for each step.
"""

import argparse
import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import optax_clip as oc

CANDIDATES: dict[str, Callable[[], optax.GradientTransformationExtraArgs]] = {
    "clip_by_global_norm(1.0)": lambda: oc.clip_by_global_norm(1.0),
    "zclip()": oc.zclip,
    "zclip(max_norm=None)": lambda: oc.zclip(max_norm=None),
    "auto_clip(99.0, window=1000)": lambda: oc.auto_clip(99.0, window=1000),
    "skip_bad_steps(...)": lambda: oc.skip_bad_steps(optax.identity()),
}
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
        reader = csv.DictReader(file, restval="", skipinitialspace=True)
        header = list(reader.fieldnames or [])
        if any(header.count(column) != 1 for column in Trace._fields):
            raise ValueError(
                "line 1 must name the columns step, loss and norm once each, with "
                f"commas between them; got {header}."
            )
        for row in reader:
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


def rises(norms: np.ndarray) -> np.ndarray:
    """Each norm over the median of the window before it, or 0 without a full window."""
    finite, result = np.where(np.isfinite(norms), norms, np.inf), np.zeros(len(norms))
    for step in range(SPIKE_WINDOW, len(norms)):
        if 0 < (median := np.median(finite[step - SPIKE_WINDOW : step])) < np.inf:
            result[step] = finite[step] / median
    return result


def comparison(trace: Trace) -> Iterator[str]:
    rise = rises(trace.norm)
    is_spike, norms = rise > SPIKE_RATIO, trace.norm.astype(np.float32)
    yield (
        f"| candidate | steps changed | of them by over half | of {is_spike.sum()} "
        "spikes, still one |"
    )
    yield "|---|--:|--:|--:|"
    for name, make in CANDIDATES.items():
        _, passed = replay(make(), trace)
        changed = (passed < norms) | (np.isfinite(passed) & ~np.isfinite(norms))
        halved = changed & ~(passed >= norms / 2)
        with np.errstate(invalid="ignore"):
            kept = np.where(changed, passed / np.where(changed, norms, 1), 1)
            left = is_spike & (rise * kept > SPIKE_RATIO)
        yield (
            f"| `{name}` | {changed.sum():,} ({changed.mean():.1%}) "
            f"| {halved.sum():,} | {left.sum()} |"
        )


def watched(trace: Trace) -> oc.Report:
    """The report of the recommended chain, with a window over the whole run."""
    guarded = oc.skip_bad_steps(oc.zclip())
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

    print(*comparison(trace), sep="\n")
    if first := int(trace.step[0]):
        print(f"\nThe report counts from 0, which is step {first} of the file.")
    report = watched(trace)
    print(f"\n{report}")
    if args.plot:
        report.plot().savefig(args.plot)


if __name__ == "__main__":
    main()
