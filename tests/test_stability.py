"""What every later version must keep: signatures, and the reading of saved states.

Files in `tests/released` are never rewritten, and a new keyword or clipper needs no
change there. A release adds `signatures-N.txt` and `states-N`, which
`python -m tests.test_stability N` writes.
"""

import functools
import inspect
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest

import optax_clip as oc
from tests.helpers import array, assert_close, assert_same_bits

RELEASED = Path(__file__).parent / "released"
PARAMS = {"layer": {"bias": array(1, 2), "kernel": array([1, 2], [3, 4])}}


def nan_above_20(grads, _):
    return jax.tree.map(lambda x: jnp.where(x > 20, jnp.nan, x), grads)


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
    "details": oc.skip_bad_steps(optax.sgd(0.1), window=8, stats="details"),
    "clip_by_rule": oc.clip_by_rule(lambda n, h: (h, n), 1.0, per_leaf=True),
    "watch": oc.watch(stacks={"kernel": 0}, weights=True, window=4, keep=2),
    "stacked": oc.adagc(warmup_steps=3, stacks={"kernel": 0}, stats="leaves"),
    "watched_nan": optax.chain(optax.stateless(nan_above_20), oc.watch(window=8)),
    "watched_loss": oc.watch(loss_name="scale", weights="norms", window=4, keep=2),
    "timeline": oc.watch(timeline=True, window=4, keep=2),
    "protect": oc.protect(optax.adam(0.1), loss_name="scale"),
    "accumulate": oc.protect(optax.adam(0.1), accumulate=4, loss_name="scale"),
    "agc_details": oc.adaptive_grad_clip(
        0.1, stacks={"kernel": 0}, mask="kernel", stats="details"
    ),
}


def init(names=SAVED):
    return {name: SAVED[name].init(PARAMS) for name in names}


@functools.partial(jax.jit, static_argnames="name")
def advance(name, state, scale):
    grads = jax.tree.map(lambda x: scale * x, PARAMS)
    return SAVED[name].update(grads, state, PARAMS, scale=scale)


def run(states, scales):
    # As NumPy arrays, the states of all releases share one compilation.
    updates, states = [{} for _ in scales], dict(states)
    for update, scale in zip(updates, scales, strict=True):
        for name, state in states.items():
            update[name], states[name] = advance(name, jax.device_get(state), scale)
    return updates, states


def save(folder):
    """Saves states in mid-run, with the updates that they go on to give."""
    _, states = run(init(), [1.0, 1.2, 0.9, 1.1, 1.0, 30.0])
    saved = {"states": states, "next": run(states, [50.0, 1.0])[0]}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, saved)
    return saved


def restore(folder):
    """Restores the entries of `SAVED` that existed when `folder` was written."""
    with ocp.StandardCheckpointer() as checkpointer:
        names = list(checkpointer.metadata(folder).item_metadata["states"])
        target = {"states": init(names), "next": [dict.fromkeys(names, PARAMS)] * 2}
        return checkpointer.restore(folder, target)


@pytest.mark.parametrize(
    "folder", sorted(RELEASED.glob("states-*")), ids=lambda p: p.name
)
@pytest.mark.slow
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


def released_signatures():
    """Functions with the signatures of every release."""
    functions = {}
    for path in sorted(RELEASED.glob("signatures*.txt")):
        for line in path.read_text().splitlines():
            exec(f"def {line}: ...", namespace := {})
            functions[line] = namespace[line.partition("(")[0]]
    return list(functions.values())


def breaks(old, new):
    """The parameters in which a call written for `old` might not suit `new`."""
    was, now = (inspect.signature(f).parameters for f in (old, new))

    def place(parameters, name):
        p = parameters[name]
        position = None if p.kind is p.KEYWORD_ONLY else list(parameters).index(name)
        return p.kind, position, p.default

    changed = [n for n in was if n not in now or place(was, n) != place(now, n)]
    required = [n for n, p in now.items() if n not in was and p.default is p.empty]
    return changed + required


@pytest.mark.parametrize("old", released_signatures(), ids=lambda f: f.__name__)
def test_released_calls_keep_working(old):
    assert old.__name__ in oc.__all__
    assert breaks(old, getattr(oc, old.__name__)) == []


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: None, []),
        (lambda a, d=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=3: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
        (lambda x=0, b=1, *, c=2: None, ["a"]),
    ],
)
def test_additions_are_no_break_but_changes_are(new, broken):
    assert breaks(lambda a, b=1, *, c=2: None, new) == broken


def test_nothing_is_public_by_accident():
    assert [name for name in dir(oc) if not name.startswith("_")] == oc.__all__


FUNCTIONS = [f for name in oc.__all__ if inspect.isfunction(f := getattr(oc, name))]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_help_explains_every_argument(function):
    explained = re.findall(r"^    \**(\w+): \S", inspect.getdoc(function), re.M)
    assert set(inspect.signature(function).parameters) <= set(explained)


def signature(function):
    found = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in found])
    return f"{function.__name__}{bare}\n"


if __name__ == "__main__":
    with (RELEASED / f"signatures-{sys.argv[1]}.txt").open("x") as file:
        file.writelines(map(signature, FUNCTIONS))
    destination = RELEASED.resolve() / f"states-{sys.argv[1]}"
    save(destination)
    (destination / "commit_success.txt").write_text("")  # It holds a local path.
