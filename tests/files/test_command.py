"""`optax-clip report` and `report(path)` give the report of a log, or a short error."""

import json
import subprocess
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pandas as pd
import pytest

import optax_clip as oc
from optax_clip._command import main
from optax_clip._reporting import _comparison
from optax_clip._reporting._files._logs import Log

STEPS = np.arange(10, 3010, 10)
_NOISE = np.random.default_rng(0).normal(0, 0.02, (2, len(STEPS)))
# The run is wrecked for good from step 2010 on, and has a NaN at step 1010.
NORMS = (0.55 + _NOISE[0]) * np.where(STEPS > 2000, 30, 1)
NORMS[100] = np.nan
LOSSES = 2.5 + _NOISE[1] + np.where(STEPS > 2000, 8, 0)


def write(path, header="step,loss,grad_norm"):
    rows = np.c_[STEPS, LOSSES, NORMS]
    np.savetxt(path, rows, delimiter=",", header=header, comments="", encoding="utf-8")
    return path


@pytest.fixture
def log(tmp_path):
    return write(tmp_path / "log.csv")


@pytest.fixture
def run(capsys):
    def run(*args):
        return main(["report", *map(str, args)]), *capsys.readouterr()

    return run


def test_the_command_prints_the_report_of_the_path(log, run):
    report = oc.report(state=log)
    assert report.status == "diverged"
    assert 1900 < report.onset <= 2010
    assert run(log)[:2] == (0, f"{report}\n")
    assert str(oc.report(str(log))) == str(report)
    text = " ".join(str(report).split())
    assert "The gradient norm is 'grad_norm'. The loss is 'loss'." in text
    assert "zclip(max_norm=None)" not in text


def test_compare_adds_the_table_of_clippers(log, run):
    out = run(log, "--compare")[1]
    assert out.startswith(str(oc.report(log)))
    text = " ".join(out.split())
    assert "one row for every 10 steps" in text
    assert "clip_by_global_norm(1.0) 100 (33.3%) 100" in text
    assert max(map(len, out.splitlines())) <= 80


def test_json_is_one_valid_object(log, run):
    code, out, err = run(log, "--json")
    found = json.loads(out, parse_constant=pytest.fail)
    assert (code, err) == (0, "")
    assert (found["path"], found["steps"], found["checkpoint"]) == (str(log), 300, None)
    assert (found["onset"], found["rewind_to"]) == (2001, 1999)
    assert found["reason"] in " ".join(run(log)[1].split())
    assert [found["best_loss"], found["last_loss"]] == pytest.approx([2.5, 10.5], 0.02)
    assert " ".join(found["notes"]) in " ".join(run(log)[1].split())
    assert found["status"] == "diverged"
    assert 0.55 < found["limits"]["0.1"] < 0.65
    first = found["incidents"][0]
    assert (tuple(first), first["step"], first["norm"]) == (
        oc.Incident._fields,
        1010,
        None,
    )


def test_check_fails_only_for_a_lost_run(log, tmp_path, run):
    sound_run().to_csv(sound := tmp_path / "sound.csv")
    sound_run()[:8].to_csv(short := tmp_path / "short.csv")
    codes = [run(x, "--check")[0] for x in (sound, short, log, tmp_path / "none")]
    assert codes == [0, 0, 1, 2]
    assert [run(sound, log, *flag)[0] for flag in ([], ["--check"])] == [0, 1]


def test_a_sweep_has_a_row_for_each_path_even_if_one_is_unreadable(log, tmp_path, run):
    sound_run().to_csv(sound := tmp_path / "\x1b[31m.csv")
    paths = sound, tmp_path / "none", log
    code, out, err = run(*paths, "--check")
    assert (code, err.count("error"), "\x1b" in out) == (2, 1, False)
    _, fine, missing, lost = map(str.split, out.splitlines())
    assert (fine[:2], missing[:-1]) == (["healthy", "-"], ["error", *"----"])
    assert (lost[:2], lost[-1]) == (["diverged", "2,001"], str(log))
    assert [*map(float, lost[2:5])] == pytest.approx([2.5, 10.5, 0.58], 0.03)
    found = map(json.loads, run(*paths, "--json")[1].splitlines())
    assert [x["status"] for x in found] == ["healthy", "error", "diverged"]
    with pytest.raises(SystemExit, match="2"):
        run(*paths, "--plot", tmp_path / "plot.png")


