"""With `loss_name`, the watcher also follows the loss."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import optax_clip as oc
from tests.helpers import slow

STEPS = 3000
TX = oc.watch(loss_name="loss", keep=4)
RNG = np.random.default_rng(0)
NOISE, ONES = RNG.normal(size=STEPS), np.ones(STEPS)
HEALTHY = {
    "falling": 3 + 8 * np.exp(-np.arange(STEPS) / 100) + 0.05 * NOISE,
    "around zero": NOISE,
    "negative": -1e6 + 1e4 * NOISE,
    "tiny": 1e-12 * np.exp(0.3 * NOISE),
    "wandering": NOISE.cumsum(),
    "rising smoothly": np.linspace(-1, 1, STEPS),
    "taking turns": 2 + (np.arange(STEPS) // 10 % 2) + 0.01 * NOISE,
    "constant but for rounding": 1 + 1e-6 * (np.arange(STEPS) % 500 == 499),
    "zero": 0 * ONES,
}


@jax.jit
def scan(state, losses, norms):
    def step(state, row):
        return TX.update(row[1], state, loss=row[0])[1], None

    return jax.lax.scan(step, state, (losses, norms))[0]


def run(losses, norms=ONES, state=None):
    state = TX.init(0.0) if state is None else state
    return scan(state, np.float32(losses), np.float32(norms))


def spans(state):
    return [incident[:2] for incident in oc.report(state).incidents]


@pytest.mark.parametrize("name", ["falling", *slow(*[*HEALTHY][1:])])
def test_a_jump_is_an_incident_and_a_healthy_loss_has_none(name):
    losses = HEALTHY[name].copy()
    losses[2000] += 4 * np.ptp(losses[1850:2000]) + 0.05 * abs(losses[2000]) + 1e-30
    assert spans(run(losses)) == [(2000, 1)]


def test_a_spike_does_not_hide_the_next_and_a_new_level_is_learned():
    losses = HEALTHY["falling"].copy()
    losses[[1000, 1030]] = 1e9, 6
    losses[2000:] += 5
    first, second, (step, length) = spans(run(losses))
    assert (first, second, step) == ((1000, 1), (1030, 1), 2000)
    assert length < 10


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_loss_that_is_not_finite_is_reported_and_not_stored(value):
    losses = -ONES
    losses[[0, 1000, 1001, STEPS - 1]] = value
    state = run(losses)
    assert spans(state) == [(0, 1), (1000, 2), (STEPS - 1, 1)]
    assert oc.report(state).nonfinite_steps == 4
    assert (
        len(re.findall(r"only the loss +1 +\S+ +\S+ +nan ", str(oc.report(state)))) == 3
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_the_table_and_the_plot_show_the_loss():
    losses, norms = -2 * ONES, ONES.copy()
    losses[2900:2903], norms[2900:2903] = [-2, 5, -1], [10, 20, 500]
    losses[2100:2102], norms[100] = 1e6, 50
    report = oc.report(run(losses, norms))
    assert [
        re.sub(" +", " ", x).strip() for x in str(report).split("\n\n")[2].splitlines()
    ] == [
        "step where norm usual ratio loss usual loss",
        "100 global norm 50 1 50 -2 -2",
        "2100-2101 only the loss 1 1 1 1e+06 -2",
        "2900-2902 global norm 10 1 10 5 -2",
        "worst later: global norm 500",
    ]
    steps, drawn = report.plot().axes[0].lines[0].get_data()
    np.testing.assert_array_equal(drawn, losses[steps])
    assert len(steps) == 128


@pytest.mark.slow
def test_a_loss_that_is_added_in_mid_run_is_shown_from_there():
    plain, norms = oc.watch(keep=4), ONES.copy()
    norms[100] = 50
    saved, _ = jax.lax.scan(
        lambda s, g: plain.update(g, s)[::-1], plain.init(0.0), norms
    )
    state = oc.migrate(saved, TX.init(0.0))
    assert [x.get_ylabel() for x in oc.report(state).plot().axes] == ["global norm"]
    state = run(7 * ONES, norms, state)
    assert spans(state) == [(100, 1), (STEPS + 100, 1)]
    assert re.findall(r"(\d+) +global norm.* 7 +7\n", str(oc.report(state))) == ["3100"]


@pytest.mark.slow
def test_devices_agree_on_the_mean_loss():
    update = jax.shard_map(
        lambda state, loss: TX.update(np.float32(1), state, loss=loss[0])[1],
        mesh=jax.sharding.Mesh(jax.devices()[:2], "data"),
        in_specs=(P(), P("data")),
        out_specs=P(),
    )
    state = jax.jit(update)(TX.init(0.0), np.float32([1, 4]))
    assert oc.report(state).plot().axes[0].lines[0].get_ydata() == [2.5]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, r"`loss_name='loss'`.* are \[\]. Call `update\(..., loss=loss\)`"),
        ({"value": 1.0}, r"are \['value'\]"),
        ({"loss": np.ones(2)}, r"scalar loss; got shape \(2,\)"),
    ],
)
def test_a_missing_or_misshapen_loss_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        jax.eval_shape(TX.update, 1.0, TX.init(0.0), **arguments)
