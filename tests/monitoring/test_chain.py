"""What the report says of the guards and clippers in the watcher's chain."""

import functools
import re

import jax
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import slow

STEADY = np.random.default_rng(0).uniform(0.97, 1.03, 1000).astype(np.float32)
NOISE = np.random.default_rng(0).normal(size=(800, 100)).astype(np.float32)
WATCH = oc.watch()


@functools.cache
def scanner(tx):
    """A function from a state and all gradients to the last state and all updates."""
    return jax.jit(functools.partial(jax.lax.scan, lambda s, g: tx.update(g, s)[::-1]))


def run(*parts, grads=STEADY, state=None):
    """The last state of a chain, whose parts are each compiled once for all tests."""
    fresh = optax.chain(*parts).init(jax.tree.map(lambda x: x[0], grads))
    states = list(fresh if state is None else oc.migrate(state, fresh))
    for i, tx in enumerate(parts):
        states[i], grads = scanner(tx)(states[i], grads)
    return tuple(states)


def passed(tx, norms):
    return scanner(tx)(tx.init(norms[0]), norms)[1]


def text(state, name=None):
    lines = str(oc.report(state, name)).splitlines()
    assert max(map(len, lines)) <= 80
    return " ".join(" ".join(lines).split())


def with_values(steps, value):
    norms = STEADY.copy()
    norms[steps] = value
    return norms


@functools.cache
def guarded(**options):
    inner = optax.chain(oc.clip_by_global_norm(5.0), optax.adam(0.1))
    return oc.skip_bad_steps(inner, name="guard", **options)


def accumulated(tx):
    return optax.MultiSteps(tx, 8).gradient_transformation()


def test_a_skip_that_is_no_incident_is_reported():
    said = text(run(WATCH, guarded(), grads=with_values(500, 2)))
    assert "guard: skipped 1 of 1,000 steps (0.1%) clip_by" in said
    assert "clipped no step" in said
    assert "Warning" not in said


def test_a_guard_that_drops_a_recurring_block_is_told_on():
    norms = with_values(np.arange(1000) % 200 >= 180, 10)
    tx = oc.skip_bad_steps(optax.identity())
    said = text(run(WATCH, tx, grads=norms))
    assert f"skipped {np.sum(passed(tx, norms) == 0)} of 1,000 steps" in said
    assert re.search(r"%\) Warning: .*`num_stds=None`", said)


@pytest.mark.parametrize("count", [10, 11])
def test_over_one_percent_is_suspect_and_nan_gets_its_own_advice(count):
    said = text(run(WATCH, guarded(), grads=with_values(range(count), np.nan)))
    assert ("See the warning below." in said) == (count == 11)
    assert ("Warning" in said) == ("Most were not finite" in said) == (count == 11)


def test_a_guard_without_stats_is_not_passed_over_in_silence():
    state = optax.chain(WATCH, guarded(stats=False)).init(0.0)
    assert "`stats=False` does not count" in text(state)


@pytest.mark.parametrize(
    ("tx", "scale", "warning"),
    [
        (oc.clip_by_global_norm(1.0), 1, None),
        (oc.clip_by_global_norm(1.0), 10, "nearly all steps.* raise its limit"),
        (oc.auto_clip(1.0, window=100), 1, "raise its `percentile`"),
        (oc.zclip(), 10, "cap of 1, while its norms are near 10. Raise `max_norm`"),
        (oc.zclip(), 1, "cap of 1, while its norms are near 1. "),
        (oc.zclip(max_norm=None), 10, None),
    ],
)
@pytest.mark.slow
def test_a_clipper_is_counted_and_judged(tx, scale, warning):
    norms = with_values([500, 999], 3) * scale
    said = text(run(WATCH, tx, grads=norms))
    assert f"clipped {np.sum(passed(tx, norms) < norms):,} of 1,000 steps" in said
    assert re.search(warning, said) if warning else "Warning" not in said
    assert "would clip 10%" in said


@pytest.mark.slow
@pytest.mark.parametrize("limit", [2.0, 0.05])
def test_clipping_a_few_values_in_every_step_is_not_suspect(limit):
    said = text(run(WATCH, oc.clip(limit, stats=True), grads=NOISE))
    last = 100 * np.mean(abs(NOISE[-1]) > limit)
    assert f"clipped {last:.0f}% of the units, leaves or values in the last" in said
    assert ("Warning" in said) == (limit < 1)


