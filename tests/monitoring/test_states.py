"""`report` finds the watcher wherever its state is kept, or says why it cannot."""

import functools
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_clip as oc
from tests import test_stability
from tests.helpers import assert_same_bits
from tests.monitoring.helpers import (
    GRADS,
    NAN,
    PARAMS,
    STACKS,
    assert_reports_the_faults,
    final_state,
    scan,
)


def through_orbax(state, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", target)


def through_flax(state, target, folder):
    serialization = pytest.importorskip("flax.serialization")
    content = serialization.to_bytes(state)
    if target is None:
        return serialization.msgpack_restore(content)
    return serialization.from_bytes(target, content)


@pytest.mark.parametrize("through", [through_orbax, through_flax])
@pytest.mark.parametrize("has_target", [True, False])
def test_a_checkpoint_gives_the_same_report(through, has_target, tmp_path):
    fresh = optax.chain(oc.watch(stacks=STACKS), optax.adam(0.1)).init(PARAMS)
    state = final_state(), fresh[1]
    report = oc.report(through(state, fresh if has_target else None, tmp_path))
    assert_reports_the_faults(report)
    assert str(report) == str(oc.report(state))


def test_a_run_resumes_in_the_middle_of_an_incident(tmp_path):
    tx = oc.watch(stacks=STACKS)
    step, state = jax.jit(tx.update), tx.init(PARAMS)
    for i in range(len(GRADS["head"])):
        if i == NAN + 1:
            state = oc.migrate(through_flax(state, None, tmp_path), tx.init(PARAMS))
        _, state = step(jax.tree.map(lambda x, i=i: x[i], GRADS), state)
    assert_reports_the_faults(oc.report(state))


def test_a_train_state_with_a_guard_and_a_clipper():
    TrainState = pytest.importorskip("flax.training.train_state").TrainState
    guarded = oc.skip_bad_steps(optax.chain(oc.zclip(), optax.sgd(0.1)))
    tx = optax.chain(oc.watch(stacks=STACKS), guarded)
    state, _ = jax.lax.scan(
        lambda state, grads: (state.apply_gradients(grads=grads), None),
        TrainState.create(apply_fn=None, params=PARAMS, tx=tx),
        GRADS,
    )
    assert_reports_the_faults(oc.report(state))


def test_an_nnx_optimizer_and_its_checkpoint(tmp_path):
    nnx = pytest.importorskip("flax.nnx")

    class Model(nnx.Module):
        def __init__(self, params):
            for key, x in params.items():
                setattr(self, key, Model(x) if isinstance(x, dict) else nnx.Param(x))

    model = Model(PARAMS)
    tx = optax.chain(oc.watch(stacks=STACKS), optax.sgd(0.1))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    grads = jax.tree.structure(nnx.state(model)).unflatten(jax.tree.leaves(GRADS))

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def run(carry, grads):
        carry[1].update(carry[0], grads)
        return carry

    run((model, optimizer), grads)
    state = nnx.state(optimizer)
    restored = through_orbax(state, None, tmp_path)
    for each in (optimizer, state, nnx.to_pure_dict(state), restored):
        assert_reports_the_faults(oc.report(each))


@pytest.mark.slow
def test_a_watcher_that_an_earlier_release_stored_gets_a_status():
    folder = Path(__file__).parents[1] / "released" / "states-3"
    target = {"states": test_stability.init(["watched_nan"])}
    arguments = ocp.args.PyTreeRestore(
        target,
        restore_args=ocp.checkpoint_utils.construct_restore_args(target),
        partial_restore=True,
    )
    report = oc.report(ocp.PyTreeCheckpointer().restore(folder, arguments))
    assert (report.status, report.onset, report.limits) == ("diverged", 5, {})


def test_from_config_builds_the_same_watcher():
    config = {"type": "Watch", "stacks": {"blocks/up": "0", "blocks/down": 1}}
    tx = oc.from_config(config | {"window": "128", "keep": 16.0, "weights": "false"})
    state = jax.jit(functools.partial(scan, tx))(tx.init(PARAMS), GRADS)
    assert_same_bits(state, final_state())


@pytest.mark.parametrize("tx", [optax.adam(0.1), oc.zclip(name="watch")])
def test_a_state_without_a_watcher_is_told_what_to_add(tx):
    with pytest.raises(ValueError, match=r"no watcher. Put `optax_clip.watch\(\)`"):
        oc.report(tx.init(PARAMS))


def test_a_traced_state_is_told_where_to_call():
    with pytest.raises(ValueError, match="call it outside `jit`"):
        jax.jit(oc.report)(final_state())


def test_several_watchers_are_told_apart_by_name():
    state = final_state(), oc.watch(name="updates").init(PARAMS)
    assert_reports_the_faults(oc.report(state, "watch"))
    assert oc.report(state, "updates").steps == 0
    for name in (None, "other"):
        with pytest.raises(ValueError, match=r"`name`.* holds 'watch', 'updates'"):
            oc.report(state, name)
    namesakes = {"a": final_state(), "b": oc.watch().init(PARAMS)}
    with pytest.raises(ValueError, match="holds 'a', 'b'"):
        oc.report(namesakes, "watch")
    assert_reports_the_faults(oc.report(namesakes, "a"))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (optax.identity(), "got a EmptyState"),
        (oc.zclip(), "its history holds"),
        (oc.watch(stacks=STACKS, name="other"), "is named 'watch'"),
        (oc.watch(), "other `stacks`"),
        (oc.watch(stacks=STACKS, mask="blocks"), r"no place for \['head', 'value'\]"),
    ],
)
def test_a_foreign_state_is_refused(other, cause):
    with pytest.raises(ValueError, match=f"{cause}.*migrate"):
        jax.eval_shape(oc.watch(stacks=STACKS).update, PARAMS, other.init(PARAMS))


@pytest.mark.parametrize("option", ["window", "keep"])
def test_a_state_of_another_length_stays_in_force(option):
    state = oc.watch(**{option: 3}).init(PARAMS)
    with pytest.warns(UserWarning, match=f"`{option}=3`, which stays in force"):
        _, new = jax.eval_shape(oc.watch().update, PARAMS, state)
    assert jax.tree.map(np.shape, new) == jax.tree.map(np.shape, state)


def test_the_state_of_a_thousand_layers_is_under_a_megabyte():
    params = {"blocks": jax.ShapeDtypeStruct((1000, 512, 512), np.float32)}
    state = jax.eval_shape(oc.watch(stacks={"blocks": 0}).init, params)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 1e6
