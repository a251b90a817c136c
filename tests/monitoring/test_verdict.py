"""How a run ended, from the state of `protect` and from a log of the same run."""

import re

import jax
import numpy as np
import optax
import pytest

import optax_clip as oc
from optax_clip._watcher._timeline import sampled_steps
from tests.helpers import slow
from tests.monitoring.helpers import (
    OLD_CHAIN,
    PROTECTED,
    TWO_LEAVES,
    accumulating,
    old_chain,
    said,
    steady,
    train,
)

# These tests run many steps of few programs, so the compiler's optimizations pay.
pytestmark = pytest.mark.usefixtures("full_compiler")

STEPS = 3000
STEP = np.arange(STEPS)
LEARNING = 6 / (1 + STEP / 60)


def after(step):
    return step <= STEP


def between(first, end):
    return after(first) & ~after(end)


def nan_if(flags):
    return np.where(flags, np.nan, 1)


def decay(start, time):
    return after(start) * np.exp(-np.abs(STEP - start) / time)


# A factor on the norms, a term of the losses, the status, and the first bad step.
ENDINGS = {
    "steady": (1, 0, "healthy", None),
    "learning": (1 + LEARNING, LEARNING, "healthy", None),
    "negative": (1, LEARNING - 9, "healthy", None),
    "ending near zero": (1, LEARNING - 2.6, "healthy", None),
    "a higher norm does no harm": (1 + STEP / 100, LEARNING, "healthy", None),
    "a spike": (1 + 50 * (STEP == 900), 0, "recovered", None),
    "a long spike": (1, LEARNING + 8 * decay(1500, 100), "recovered", None),
    "slightly harder data": (1, LEARNING + 0.2 * after(2000), "healthy", None),
    "a lasting norm, the same loss": (1 + 29 * after(2000), 0, "unclear", 2000),
    "NaN for a while": (nan_if(between(500, 700)), 0, "recovered", None),
    "overflows to the end": (nan_if(STEP % 500 == 499), 0, "recovered", None),
    "wrecked": (1 + 29 * after(1777), 8 * after(1777), "diverged", 1777),
    "wrecked late": (1, LEARNING + 8 * after(2970), "diverged", 2970),
    "harder data after learning": (1, LEARNING + 1.5 * after(2000), "unclear", 2000),
    "a loss of zero that stands for NaN": (
        np.where(after(1000), 2**0.5 / steady(STEPS)[0], 1),
        np.where(after(1000), -steady(STEPS)[1], 0),
        "unclear",
        1000,
    ),
    "a norm that vanishes": (np.where(after(1200), 1e-12, 1), 0, "stalled", 1200),
    "wrecked at once": (1, 5 * after(1), "diverged", 1),
    "wrecked, and negative": (1, LEARNING - 9 + 5 * after(1200), "diverged", 1200),
    "wrecked after spikes": (
        1 + 50 * np.isin(STEP, [1980, 1990]),
        8 * after(2000),
        "diverged",
        1980,
    ),
    "NaN for good": (nan_if(after(2222)), nan_if(after(2222)), "diverged", 2222),
    "no gradient": (~after(1501), 0, "stalled", 1501),
    "no gradient ever": (0, 0, "stalled", 0),
    "no gradient for 20 steps": (~after(2980), 0, "stalled", 2980),
    "no gradient for 19 steps": (~after(2981), 0, "healthy", None),
    "NaN in the backward pass": (nan_if(after(2900)), 0, None, 2900),
    "wrecked just now": (1, 8 * after(2990), "unclear", 2990),
    "a spike in the last step": (1 + 50 * after(2999), 0, "unclear", 2999),
    "still coming back": (1, 8 * decay(2850, 100), "unclear", 2850),
    "harder data": (1, 0.6 * after(2000), "unclear", 2000),
    "a jump in a loss far from zero": (1, 100 + 8 * after(2000), "unclear", 2000),
    "a jump after a first loss of zero": (
        1,
        np.where(STEP, 8 * after(2000), -steady(STEPS)[1][0]),
        "unclear",
        2000,
    ),
    "mostly NaN": (nan_if(after(2001) & (STEP % 7 != 3)), 0, "unclear", 2001),
    "NaN until the last step": (nan_if(between(2900, 2999)), 0, "unclear", 2900),
    "data that takes turns": (1, 2 * (STEP // 100 % 2), "unclear", 2900),
}


QUICK = "learning", "a spike", "wrecked", "NaN for good", "no gradient", "harder data"


@pytest.mark.parametrize(
    "name", [*QUICK, *slow(*(x for x in ENDINGS if x not in QUICK))]
)
def test_a_state_and_a_log_get_the_same_verdict(name):
    factor, term, status, first_bad = ENDINGS[name]
    norms, losses = steady(STEPS)
    norms, losses = norms * factor, losses + term
    of_state = oc.report(train(PROTECTED, norms, losses))
    of_log = oc.replay(norms, losses)
    # Only a state shows that a guard has kept the weights from harm.
    statuses = (status, status) if status else ("stalled", "diverged")
    assert (of_state.status, of_log.status) == statuses
    assert of_state.onset == of_log.onset
    assert [x[:2] for x in of_state.incidents] == [x[:2] for x in of_log.incidents]
    assert of_state.nonfinite_steps == of_log.nonfinite_steps
    assert said(of_state).startswith(of_state.status.capitalize())
    if first_bad is None:
        assert of_state.onset is None
    else:
        assert first_bad - 2 <= of_state.onset <= first_bad


@pytest.mark.parametrize("seed", [0, *slow(1, 2)])
@pytest.mark.parametrize("power", [1, 3])
def test_the_onset_of_a_slow_climb_is_before_any_real_harm(seed, power):
    norms, losses = steady(STEPS, seed)
    climb = 3 * (after(1500) * (STEP - 1500) / 1500) ** power
    report = oc.replay(norms, losses + LEARNING + climb)
    assert report.status == "diverged"
    assert 1000 < report.onset < np.argmax(climb > 0.15)


@pytest.mark.parametrize("seed", [0, *slow(*range(1, 6))])
def test_noise_alone_is_no_trouble(seed):
    rng = np.random.default_rng(seed)
    steps = int(rng.choice([40, 200, 3000]))
    norms = rng.lognormal(0, 0.5, steps)
    for losses in (
        rng.exponential(size=steps),
        rng.normal(size=steps),
        rng.lognormal(-30, 1, steps),
        rng.exponential(size=steps) * (rng.random(steps) < 0.3),
    ):
        assert oc.replay(norms, losses).status in ("healthy", "recovered")


def test_a_policy_s_loss_that_rises_from_zero_is_no_divergence():
    norms, _ = steady(250)
    losses = np.linspace(0, 0.002, 250) * np.random.default_rng(0).uniform(1, 2, 250)
    assert oc.replay(norms, losses).status == "unclear"


def test_a_small_loss_that_jumps_and_stays_has_not_recovered():
    norms, _ = steady(1000)
    losses = np.geomspace(1, 1e-5, 1000) * np.random.default_rng(0).uniform(
        1, 1.2, 1000
    )
    losses[900:] *= 100
    report = oc.replay(norms, losses)
    assert (report.status, report.onset) == ("unclear", 900)


def test_a_spike_before_the_usual_norm_is_known_is_named():
    norms, losses = steady(60)
    norms[:2] = 0.7, 700
    reports = oc.replay(norms), oc.replay(norms, losses)
    assert [x.status for x in reports] == ["unclear", "healthy"]
    for report in reports:
        assert said(report).count("norm jumped from 0.7 to 700 in step 1,") == 1
    norms[:2] = 1e-4, 0.7  # The norm only reaches its level.
    assert "jumped" not in said(oc.replay(norms))


def test_a_blow_up_in_a_few_steps_is_no_drift():
    norms = [0.1, 0.11, 0.1, 0.13, 0.2, 0.3, 0.5, 1, 8, 15, 114, 2e3, 7e14, np.nan]
    text = said(oc.replay(norms))
    assert "not finite in the last step." in text
    assert "drift" not in text
    assert "99%" not in text


def test_no_checkpoint_is_from_before_the_first_step():
    text = said(oc.replay(np.where(np.arange(100) % 4 == 3, 1, np.nan)))
    assert "checkpoint" not in text
    report = oc.replay(np.full(100, np.nan), steps=range(7000, 7100))
    assert (report.rewind_to, "Start again" in said(report)) == (0, True)


def wrecked():
    norms, losses = steady(1000)
    norms[600:] *= 30
    losses[600:] += 8
    return norms, losses


def test_a_wrecked_run_gets_its_onset_and_a_limit_from_before():
    norms, losses = wrecked()
    report = oc.report(train(PROTECTED, norms, losses))
    assert (report.status, report.onset) == ("diverged", 600)
    assert report.limits[0.1] == pytest.approx(np.quantile(norms[:600], 0.9), 0.02)
    assert "checkpoint made after at most 599 updates" in said(report)
    assert "600 (onset) global norm" in said(report)
    assert "drift" not in said(report)


@pytest.mark.slow
def test_an_onset_says_how_it_counts_if_the_optimizer_counts_otherwise():
    assert "report's steps" not in said(oc.report(train(PROTECTED, *wrecked())))

    tx = accumulating(4)
    text = said(oc.report(train(tx, *wrecked())))
    assert "are micro-batches. The optimizer has made 250 updates in all." in text

    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    state = oc.migrate(train(plain, *steady(500)), PROTECTED.init(TWO_LEAVES))
    norms, losses = wrecked()
    norms[100:103] = np.nan  # The optimizer does not count skipped steps.
    text = said(oc.report(train(PROTECTED, norms, losses, state)))
    assert "so add 500 to the report's steps" in text


@pytest.mark.parametrize("tx", [PROTECTED, OLD_CHAIN], ids=["timeline", "none"])
@pytest.mark.slow
def test_the_norm_alone_cannot_tell_but_its_limits_are_safe(tx):
    norms, losses = wrecked()
    report = oc.report(train(tx, norms, losses if tx is OLD_CHAIN else None))
    assert (report.status, report.onset) == ("unclear", 600)
    assert report.limits[0.1] == pytest.approx(0.59, 0.05)
    assert re.search(r"the norm rose from 0\.5\d+ to 16", said(report))


@pytest.mark.slow
def test_a_loss_without_a_timeline_can_still_show_a_divergence():
    report = oc.report(train(oc.watch(loss_name="value"), *wrecked()))
    assert (report.status, report.onset) == ("diverged", 600)


@pytest.mark.slow
def test_a_run_without_a_loss_says_so_and_has_the_same_state():
    norms, losses = steady(300)
    states = train(PROTECTED, norms), train(PROTECTED, norms, losses)
    assert jax.tree.map(np.shape, states[0]) == jax.tree.map(np.shape, states[1])
    assert ["saw no loss" in said(oc.report(x)) for x in states] == [True, False]


@pytest.mark.parametrize(("steps", "status"), [(19, "unclear"), (20, "healthy")])
def test_a_short_run(steps, status):
    assert oc.report(train(PROTECTED, *steady(steps))).status == status


def test_a_first_nan_at_the_end_is_fatal_only_without_a_guard():
    norms, losses = steady(300)
    norms[-2:] = losses[-2:] = np.nan
    assert oc.report(train(PROTECTED, norms, losses)).status == "unclear"
    assert oc.replay(norms, losses).status == "diverged"
    norms[100:103] = np.inf  # A loss scaler's overflow is no precedent for the loss.
    assert oc.replay(norms, losses).status == "diverged"


@pytest.mark.parametrize("tx", [PROTECTED, OLD_CHAIN], ids=["timeline", "none"])
@pytest.mark.parametrize("first", [0, 150])
@pytest.mark.slow
def test_no_gradient_is_a_stall_and_no_limit_is_zero(tx, first):
    norms, losses = steady(300)
    norms[first:] = 0
    report = oc.report(train(tx, norms, losses))
    assert (report.status, report.onset, report.limits) == ("stalled", first, {})
    assert "exactly zero" in said(report)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "skipped"), [(1000, 30), (50_444, 444)])
