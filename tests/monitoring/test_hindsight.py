"""A run is stopped only if it has failed, and called fine only if it has not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import slow
from tests.monitoring.helpers import said

pytestmark = pytest.mark.usefixtures("full_compiler")

STOP, FINE = {"diverged", "stalled"}, {"healthy", "recovered"}
STEP = np.arange(1000)


def jitter(rows, spread=0.03, seed=0):
    return np.random.default_rng([rows, seed]).lognormal(0, spread, rows)


def replay(losses, norms=1, steps=None):
    return oc.replay(norms * jitter(len(losses), seed=1), losses, steps)


@pytest.mark.parametrize(
    "losses",
    [
        np.r_[-1e-6, np.zeros(24)],
        np.linspace(0.01, 0.2, 1000) * jitter(1000),
        np.linspace(0.003, 0.03, 30) * jitter(30),
        (np.exp(-STEP / 20) + 0.01 + np.maximum(STEP - 600, 0) / 400) * jitter(1000),
        np.interp(STEP, [0, 50, 500, 700], [0, -0.3, -0.3, -0.05]) * jitter(1000),
        np.interp(STEP, [0, 40, 80, 160], [1, 0.5, 0.5, 1.3]) * jitter(1000),
        np.interp(STEP, [0, 50, 500, 700], [3, 1, 1, 9])
        * np.where(STEP % 20 == 9, 500, jitter(1000)),
    ],
    ids=["zeros", "Q-learning", "GRPO", "a late reward", "REINFORCE", "GAN", "spikes"],
)
def test_a_loss_that_may_measure_no_progress_gets_both_readings(losses):
    report = replay(losses)
    assert report.status not in STOP
    if losses[-1]:
        assert (report.status, bool(report.onset)) == ("unclear", True)
        assert "may be a failure, or be normal" in said(report)


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 8))])
def test_a_loss_that_wanders_is_never_stopped(seed):
    rng = np.random.default_rng(seed)
    keep, wander = np.exp(-1 / rng.uniform(50, 100)), [rng.normal()]
    for shock in rng.normal(0, np.sqrt(1 - keep**2), 1500):
        wander.append(keep * wander[-1] + shock)
    losses = 1 + 0.3 * np.array(wander) + rng.normal(0, 0.02, len(wander))
    assert STOP.isdisjoint(replay(losses[:n]).status for n in range(100, 1501, 100))


def test_means_over_epochs_may_hold_a_loss_scalers_overflow():
    assert replay(np.linspace(1, 0.5, 20) * jitter(20, 0.01), np.inf).status in FINE
    assert replay(jitter(30), np.inf).status == "unclear"


@jax.jit
def collapse(seed):
    """The log of a noisy classifier whose first layer dies in step 1,500."""
    tx = optax.adam(3e-3)

    def loss_fn(params, x, y):
        logits = jax.nn.relu(x @ params["first"] + params["bias"]) @ params["head"]
        return optax.sigmoid_binary_cross_entropy(logits + params["offset"], y).mean()

    def step(carry, inputs):
        (params, state), (index, row) = carry, inputs
        params["bias"] -= 100 * (index == 1500)
        x, y = row[:, 1:], 2.5 * row[:, 1] + 1.7 * row[:, 0] > 0
        loss, grads = jax.value_and_grad(loss_fn)(params, x, y)
        updates, state = tx.update(grads, state)
        return (optax.apply_updates(params, updates), state), (
            optax.tree.norm(grads),
            loss,
        )

    for_weights, for_data = jax.random.split(jax.random.key(seed))
    first = jax.random.normal(for_weights, (8, 32)) / 3
    params = {
        "first": first,
        "bias": jnp.zeros(32),
        "head": jnp.zeros(32),
        "offset": 0.0,
    }
    inputs = np.arange(3000), jax.random.normal(for_data, (3000, 16, 9))
    return jax.lax.scan(step, (params, tx.init(params)), inputs)[1]


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 10))])
def test_a_noisy_collapse_is_a_divergence(seed):
    report = oc.replay(*collapse(seed))
    assert report.status == "diverged"
    assert 1400 < report.onset <= 1500


@pytest.mark.parametrize(
    ("losses", "norms"),
    [
        (
            np.interp(STEP, [0, 100, 500, 999], [11, 7.2, 6.6, 7.05]),
            100 ** np.maximum(STEP / 500 - 1, 0),
        ),
        (2 - 1e8 * (STEP / 999) ** 2, 1 + 5e7 * STEP / 999),
        (2 - np.geomspace(1, 1e8, 1000), np.geomspace(1, 5e7, 1000)),
    ],
    ids=["creeping", "running away", "running away faster"],
)
def test_a_norm_that_ran_away_is_not_healthy(losses, norms):
    assert replay(losses * jitter(1000, 0.005), norms).status not in FINE


def test_a_fitted_model_may_have_any_norm():
    losses = np.geomspace(2, 1e-9, 1000) * jitter(1000)
    assert replay(losses, losses).status == "healthy"
    slingshots = 1e-3 * np.exp(-(STEP % 300) / 25) + np.exp(-STEP / 5)
    assert replay(slingshots * jitter(1000), slingshots).status in FINE


def test_a_run_that_converged_is_not_stopped_and_a_large_first_loss_hides_nothing():
    assert replay(0.2 + 3 * np.exp(-STEP / 9), np.exp(-STEP / 18)).status == "unclear"
    losses = (2 + 500 * np.exp(-STEP / 10)) * jitter(1000)
    for factor, status in ((1e-12, "stalled"), (1e-7, "unclear"), (1e4, "unclear")):
        assert replay(losses, np.where(STEP < 500, 1, factor)).status == status


def test_odd_first_rows_are_no_level_to_rise_from():
    assert replay(np.r_[0.3, np.linspace(3, 2, 199)] * jitter(200)).status not in STOP
    losses = np.r_[np.zeros(300), np.linspace(10, 3, 700)]
    assert replay(losses * jitter(1000), losses > 0).status not in STOP


def test_the_run_up_of_the_norm_is_part_of_the_trouble():
    norms = np.where(STEP < 900, 10 ** np.maximum((STEP - 600) / 75, 0), np.nan)
    report = replay(np.where(STEP < 900, jitter(1000), np.nan), norms)
    assert (report.status, "It began gradually" in said(report)) == ("diverged", True)
    assert 500 < report.rewind_to < 620


def test_many_steps_of_nan_or_a_loss_that_drops_to_zero_are_not_fine():
    is_bad = (STEP > 500) & (np.random.default_rng(0).random(1000) < 0.4)
    assert replay(jitter(1000), np.where(is_bad, np.nan, 1)).status == "unclear"
    assert replay(jitter(1000) * (STEP < 500)).onset == 500


def test_a_run_that_never_learned_and_mostly_had_no_gradient_has_stalled():
    norms = np.where(STEP % 300 < 200, 1e-9, 1) ** (STEP > 50)
    assert replay(4.7 * jitter(1000, 1e-4)[:850], norms[:850]).status == "stalled"
    is_rewarded = np.random.default_rng(0).random(1000) < 0.2
    assert replay(np.zeros(1000), is_rewarded).status == "unclear"


@pytest.mark.parametrize("seed", range(3))
def test_a_run_that_exploded_at_once_is_lost_though_it_falls(seed):
    way_down = np.geomspace(300, 12, 55) * jitter(55, 0.3, seed)
    report = replay(np.r_[5.6, 20, 90, 340, way_down, 6.7])
    assert (report.status, report.onset, report.rewind_to) == ("diverged", 1, 0)
    assert "it began at 5.6," in said(report)


def test_loss_and_norm_that_leap_together_need_no_earlier_fall():
    way_up = np.interp(STEP, [100, 112], [0, 1])
    losses = (1.5 + 0.7 * way_up) * jitter(1000, 0.02)
    assert replay(losses, 50**way_up).status == "diverged"
    assert replay(losses).status == "unclear"


@pytest.mark.parametrize(
    ("losses", "status"),
    [
        (np.interp(STEP, [0, 50, 600, 700], [2.9, 2, 2, 2.8]), "diverged"),
        (np.interp(STEP, [0, 50, 600, 700], [2.9, 2, 2, 2.4]), "unclear"),
        (np.interp(STEP, [0, 50, 600, 700], [11, 3, 3, 6.5]), "diverged"),
        (np.interp(STEP, [0, 50, 600, 700], [11, 3, 3, 4.5]), "unclear"),
        (np.geomspace(1, 1e9, 1000), "diverged"),
        (np.interp(STEP, [0, 50, 200, 999], [3, 1, 1.5, 2.6]), "unclear"),
    ],
    ids=["back at start", "half way", "doubled", "not far", "vast", "a long climb"],
)
def test_how_far_a_gradual_rise_must_go(losses, status):
    assert replay(losses * jitter(1000, 0.01)).status == status


def test_a_loss_that_came_back_from_harder_data_may_do_so_again():
    losses = (1 + 2 * np.exp(-STEP / 20)) * jitter(1000)
    is_hard = ((STEP > 400) & (STEP < 500)) | (STEP > 900)
    assert replay(losses + 3 * is_hard).status == "unclear"
    assert replay(losses + 3 * (STEP > 900)).status == "diverged"
    assert [replay(losses + 1.5 * (x < STEP)).status for x in (850, 950)] == [
        "diverged",
        "unclear",
    ]


def test_leaps_like_many_before_are_no_divergence():
    losses = np.where((STEP % 20 == 0) & (STEP < 890) | (STEP >= 970), 1, 0.01)
    assert replay(losses * jitter(1000)).status == "unclear"


def test_a_small_lasting_shift_after_a_spike_is_told():
    losses = np.where(STEP < 600, 1.96, 1.975) + 0.002 * np.log(jitter(1000, 1))
    losses[600] += 0.1
    report = replay(losses, 1 + 9 * (STEP == 600))
    assert report.status == "unclear"
    assert 550 < report.onset <= 600
    assert "rose from 1.96 to 1.975" in said(report)


def test_an_incident_is_shown_for_as_long_as_it_lasted():
    is_up = ((STEP >= 400) & (STEP < 520))[:900]
    report = replay((2 + 6 * is_up) * jitter(900, 0.01), 1 + 3 * is_up)
    assert report.status == "recovered"
    assert "400-519 global norm" in said(report)


def test_the_opening_gives_the_levels_of_the_loss():
    losses = np.interp(STEP, [0, 200, 700, 800], [9, 3, 3, 3.2])
    assert "loss fell from 9 to 3 at best, and ended at 3.2." in said(replay(losses))
    assert "did not clearly fall: it began at 2, and" in said(replay(np.full(99, 2)))


def test_a_log_that_goes_on_without_its_loss_is_not_healthy():
    report = replay(np.ma.array(jitter(1000), mask=STEP >= 600))
    assert (report.status, report.onset) == ("unclear", 600)
    assert replay(np.ma.array(jitter(1000), mask=STEP % 50 > 0)).status == "healthy"
