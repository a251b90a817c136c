"""`protect` trains as Optax's parts do, wherever an optimizer can stand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import optax_clip as oc
from tests.helpers import assert_same_bits
from tests.migrate.helpers import like_orbax
from tests.monitoring.helpers import (
    OLD_CHAIN,
    PROTECTED,
    TWO_LEAVES,
    said,
    steady,
    train,
)

ADAM = optax.adam(0.1)
WEIGHTS = np.float32([1, 2, 3, 4])
GRADS = np.random.default_rng(0).normal(size=(12, 4)).astype(np.float32)
BAD = 5
WITH_NAN = np.where(np.c_[:12] == BAD, np.float32(np.nan), GRADS)


def run(tx, grads, weights=WEIGHTS, **extra):
    """The last state, and all updates."""

    def step(state, grad):
        return tx.update(grad, state, weights, **extra)[::-1]

    return jax.lax.scan(step, tx.init(weights), grads)


@functools.cache
def optax_updates(clipper):
    """What Optax gives without the bad step, with a zero put in its place."""
    _, updates = run(optax.chain(clipper, ADAM), np.delete(GRADS, BAD, 0))
    return np.insert(np.asarray(updates), BAD, 0, 0)


OPTAX_CLIP = optax.clip_by_global_norm(1.0)


def assert_as_optax(updates, clipper=OPTAX_CLIP):
    np.testing.assert_allclose(updates, optax_updates(clipper), 1e-4, 1e-6)


@pytest.mark.parametrize(
    ("clip", "theirs"),
    [
        (1.0, OPTAX_CLIP),
        pytest.param(None, optax.identity(), marks=pytest.mark.slow),
        pytest.param(oc.clip(0.3), optax.clip(0.3), marks=pytest.mark.slow),
        pytest.param(optax.constant_schedule(1.0), OPTAX_CLIP, marks=pytest.mark.slow),
    ],
)
def test_it_clips_as_optax_does_and_leaves_out_a_bad_step(clip, theirs):
    state, updates = run(oc.protect(ADAM, clip), WITH_NAN)
    assert_as_optax(updates, theirs)
    assert oc.metrics(state)["skip_bad_steps/skipped_steps"] == 1
    assert [x.step for x in oc.report(state).incidents] == [BAD]


@pytest.mark.slow
def test_an_injected_limit_can_be_changed():
    tx = optax.inject_hyperparams(oc.protect)(optax.sgd(1.0), clip=1.0)
    state = tx.init(WEIGHTS)
    state.hyperparams["clip"] = np.float32(0.5)
    updates, state = jax.jit(tx.update)(WEIGHTS, state, WEIGHTS, value=1.0)
    assert np.linalg.norm(updates) == pytest.approx(0.5)
    assert "clipped 1 of 1 step" in said(oc.report(state))


@pytest.mark.slow
def test_under_shard_map_the_loss_is_the_mean_of_the_devices():
    tx = oc.protect(ADAM, specs=P("model"))
    state = tx.init(WEIGHTS)
    specs = jax.tree.map(lambda x: P("model") if x.shape == (4,) else P(), state)

    def steps(state, grads, losses):
        return jax.lax.scan(
            lambda s, g: tx.update(g, s, value=losses[0])[::-1], state, grads
        )

    mapped = jax.shard_map(
        steps,
        mesh=jax.sharding.Mesh(jax.devices()[:2], "model"),
        in_specs=(specs, P(None, "model"), P("model")),
        out_specs=(specs, P(None, "model")),
    )
    state, updates = jax.jit(mapped)(state, WITH_NAN, np.float32([1, 4]))
    assert_as_optax(updates)
    assert set(oc.report(state).plot().axes[0].lines[0].get_ydata()) == {2.5}


@pytest.mark.slow
def test_nnx_and_linen():
    nnx = pytest.importorskip("flax.nnx")
    TrainState = pytest.importorskip("flax.training.train_state").TrainState
    model = nnx.Dict(w=nnx.Param(WEIGHTS))
    optimizer = nnx.Optimizer(model, PROTECTED, wrt=nnx.Param)
    update = nnx.jit(lambda m, o, g: o.update(m, g, value=1.0))
    state = TrainState.create(apply_fn=None, params={"w": WEIGHTS}, tx=PROTECTED)
    apply = jax.jit(lambda state, g: state.apply_gradients(grads={"w": g}))
    for grad in WITH_NAN:
        update(model, optimizer, jax.tree.map(lambda _, g=grad: g, nnx.state(model)))
        state = apply(state, grad)
    expected = WEIGHTS + optax_updates(OPTAX_CLIP).sum(axis=0)
    for weights, holder in [(model["w"][...], optimizer), (state.params["w"], state)]:
        np.testing.assert_allclose(weights, expected, 1e-5)
        assert oc.report(holder).incidents[0].layers[0].path == "w"


def test_names_tell_the_groups_of_a_partition_apart():
    groups = {name: oc.protect(ADAM, name=name) for name in ("actor", "critic")}
    tx = optax.partition(groups, {"big": "actor", "small": "critic"})
    state = tx.init(TWO_LEAVES)
    assert {"actor/leaf_norm/big", "critic_skip_bad_steps/skipped"} <= {
        *oc.metrics(state)
    }
    text = said(oc.report(state, "critic"))
    assert "critic_clip_by_global_norm: clipped no step" in text
    assert "actor" not in text


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        ({"clip": "0.5", "accumulate": 2.0}, {"clip": 0.5, "accumulate": 2}),
        ({"clip": "null", "name": "A"}, {"clip": None, "name": "A"}),
        ({"clip": {"type": "zclip"}}, {"clip": oc.zclip()}),
        ({"clip": oc.zclip()}, {"clip": oc.zclip()}),
    ],
)
def test_from_config(config, arguments):
    ours = oc.from_config({"type": "protect", "optimizer": ADAM} | config)
    assert_same_bits(ours.init(WEIGHTS), oc.protect(ADAM, **arguments).init(WEIGHTS))


@pytest.mark.slow
def test_the_older_chain_migrates_with_nothing_lost():
    norms, losses = steady(1000)
    norms[[100, 200]], losses[600:] = (50, np.nan), losses[600:] + 8
    saved = train(OLD_CHAIN, norms[:300], losses[:300])
    state = oc.migrate(like_orbax(saved), PROTECTED.init(TWO_LEAVES))
    kept = dict(jax.tree.leaves_with_path(state))
    for keys, value in jax.tree.leaves_with_path(saved):
        np.testing.assert_array_equal(kept[keys], value)
    report = oc.report(train(PROTECTED, norms[300:], losses[300:], state))
    assert (report.status, report.onset) == ("diverged", 600)
    assert [x.step for x in report.incidents] == [100, 200, 600]
    assert "skipped 1 of 1,000 steps" in said(report)


def test_a_run_under_optax_s_clipper_migrates():
    saved, _ = run(optax.chain(OPTAX_CLIP, ADAM), GRADS)
    state = oc.migrate(saved, lambda: PROTECTED.init(WEIGHTS))
    for key in ("mu", "nu", "count"):
        assert_same_bits(optax.tree.get(state, key), optax.tree.get(saved, key))


def outline_of_a_step(tx, params=WEIGHTS, **extra):
    return jax.eval_shape(lambda: tx.update(WEIGHTS, tx.init(params), params, **extra))


def test_sam_gets_no_loss_and_polyak_s_rule_gets_it():
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    recipe = oc.skip_bad_steps(
        optax.chain(OPTAX_CLIP, optax.GradientTransformation(*sam))
    )
    for tx in (oc.protect(sam), recipe, oc.protect(optax.polyak_sgd())):
        assert outline_of_a_step(tx, value=1.0)[0].shape == (4,)


@pytest.mark.parametrize(
    "around",
    [oc.protect, lambda tx: optax.chain(oc.clip(1.0, stats="leaves"), tx)],
)
def test_lookahead_belongs_outside(around):
    params = optax.LookaheadParams.init_synced(WEIGHTS)
    with pytest.raises(ValueError, match=r"Put it inside `optax\.lookahead`"):
        outline_of_a_step(around(optax.lookahead(ADAM, 2, 0.5)), params)
    updates, _ = outline_of_a_step(optax.lookahead(around(ADAM), 2, 0.5), params)
    assert updates.fast.shape == (4,)


@pytest.mark.parametrize("tx", [oc.clip(1.0, stats="leaves"), oc.watch()])
def test_other_paths_at_init_are_refused(tx):
    with pytest.raises(
        ValueError, match=r"no place for \['big', 'small'\].*same paths"
    ):
        jax.eval_shape(tx.update, TWO_LEAVES, tx.init({"params": TWO_LEAVES}))


MULTI_STEPS = optax.MultiSteps(ADAM, 2)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"optimizer": optax.adam}, "optimizer"),
        ({"optimizer": MULTI_STEPS}, "accumulate"),
        ({"optimizer": MULTI_STEPS.gradient_transformation()}, "accumulate"),
        (
            {"optimizer": optax.chain(MULTI_STEPS.gradient_transformation())},
            "accumulate",
        ),
        ({"clip": -1}, "clip"),
        ({"clip": "1"}, "clip"),
        ({"clip": oc.zclip}, "clip"),
        ({"accumulate": 0}, "accumulate"),
        ({"accumulate": 2.5}, "accumulate"),
        ({"loss_name": None}, "loss_name"),
        ({"name": ""}, "name"),
        ({"stacks": 0}, "stacks"),
    ],
)
def test_a_bad_argument_is_named(arguments, name):
    with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
        oc.protect(**{"optimizer": ADAM} | arguments).init(WEIGHTS)


def test_a_timeline_adds_under_a_megabyte_for_a_thousand_layers():
    def size(**options):
        params = {"blocks": jax.ShapeDtypeStruct((1000, 512, 512), jnp.float32)}
        state = jax.eval_shape(oc.watch(stacks={"blocks": 0}, **options).init, params)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))

    assert size(timeline=True) - size() < 1e6
