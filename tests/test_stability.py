"""What every later version must keep: signatures, and the reading of saved states.

Files in `tests/released` are never rewritten. A new state format gets a new folder,
made by `python -m tests.test_stability FOLDER`, and a migration from the older ones.
"""

import inspect
import sys
from pathlib import Path

import jax
import optax
import orbax.checkpoint as ocp
import pytest

import optax_clip as oc
from tests.helpers import array, assert_close, assert_same_bits

RELEASED = Path(__file__).parent / "released"
PARAMS = {"layer": {"bias": array(1, 2), "kernel": array([1, 2], [3, 4])}}
SAVED = {
    "clip": oc.clip(1.0, stats=True),
    "clip_by_value": oc.clip_by_value(-1.0, optax.linear_schedule(1.0, 2.0, 10)),
    "clip_by_global_norm": oc.clip_by_global_norm(1.0, stats="leaves"),
    "clip_by_leaf_norm": oc.clip_by_leaf_norm(1.0, name="per_leaf"),
    "clip_by_block_rms": oc.clip_by_block_rms(1.0),
    "adaptive_grad_clip": oc.adaptive_grad_clip(0.1),
    "auto_clip": oc.auto_clip(window=8),
    "zclip": oc.zclip(max_norm=None, warmup_steps=3),
    "adagc": oc.adagc(warmup_steps=3),
    "skip_bad_steps": oc.skip_bad_steps(optax.adam(0.1), window=8),
}


def init():
    return {name: tx.init(PARAMS) for name, tx in SAVED.items()}


@jax.jit
def advance(states, scale):
    grads = jax.tree.map(lambda x: scale * x, PARAMS)
    steps = {name: tx.update(grads, states[name], PARAMS) for name, tx in SAVED.items()}
    return tuple({name: step[i] for name, step in steps.items()} for i in (0, 1))


def run(states, scales):
    updates = []
    for scale in scales:
        update, states = advance(states, scale)
        updates.append(update)
    return updates, states


def save(folder):
    """Saves states in mid-run, with the updates that they go on to give."""
    _, states = run(init(), [1.0, 1.2, 0.9, 1.1, 1.0, 30.0])
    saved = {"states": states, "next": run(states, [50.0, 1.0])[0]}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, saved)
    return saved


def restore(folder):
    target = {"states": init(), "next": [dict.fromkeys(SAVED, PARAMS)] * 2}
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, target)


@pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("states-*")), ids=lambda p: p.name
)
def test_released_states_load_and_go_on(folder):
    saved = restore(folder)
    assert_close(
        run(saved["states"], [50.0, 1.0])[0], jax.tree.leaves(saved["next"]), 1e-5
    )


def test_a_run_resumes_exactly_from_orbax(tmp_path):
    saved = save(tmp_path / "states")
    states = jax.device_get(restore(tmp_path / "states")["states"])
    assert_same_bits(states, saved["states"])
    assert_same_bits(run(states, [50.0, 1.0])[0], saved["next"])


def signature(name):
    found = inspect.signature(getattr(oc, name))
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def test_public_names_and_signatures():
    pinned = (RELEASED / "signatures.txt").read_text().splitlines()
    assert list(map(signature, oc.__all__)) == pinned
    assert [name for name in dir(oc) if not name.startswith("_")] == oc.__all__


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    save(destination)
    (destination / "commit_success.txt").write_text("")  # It holds a local path.