def test_a_log_of_the_examples_has_null_for_nan(tmp_path, run):
    names = "step", "loss", "clip/norm", "clip/nonfinite_steps"
    rows = [(step, 2.0, 0.5, 0) for step in range(1, 14)] + [(14, None, None, 1)]
    lines = (json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    found = json.loads(run(tmp_path / "metrics.jsonl", "--json")[1])
    assert (found["status"], found["incidents"][-1]["step"]) == ("diverged", 14)


def sound_run():
    columns = {
        "step": STEPS,
        "loss": 2.5 + 1 / STEPS**0.2,
        "grad_norm": 0.55 + _NOISE[0],
    }
    return pd.DataFrame(columns)


SAVERS = {
    "csv": lambda x, path: x.to_csv(path),
    "csv without steps": lambda x, path: x.drop(columns="step").to_csv(
        path, index=False
    ),
    "json lines": lambda x, path: x.to_json(path, orient="records", lines=True),
    "json": lambda x, path: x.to_json(path),
}


@pytest.mark.parametrize(
    "lost",
    [
        ["loss", "grad_norm"],
        ["grad_norm"],
        ["loss"],
    ],
    ids=str,
)
@pytest.mark.parametrize("saver", SAVERS)
def test_nan_that_pandas_saved_as_nothing_is_not_healthy(saver, lost, tmp_path, run):
    frame = sound_run()
    frame.loc[150:, lost] = np.nan
    SAVERS[saver](frame, tmp_path / "log")
    found = json.loads(run(tmp_path / "log", "--json")[1])
    assert found["status"] not in ("healthy", "recovered")
    last = 149 if "without steps" in saver else 1500
    assert f"after step {last}. If null" in found["notes"][-1]


def test_norms_from_after_clipping_give_no_limit(tmp_path):
    frame = sound_run()
    frame.to_csv(tmp_path / "log.csv")
    report = oc.report(tmp_path / "log.csv")
    assert (report.status, bool(report.limits)) == ("healthy", True)
    frame["grad_norm"] = np.minimum(6 * frame["grad_norm"], 3)
    frame.to_csv(tmp_path / "log.csv")
    report = oc.report(tmp_path / "log.csv")
    assert report.limits == {}
    assert "logged after clipping" in " ".join(str(report).split())


def test_a_trainers_folder_gives_its_latest_state(tmp_path, run):
    for folder, rows in (("checkpoint-90", 9), ("checkpoint-300", 30), (".", 20)):
        (tmp_path / folder).mkdir(exist_ok=True)
        history = sound_run()[:rows].to_dict("records")
        state = {"global_step": 10 * rows, "log_history": history}
        (tmp_path / folder / "trainer_state.json").write_text(
            json.dumps(state, indent=2)
        )
    found = json.loads(run(tmp_path, "--json")[1])
    assert found["steps"] == 30
    assert "checkpoint-300" in found["notes"][0]
    assert oc.report(tmp_path / "checkpoint-90").steps == 9


def test_a_columns_name_stays_text(tmp_path, run):
    name = "\x1b[2J$\\frac{$"
    path = write(tmp_path / "$^$.csv", f"step,loss,{name}")
    code, out, _ = run(path, "--norm", name, "--plot", tmp_path / "plot.png")
    assert code == 0
    assert "\x1b" not in out
    assert r"\x1b[2J$" in out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_layers_name_stays_text(tmp_path, run):
    tx, name = oc.watch(name="$_$"), "\x1b[2J$\\frac{$"
    norms = np.ones(40, np.float32)
    grads = {name: np.where(np.arange(40) == 35, np.nan, norms), "b": norms}
    start = tx.init({name: 0.0, "b": 0.0})
    state, _ = jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), start, grads)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
    code, out, _ = run(tmp_path / "state", "--plot", tmp_path / "plot.png")
    assert code == 0
    assert "\x1b" not in out
    assert r"\x1b[2J$" in out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nowhere"], "There is no file or folder 'nowhere'."),
        (["gs://bucket/run"], "Copy or mount a bucket first."),
        (["."], "Pass one of 'log.csv' within it."),
        (["/dev/null"], "no regular file"),
        (["log.csv", "--norm", "g"], "log.csv: It has no values in a column 'g'"),
        (["log.csv", "--run", "b"], "It holds 1 run: '1'."),
        (["log.csv", "--step", "3"], "--step-column chooses"),
        (["log.csv", "--json", "--plot", "nowhere/a.png"], "Cannot save the plot"),
        (["log.csv", "--json", "--plot", "a.doc"], "'doc' is not supported"),
    ],
)
def test_an_error_is_one_line_and_exit_code_2(args, cause, log, run, monkeypatch):
    monkeypatch.chdir(log.parent)
    code, out, err = run(*args)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_missing_reader_gives_the_pip_line(tmp_path, run, monkeypatch):
    (tmp_path / "_METADATA").touch()
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    code, _, err = run(tmp_path)
    assert code == 2
    assert 'orbax is missing. Run `pip install "optax-clip[report]"`.' in err


