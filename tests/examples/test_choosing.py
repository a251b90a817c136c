import dataclasses
import math
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import optax_clip as oc
from benchmarks.choosing import report, study
from benchmarks.choosing.__main__ import main
from benchmarks.choosing.methods import make_optimizer
from benchmarks.choosing.study import Cell, Trainer
from benchmarks.choosing.workloads import WORKLOADS, Workload
from examples.common.run import Run
from examples.language_model.faults import Faults

DOCS = Path(__file__).parents[2] / "docs"


class Number(nnx.Module):
    def __init__(self, *, rngs):
        self.x = nnx.Param(np.float32(8))


def half_square(model, rows):
    return model.x[...] ** 2 / 2


ROWS = np.zeros((1, 1), np.uint8)
BOWL = Workload(
    Number, half_square, half_square, ROWS, ROWS, 1, lambda _: optax.sgd(0.5), 32.0, {}
)


def test_runs_on_a_bowl_end_where_arithmetic_says():
    trainer = Trainer(BOWL, steps=2)
    assert trainer.train("no limit", Faults(), 0) == 2**2 / 2
    assert trainer.train("limit 1", Faults(), 0) == 7**2 / 2
    assert trainer.train("limit 1", Faults(spike=1), 0) == pytest.approx(7**2 / 2)
    assert trainer.train("no limit", Faults(spike=1), 0) == math.inf
    assert trainer.train("limit 1", Faults(nan=1), 0) == math.inf  # It learnt nothing.


def test_a_fixed_limit_is_guarded_against_nan():
    trainer, faults = Trainer(BOWL, steps=80), Faults(nan=0.3)
    assert trainer.train("limit 1", faults, 0) < 1e-6


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("no limit", set()),
        ("limit 0.1", {"clip_by_global_norm"}),
        ("AGC", {"adaptive_grad_clip"}),
        ("adagc", {"adagc"}),
        ("zclip", {"zclip"}),
        ("auto_clip", {"auto_clip"}),
    ],
)
def test_a_method_is_made_of_what_its_name_says(method, parts):
    optimizer = make_optimizer(method, BOWL, 1)
    names = jax.eval_shape(lambda: oc.metrics(optimizer.init(np.ones(2, "f"))))
    assert {name.split("/")[0] for name in names} == {"skip_bad_steps", *parts}


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_fits_its_data_and_agc(name):
    workload = WORKLOADS[name]()
    optimizer = make_optimizer("AGC", workload, 100)

    def losses():
        model = workload.build(rngs=nnx.Rngs(0))
        optimizer.init(nnx.to_pure_dict(nnx.state(model)))
        return workload.held_out_loss(model, workload.held_out)

    assert jax.eval_shape(losses).shape == ()
    assert workload.train.dtype == np.uint8  # As a corrupt batch is.


def test_the_table_gives_paired_gaps_with_their_noise():
    cells = study.cells(["limit 1", "zclip", "limit 10"], range(3))
    losses = {cell: 1.0 + cell.seed for cell in cells}
    losses[Cell("LSTM", "clean", "zclip", 1)] *= 1.09
    losses[Cell("LSTM", "faults", "limit 10", 0)] = math.inf
    *_, reference, zclip, loose = report.table(losses).splitlines()
    assert reference.startswith("| limit 1 (loss) | 2.000 ±0.577 |")
    assert zclip == "| zclip | +3.0 ±3.0 |" + " +0.0 ±0.0 |" * 5 + " +0.5 ±0.5 |"
    assert loose.startswith("| limit 10 | +0.0 ±0.0 | 1 diverged |")


@pytest.mark.parametrize(
    ("flag", "message"), [("--methods", "are not among"), ("--seeds", "at least two")]
)
def test_a_bad_flag_is_named(flag, message, tmp_path, capsys):
    assert main(["--out", str(tmp_path), flag, "7"]) == 2
    assert message in capsys.readouterr().err


def test_an_interrupted_study_resumes_and_repeats_no_run(tmp_path, monkeypatch, capsys):
    calls = []

    def train(self, method, faults, seed):
        calls.append(method)
        if len(calls) == 10:
            raise KeyboardInterrupt
        return 1.0 if method == "adagc" else 2.0

    monkeypatch.setattr(study, "WORKLOADS", dict.fromkeys(WORKLOADS, lambda: BOWL))
    monkeypatch.setattr(Trainer, "train", train)
    out = ["--out", str(tmp_path)]
    with pytest.raises(KeyboardInterrupt):
        main(out)
    assert main([*out, "--no-train"]) == 2
    assert "not a finished study" in capsys.readouterr().err
    assert main([*out, "--steps", "5"]) == 2
    assert "steps: 600 -> 5" in capsys.readouterr().err

    assert main(out) == 0
    records = Run(tmp_path).records()
    assert len(records) == len(study.read_losses(records)) == len(calls) - 1
    assert "| adagc | -50.0 ±0.0 |" in capsys.readouterr().out
    assert (tmp_path / "choosing.png").exists()


@pytest.mark.parametrize("part", ["spike_rules", "other_limits"])
def test_the_manual_shows_the_stored_results(part):
    run = Run(DOCS / "results" / "choosing" / part)
    losses = study.read_losses(run.records())
    page = (DOCS / "results" / "choosing.md").read_text(encoding="utf-8")
    assert report.table(losses) in page
    assert run.settings()["faults"] == dataclasses.asdict(study.CONDITIONS["faults"])