def test_a_guard_that_skips_the_last_steps_has_stalled(steps, skipped):
    norms, losses = steady(steps)
    norms[-skipped:] *= 5
    report = oc.report(train(old_chain(max_norm=2.0), norms, losses))
    assert (report.status, report.onset) == ("stalled", steps - skipped)
    assert re.search(f"last {skipped} steps, because .* `max_norm`", said(report))
    assert report.limits[0.1] == pytest.approx(0.59, 0.05)


def test_bad_losses_are_incidents_or_else_the_named_cause_of_skips():
    norms, losses = steady(500)
    losses[200], losses[300:310] = 50, np.nan
    report = oc.report(train(PROTECTED, norms, losses))
    assert [x[:2] for x in report.incidents] == [(200, 1), (300, 10)]
    assert report.status == "recovered"
    text = said(oc.report(train(OLD_CHAIN, norms, losses)))
    assert "the loss caused the skips" in text
    assert "num_stds" not in text


def test_a_guard_that_skips_for_a_loss_which_the_watcher_cannot_see():
    norms, losses = steady(500)
    losses[-50:] = np.nan
    report = oc.report(train(OLD_CHAIN, norms, losses))
    assert (report.status, report.onset) == ("stalled", 450)
    assert "their losses" in said(report)


@pytest.mark.parametrize("every", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_overflows_leave_room_for_a_spike_and_take_one_line(every):
    norms, losses = steady(20 * every)
    norms[every - 1 :: every] = np.inf
    norms[spike := 25 * every // 2] *= 100
    norms[late := 39 * every // 2] *= 4
    for report in (oc.report(train(OLD_CHAIN, norms, losses)), oc.replay(norms)):
        assert (report.status, report.nonfinite_steps) == ("recovered", 20)
        rows = re.findall(r"^ *(\d+)  global norm", str(report), re.M)
        assert rows == [str(spike), str(late)]
        assert str(report).count("loss scaler") == 1


def test_a_spike_above_easy_and_hard_batches_is_named():
    rng = np.random.default_rng(0)
    norms = rng.choice([0.01, 10], 2000) * rng.lognormal(0, 0.3, 2000)
    assert oc.replay(norms).incidents == []
    norms[1900] = 100 * norms[1800:1900].max()
    assert [x.step for x in oc.replay(norms).incidents] == [1900]


@pytest.mark.parametrize("tx", [PROTECTED, OLD_CHAIN], ids=["timeline", "none"])
@pytest.mark.slow
def test_a_leaf_that_drifts_is_named(tx):
    norms, losses = steady(5000)
    columns = np.outer(norms, [0.95, 0.31])
    columns[:, 1] *= np.geomspace(1, 30, 5000)
    text = said(oc.report(train(tx, columns, losses)))
    assert re.search(r"drifted .*\. small (grew most, (29|30)-fold|then had)", text)


def test_a_leaf_without_a_gradient_is_named():
    norms, losses = steady(1000)
    text = said(oc.report(train(PROTECTED, np.outer(norms, [1, 0]), losses)))
    assert "1 layer never got a gradient: small." in text
    assert "drift" not in text


@pytest.mark.parametrize("rise", [1500, 4800])
@pytest.mark.slow
def test_limits_follow_the_latest_stretch(rise):
    norms, losses = steady(5000)
    norms[rise:] *= 2.5
    for report in (
        oc.report(train(PROTECTED, norms, losses)),
        oc.replay(norms, losses),
    ):
        assert np.mean(norms[rise:] > report.limits[0.1]) == pytest.approx(0.1, 0.4)
        assert "The norm drifted" in said(report)


@pytest.mark.slow
def test_limits_clip_their_shares_of_steps_that_are_yet_to_come():
    norms = np.random.default_rng(0).lognormal(0, 0.5, 10**6)
    of_state = oc.report(train(PROTECTED, norms[:5000])).limits
    of_log = oc.replay(norms[:30_000]).limits
    assert (list(of_state), list(of_log)) == ([0.1, 0.01], [0.1, 0.01, 0.001])
    for share, limit in [*of_state.items(), *of_log.items()]:
        assert share / 2 < np.mean(norms[30_000:] > limit) < 2 * share


@pytest.mark.parametrize("tx", [PROTECTED, OLD_CHAIN], ids=["timeline", "none"])
def test_the_layer_of_a_later_peak_and_the_largest_norm_are_exact(tx):
    norms = np.ones((1000, 2)) * [1, 0.001]
    norms[300] *= [10.3, 1]
    norms[301] *= [1, 1000]
    text = said(oc.report(train(tx, norms, np.full(1000, 2.5))))
    assert "worst later: small 1000" in text
    assert "The largest was 10.3, in step 300." in text


@pytest.mark.slow
def test_a_loss_that_begins_with_nan_has_no_usual_value():
    state = oc.migrate(train(OLD_CHAIN, *steady(100)), PROTECTED.init(TWO_LEAVES))
    state = train(PROTECTED, np.full(1, 0.55), np.full(1, np.nan), state)
    assert re.search(r"^ *100 .* nan +-$", str(oc.report(state)), re.M)


@pytest.mark.parametrize("start", [10**7, 2**31 - 5000])
@pytest.mark.slow
def test_a_timeline_is_right_late_in_a_run(start):
    """The run is said to have begun long ago, with a timeline added at `start`."""
    watcher, guard = PROTECTED.init(TWO_LEAVES)
    state = watcher._replace(step=np.int32(start)), guard
    norms, losses = steady(4000)
    norms[1000] = 20
    state = train(PROTECTED, norms, losses, state)
    report = oc.report(state)
    assert (report.status, report.steps) == ("recovered", start + 4000)
    assert f"The largest was 20, in step {start + 1000:,}." in said(report)
    assert report.limits[0.1] == pytest.approx(0.586, 0.03)
    report = oc.report(train(PROTECTED, norms[:500], losses[:500] + 8, state))
    assert (report.status, report.onset) == ("diverged", start + 4000)


@pytest.mark.slow
def test_a_slow_climb_over_ten_million_steps():
    """Only the steps that a timeline samples are run, as no other can touch those."""
    tx, steps = oc.watch(timeline=True), sampled_steps()
    steps = np.union1d(steps[steps < 10**7], np.arange(10**7 - 128, 10**7))
    norms, losses = steady(len(steps))
    losses += 3 * np.maximum(steps / 5e6 - 1, 0)

    def step(state, row):
        state = state._replace(step=row[0])
        state.history["watch"]["timeline"]["length"] = row[0]
        return tx.update(row[1], state, value=row[2])[1], None

    rows = np.int32(steps), np.float32(norms), np.float32(losses)
    report = oc.report(jax.lax.scan(step, tx.init(0.0), rows)[0])
    assert (report.status, report.steps) == ("unclear", 10**7)  # The loss never fell.
    assert 4e6 < report.onset < 5.1e6


@pytest.mark.slow
def test_data_that_takes_turns_is_sampled_in_every_phase():
    norms, losses = steady(20_000)
    norms[::4] *= 2
    report = oc.report(train(PROTECTED, norms, losses))
    assert np.mean(norms > report.limits[0.1]) == pytest.approx(0.1, 0.3)


def test_a_timeline_stores_only_finite_numbers():
    norms, losses = steady(300)
    norms[[10, 299]], losses[[20, 299]] = (np.inf, np.nan), (-np.inf, np.nan)
    timeline = optax.tree.get(train(PROTECTED, norms, losses), "timeline")
    assert all(np.isfinite(x).all() for x in timeline.values())
    assert timeline["nonfinite_steps"].sum() == 3
