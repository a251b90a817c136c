"""A checkpoint from any writer gives the report of the state that was saved."""

import functools
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_clip as oc
from optax_clip._command import main
from optax_clip._reporting._files import _checkpoints
from tests.monitoring.helpers import accumulating, steady, train

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests" / "released"
PARAMS = {"body": np.ones((8, 64), np.float32), "head": {"w": np.ones(8, np.float32)}}
SCALES = np.random.default_rng(0).uniform(0.02, 0.03, 60).astype(np.float32)
SCALES[[20, 30]] = np.nan, 9
TX = oc.protect(optax.adam(0.1))


@functools.cache
def final_state():
    def step(state, scale):
        grads = optax.tree.scale(scale, PARAMS)
        return TX.update(grads, state, PARAMS, value=2.5 + scale)[1], None

    return jax.jit(lambda: jax.lax.scan(step, TX.init(PARAMS), SCALES)[0])()


def assert_reports_the_run(path):
    report = oc.report(path)
    assert [x.step for x in report.incidents] == [20, 30]
    assert report.incidents[1].norm == pytest.approx(9 * 520**0.5)
    assert set(str(oc.report(final_state())).split("\n")) <= set(
        str(report).split("\n")
    )
    return report


def save(path, state, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(path, state)
    return path


def save_steps(folder, steps, **options):
    """The last step holds the run, and the others a fresh state."""
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in steps:
            state = final_state() if step == steps[-1] else TX.init(PARAMS)
            items = ocp.args.Composite(
                params=ocp.args.StandardSave(PARAMS),
                optimizer=ocp.args.StandardSave(state),
                notes=ocp.args.JsonSave({}),
            )
            manager.save(step, args=items)
    return folder


@pytest.fixture(scope="module")
def managed(tmp_path_factory):
    return save_steps(tmp_path_factory.mktemp("run"), [9, 60])


def contents(folder):
    return {x: x.stat().st_mtime_ns for x in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("part", ["", "60", "60/optimizer"])
def test_a_managers_root_or_step_or_item_is_read_and_left_alone(part, managed):
    before = contents(managed)
    assert_reports_the_run(managed / part)
    assert contents(managed) == before


def test_an_earlier_step_is_chosen_by_its_number(managed, capsys):
    assert main(["report", str(managed), "--step", "9", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 0
    assert main(["report", str(managed), "--step", "7"]) == 2
    assert "no step 7. Its steps are 60, 9." in capsys.readouterr().err


def rename_as_temporary(step):
    step.rename(f"{step}.orbax-checkpoint-tmp")


def remove_the_commit_time(step):
    """As in a bucket, where a step has its final name from the start."""
    path = step / "_CHECKPOINT_METADATA"
    metadata = json.loads(path.read_text()) | {"commit_timestamp_nsecs": None}
    path.write_text(json.dumps(metadata))


def remove_the_items(step):
    for item in ("params", "optimizer"):
        shutil.rmtree(step / item)


def remove_one_items_metadata(step):
    (step / "optimizer" / "_METADATA").unlink()


@pytest.mark.parametrize(
    "spoil",
    [
        rename_as_temporary,
        remove_the_commit_time,
        remove_the_items,
        remove_one_items_metadata,
    ],
)
def test_a_half_written_step_is_passed_over(spoil, managed, tmp_path, capsys):
    shutil.copytree(managed / "60", tmp_path / "60")
    shutil.copytree(managed / "9", tmp_path / "100")
    spoil(tmp_path / "100")
    before = contents(tmp_path)
    assert "Step 100 was only half written." in str(assert_reports_the_run(tmp_path))
    assert contents(tmp_path) == before
    assert main(["report", str(tmp_path), "--step", "100"]) == 2
    assert "Step 100 " in capsys.readouterr().err


@pytest.mark.slow
def test_steps_with_a_prefix(tmp_path):
    save_steps(tmp_path, [9, 60], step_prefix="checkpoint", step_format_fixed_length=4)
    assert_reports_the_run(tmp_path)


@pytest.mark.parametrize(
    "names", [("seed_0", "seed_1"), ("actor_200", "critic_200"), ("best_9", "60")]
)
def test_checkpoints_that_are_no_steps_of_one_run_are_listed(names, managed, tmp_path):
    for name in names:
        shutil.copytree(managed / "60", tmp_path / name)
    with pytest.raises(ValueError, match="not the steps of one run") as error:
        oc.report(tmp_path)
    assert all(repr(name) in str(error.value) for name in names)


def test_other_numbered_folders_are_no_steps(managed, tmp_path):
    shutil.copytree(managed / "60", tmp_path / "60")
    (tmp_path / "samples_70").mkdir()
    assert _checkpoints._list_steps(tmp_path) == [(60, tmp_path / "60")]


def test_a_manager_replaces_the_step_that_is_being_read(managed, tmp_path, monkeypatch):
    shutil.copytree(managed / "9", tmp_path / "9")
    read_item = _checkpoints._read_item

    def rotate_and_read(folder, *args):
        if (tmp_path / "9").exists():
            shutil.copytree(managed / "60", tmp_path / "60")
            shutil.rmtree(tmp_path / "9")
        return read_item(folder, *args)

    monkeypatch.setattr(_checkpoints, "_read_item", rotate_and_read)
    assert_reports_the_run(tmp_path)


def test_a_manager_deletes_a_step_that_is_being_listed(managed, monkeypatch):
    items = _checkpoints._items

    def vanishing(folder):
        if folder.name == "9":
            raise FileNotFoundError(folder)
        return items(folder)

    monkeypatch.setattr(_checkpoints, "_items", vanishing)
    assert _checkpoints._list_steps(managed)[0] == (60, managed / "60")


def test_a_folder_of_flaxs_files_gives_the_latest_that_is_whole(tmp_path):
    through_flax(tmp_path / "checkpoint_9", TX.init(PARAMS))
    through_flax(tmp_path / "checkpoint_60", final_state())
    for name in ("checkpoint_100", "checkpoint_tmp"):
        (tmp_path / name).write_bytes((tmp_path / "checkpoint_9").read_bytes()[:-5])
    assert "Step 100 is cut off" in str(assert_reports_the_run(tmp_path))


@pytest.mark.parametrize("start", [b"", b'{"width": 8}\n'])
def test_a_file_of_equinoxs_is_named(start, tmp_path):
    with (tmp_path / "state.eqx").open("wb") as file:
        file.write(start)
        pytest.importorskip("equinox").tree_serialise_leaves(file, PARAMS)
    with pytest.raises(ValueError, match="Equinox's `tree_serialise_leaves`"):
        oc.report(tmp_path / "state.eqx")


def through_standard_checkpointer(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def through_flax(path, state):
    path.write_bytes(pytest.importorskip("flax.serialization").to_bytes(state))


WRITERS = {
    "standard": through_standard_checkpointer,
    "without ocdbt": functools.partial(save, use_ocdbt=False),
    "flax": through_flax,
}


def in_train_state(state):
    TrainState = pytest.importorskip("flax.training.train_state").TrainState
    return TrainState(step=60, apply_fn=None, params=PARAMS, tx=TX, opt_state=state)


@functools.cache
def nnx_state():
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, params):
            for key, x in params.items():
                setattr(self, key, Model(x) if isinstance(x, dict) else nnx.Param(x))

    model = Model(PARAMS)
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def run(carry, scale):
        grads = jax.tree.map(lambda x: jnp.full_like(x, scale), nnx.state(carry[0]))
        carry[1].update(carry[0], grads, value=2.5 + scale)
        return carry

    run((model, optimizer), SCALES)
    return nnx.state(optimizer)


def from_pmap(state):
    return jax.pmap(lambda _: state)(np.arange(4))


def on_a_mesh(state):
    mesh = jax.sharding.Mesh(jax.devices()[:4], "x")

    def place(x):
        spec = jax.P("x") if x.shape == PARAMS["body"].shape else jax.P()
        return jax.device_put(x, jax.NamedSharding(mesh, spec))

    return jax.tree.map(place, state)


@pytest.mark.parametrize(
    ("writer", "holder"),
    [
        ("standard", on_a_mesh),
        ("without ocdbt", from_pmap),
        ("flax", in_train_state),
        pytest.param("standard", in_train_state, marks=pytest.mark.slow),
        pytest.param("standard", from_pmap, marks=pytest.mark.slow),
        pytest.param("without ocdbt", on_a_mesh, marks=pytest.mark.slow),
        pytest.param("flax", from_pmap, marks=pytest.mark.slow),
    ],
)
def test_every_writer_and_holder(writer, holder, tmp_path):
    WRITERS[writer](tmp_path / "saved", holder(final_state()))
    assert_reports_the_run(tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize("writer", WRITERS)
def test_an_nnx_optimizer(writer, tmp_path):
    state = nnx_state()
    as_saved = (
        pytest.importorskip("flax.nnx").to_pure_dict(state)
        if writer == "flax"
        else state
    )
    WRITERS[writer](tmp_path / "saved", as_saved)
    assert_reports_the_run(tmp_path / "saved")


@pytest.mark.slow
def test_a_process_with_one_device_passes_over_damage_in_silence(tmp_path):
    """Four devices wrote these. Orbax's failed reads would outlive this test."""
    state = on_a_mesh(final_state())
    save(tmp_path / "1", state)
    (chunk,) = save(tmp_path / "2", state, use_ocdbt=False).glob("*histogram/0")
    chunk.unlink()
    for path in save(tmp_path / "3", state).glob("**/d/*"):
        path.write_bytes(b"")
    command = [sys.executable, "-m", "optax_clip", "report", tmp_path]
    done = subprocess.run(command, capture_output=True, cwd=ROOT, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "This is the checkpoint of step 1." in done.stdout
    assert set(str(oc.report(state)).split("\n")) <= set(done.stdout.split("\n"))


def test_weights_and_moments_stay_on_disk(tmp_path):
    """Without OCDBT, each array has a folder, whose chunks can be taken away."""
    state = {"params": PARAMS, "optimizer": final_state()}
    path = save(tmp_path / "saved", state, use_ocdbt=False)
    chunks = list(path.glob("*body/0.0"))
    assert len(chunks) == 3
    for chunk in chunks:
        chunk.write_bytes(b"")
    assert_reports_the_run(path)


def test_flaxs_weights_and_moments_are_not_decoded(tmp_path):
    through_flax(tmp_path / "saved", in_train_state(final_state()))
    state = _checkpoints._read_step(tmp_path / "saved")
    assert isinstance(state["params"]["body"], jax.ShapeDtypeStruct)
    assert (8, 64) not in [np.shape(x) for x in jax.tree.leaves(state)]


@pytest.mark.parametrize("writer", ["standard", "flax"])
def test_a_state_past_the_limit_is_refused(writer, tmp_path, monkeypatch):
    WRITERS[writer](tmp_path / "saved", oc.watch().init(PARAMS))
    monkeypatch.setattr(_checkpoints, "MOST_LOADED_BYTES", 1000)
    with pytest.raises(ValueError, match=r"clippers take .* the limit is"):
        oc.report(tmp_path / "saved")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_or_a_cut_file_is_refused(tmp_path):
    path = tmp_path / "saved"
    path.write_bytes(pickle.dumps(Trap(tmp_path / "unpickled")))
    with pytest.raises(ValueError, match="The forms that work"):
        oc.report(path)
    assert not (tmp_path / "unpickled").exists()
    through_flax(path, final_state())
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="It is cut off"):
        oc.report(path)


def test_a_checkpoint_without_a_watcher_still_tells_what_was_done(tmp_path):
    tx = oc.skip_bad_steps(oc.clip_by_global_norm(1.0), num_stds=None)
    step = lambda state, norm: (tx.update(norm, state)[1], None)  # noqa: E731
    state, _ = jax.lax.scan(step, tx.init(0.0), SCALES)
    report = oc.report(save(tmp_path / "saved", state))
    assert report.status == "unclear"
    assert re.search(r"skip_bad_steps: skipped 1 (of 60 )?step", str(report))
    assert "clipped 1 of 59 steps" in str(report)

    save(tmp_path / "optax", optax.adam(0.1).init(PARAMS))
    with pytest.raises(ValueError, match="no metrics of a watcher, guard or clipper"):
        oc.report(tmp_path / "optax")


def test_a_part_of_a_state_is_refused(tmp_path):
    state = oc.watch().init(PARAMS)._asdict()
    del state["history"]["watch"]["incidents"]
    with pytest.raises(ValueError, match="Its state lacks 'incidents'"):
        oc.report(save(tmp_path / "saved", state))


def test_watchers_go_by_name_or_else_by_path(tmp_path):
    fresh, other = oc.watch().init(PARAMS), oc.watch(name="updates").init(PARAMS)
    path = save(tmp_path / "saved", {"a": fresh, "b": final_state(), "c": other})
    with pytest.raises(ValueError, match=r"--name. It holds 'a', 'b/0', 'updates'"):
        oc.report(path)
    assert [oc.report(path, x).steps for x in ("a", "b/0", "updates")] == [0, 60, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("states-*")), ids=lambda x: x.name
)
def test_every_released_format(folder):
    """Each holds six steps. The first release had no watcher."""
    has_watcher = folder.name != "states-1"
    report = oc.report(folder, "states/watch" if has_watcher else None)
    assert report.steps == 6 * has_watcher
    assert "zclip: clipped 1 of 6 steps" in str(report)


def test_the_newest_safe_checkpoint_goes_by_its_own_counters(tmp_path, capsys):
    """The folders count tokens, and the trouble begins in micro-batch 171."""
    tx, (norms, losses) = accumulating(4), steady(200)
    losses[171:] += 8
    for updates in (20, 30, 40, 41, 42, 50):
        state = train(tx, norms[: 4 * updates], losses[: 4 * updates])
        save(tmp_path / str(1000 * updates), state)
    (tmp_path / "41000" / "_METADATA").write_text("damaged")

    def named():
        assert main(["report", str(tmp_path), "--json", "--check"]) == 1
        found = json.loads(capsys.readouterr().out)
        assert found["notes"][-1] in " ".join(str(oc.report(tmp_path)).split())
        return found["rewind_to"], found["checkpoint"], found["notes"][-1]

    assert named()[:2] == (41, 40_000)
    for updates in (20, 30, 40):
        shutil.rmtree(tmp_path / str(1000 * updates))
    assert named()[1] is None
    assert "No checkpoint from before the trouble is left" in named()[2]