@pytest.mark.slow
def test_importing_the_library_imports_no_reader():
    code = "import sys, optax_clip; print(*{x.split('.')[0] for x in sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    imported = set(done.stdout.split())
    assert "optax_clip" in imported
    readers = {"pandas", "orbax", "tensorboard", "msgpack", "tqdm", "matplotlib"}
    assert not imported & readers


@pytest.mark.slow
def test_the_table_counts_what_the_transformations_do():
    rng = np.random.default_rng(1)
    norms = rng.lognormal(-1, 0.3, 1500).astype(np.float32)
    norms[[5, 300, 700, 1100, 1101, 1300]] = 0, 9, np.nan, 1.5, 40, np.inf
    losses = np.ma.array(rng.normal(3, 0.1, 1500), np.float32)
    losses[[900, 950]], losses[[400, 1200]] = (50, np.nan), np.ma.masked
    comparison = _comparison.compare(Log(np.arange(1500), norms, losses, []), 1000)

    medians = [np.median(np.fmin(norms[i - 128 : i], 1e9)) for i in range(128, 1500)]
    is_spike = ~(norms[128:] <= 3 * np.array(medians))
    assert comparison.spikes == is_spike.sum() >= 5
    limit = round(float(np.nanquantile(norms[:1000], 0.9)), 2)
    assert comparison.effects[1].candidate == f"clip_by_global_norm({limit})"
    # A missing loss must be as harmless as a usual one.
    rows = norms, losses.filled(3)
    for name, changed, halved, left in comparison.effects:
        tx = eval(name.replace("...", "inner"), vars(oc) | {"inner": optax.identity()})
        step = lambda s, x, tx=tx: tx.update(x[0], s, value=x[1])[::-1]  # noqa: E731
        passed = np.asarray(jax.lax.scan(step, tx.init(0.0), rows)[1])
        is_changed = np.where(np.isfinite(norms), passed < norms, passed == 0)
        assert changed == is_changed.sum(), name
        assert halved == (is_changed & ~(2 * passed >= norms)).sum(), name
        assert left == (is_spike & ~(passed[128:] <= 3 * np.array(medians))).sum(), name


def test_the_table_of_a_long_log_covers_its_last_rows(log, run, monkeypatch):
    monkeypatch.setattr(_comparison, "MOST_ROWS", 200)
    text = " ".join(run(log, "--compare")[1].split())
    assert "to the last 200 norms" in text
    assert "clip_by_global_norm(1.0) 100 (50.0%)" in text