@pytest.mark.parametrize("library", [oc, optax])
def test_no_limit_is_offered_from_micro_batches(library):
    clipper = accumulated(library.clip_by_global_norm(10.0))
    state = run(WATCH, clipper, grads=NOISE)
    assert "the watcher sees micro-batches" in text(state)
    assert oc.report(state).limits == {}


@pytest.mark.slow
def test_a_watcher_beside_the_clipper_offers_limits_for_accumulated_gradients():
    inner = optax.chain(oc.watch(name="inner"), oc.clip_by_global_norm(3.5))
    state = run(WATCH, accumulated(inner), grads=NOISE)
    norms = np.linalg.norm(NOISE.reshape(100, 8, 100).mean(axis=1), axis=1)
    for name in ("watch", "inner"):
        assert f"clipped {np.sum(norms > 3.5)} of 100 steps" in text(state, name)
    limit = oc.report(state, "inner").limits[0.1]
    assert limit == pytest.approx(np.quantile(norms, 0.9), 0.1)


@pytest.mark.parametrize("name", ["mean", *slow("watch")])
def test_the_advised_second_watcher_gives_the_report_its_limits(name):
    means = np.linalg.norm(NOISE.reshape(200, 4, 100).mean(axis=1), axis=1)
    clipper = optax.chain(oc.watch(name=name), oc.clip_by_global_norm(1.0))
    state = run(oc.protect(optax.sgd(0.1), clipper, accumulate=4), grads=NOISE)
    report = oc.report(state)
    assert report.steps == 800
    assert report.limits[0.1] == pytest.approx(np.quantile(means, 0.9), 0.03)
    assert f"its limit. The last norm that it saw was {means[-1]:.3g}." in text(state)


@pytest.mark.slow
def test_a_guard_inside_multi_steps_is_held_to_the_updates():
    grads = with_values(400, 1000)
    state = run(WATCH, accumulated(guarded(max_norm=5.0)), grads=grads)
    assert "skipped 1 of 125 steps (0.8%) clip_by" in text(state)


@pytest.mark.slow
def test_no_limit_is_offered_from_other_norms_than_the_clipper_sees():
    clipper = oc.clip_by_global_norm(1.0)
    state = run(WATCH, clipper, optax.sgd(0.1), WATCH)
    assert oc.report(state[:-1]).limits
    assert not oc.report(state[1:]).limits
    masked = oc.clip_by_global_norm(1.0, mask="a")
    state = run(WATCH, masked, grads={"a": STEADY, "b": STEADY})
    assert not oc.report(state).limits
    assert "sees other norms than the watcher" in text(state)


@pytest.mark.parametrize("skipped", [slice(-3, None), slice(500, None)])
def test_limits_are_offered_though_the_last_steps_were_skipped(skipped):
    report = oc.report(run(WATCH, guarded(), grads=with_values(skipped, np.nan)))
    assert report.limits[0.1] == pytest.approx(1.024, 0.05)


@pytest.mark.parametrize("count", [2, 30])
def test_a_guard_that_is_older_than_the_watcher_gets_no_share(count):
    saved = run(guarded(), grads=with_values(range(count), np.nan))
    said = text(run(WATCH, guarded(), state=saved))
    assert f"guard: skipped {count} steps, but may not have begun with" in said
    assert ("Warning" in said) == (count == 30)


def test_a_guard_that_came_with_the_watcher_gets_its_share():
    saved = run(optax.clip_by_global_norm(1.0), optax.adam(0.1))
    state = run(WATCH, guarded(), grads=with_values(7, np.nan), state=saved)
    assert "guard: skipped 1 of 1,000 steps (0.1%) clip_by" in text(state)


@pytest.mark.slow
def test_details_show_a_guard_that_is_younger_than_the_watcher():
    saved = run(WATCH, oc.clip_by_global_norm(5.0), optax.adam(0.1))
    guard, norms = guarded(stats="details"), with_values(7, np.nan)
    assert "skipped 1 step, but" in text(run(WATCH, guard, grads=norms, state=saved))


def test_another_optimizer_is_left_out_and_repeated_names_are_numbered():
    clipper = oc.clip_by_global_norm(1.0, name="clip")
    state = {
        "actor": optax.chain(optax.chain(WATCH, clipper), clipper).init(0.0),
        "critic": guarded().init(0.0),
    }
    assert text(state).endswith("clip: clipped no step clip_1: clipped no step")
