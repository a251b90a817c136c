"""A log with resumes, epochs, gaps and a cut gives the true rows, or says otherwise."""

import csv
import io
import json

import numpy as np
import pytest

from optax_clip._reporting._files._columns import Flags
from optax_clip._reporting._files._logs import read_log


def simulate(rng):
    """Each row that a trainer wrote, with the rows that stood in its run just then."""
    interval, per_epoch = int(rng.choice([1, 10])), int(rng.integers(4, 9))
    is_per_epoch = rng.random() < 0.5
    standing, step = [], 0
    for launch in range(rng.integers(1, 4)):
        if launch:
            standing = standing[: rng.integers(len(standing) - 2)]
            step = standing[-1][0] if standing else 0
            # The new rows may fall between the old ones.
            step -= 0 if is_per_epoch else int(rng.integers(interval))
        for i in range(rng.integers(3 * per_epoch, 40)):
            step += interval
            epoch, within = divmod(step - 1, per_epoch * interval)
            is_gap = rng.random() < 0.1 and launch == 0 and i > per_epoch
            norm = None if is_gap else float(rng.integers(1000, 10_000))
            standing = [*standing, (step, norm)]
            counter = within + 1 if is_per_epoch else step
            yield {"epoch": epoch + 1, "iter": counter, "grad_norm": norm}, standing


def as_line(row, names, form):
    if form == "json":
        return json.dumps({name: row[name] for name in names}) + "\n"
    quoting = csv.QUOTE_ALL if form == "quoted" else csv.QUOTE_MINIMAL
    csv.writer(line := io.StringIO(), quoting=quoting).writerow(map(row.get, names))
    return line.getvalue()


def check(seed, path):
    rng = np.random.default_rng(seed)
    rows, histories = zip(*simulate(rng), strict=True)
    names, form = (
        rng.permutation([*rows[0]]).tolist(),
        rng.choice(["json", "csv", "quoted"]),
    )
    header = "" if form == "json" else ",".join(names) + "\n"
    lines = [as_line(row, names, form) for row in rows]
    ends = len(header) + np.cumsum([len(line) for line in lines])
    cut = rng.integers(ends[9], ends[-1] + 1)
    path.write_bytes((header + "".join(lines))[:cut].encode())

    log = read_log(path, Flags())
    found, notes = [*zip(log.steps, log.norms, strict=True)], " ".join(log.notes)
    # A row is whole before its line break.
    whole = np.searchsorted(ends - (1 if form == "json" else 2), cut, "right")

    def true_rows(count):
        return [x for x in histories[count - 1] if x[1] is not None]

    if found != true_rows(whole):
        # A resume is known only from its second row.
        assert "goes back but not on" in notes or "cut off" in notes
        assert found in (true_rows(whole - 1), true_rows(whole - 2))
    if len(found) < sum(row["grad_norm"] is not None for row in rows[:whole]):
        assert "replace" in notes or "Passed over" in notes


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 150), marks=pytest.mark.slow)], ids=str
)
def test_the_rows_are_the_true_ones_or_a_note_says_what_is_left_out(seeds, tmp_path):
    for seed in seeds:
        check(seed, tmp_path / f"seed-{seed}")
