"""`rewind_to` counts updates as a training loop does, whatever the watcher saw."""

import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.helpers import slow
from tests.monitoring.helpers import (
    PROTECTED,
    TWO_LEAVES,
    accumulating,
    said,
    steady,
    train,
)

PLAIN = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1))
MULTI_STEPS = optax.with_extra_args_support(
    optax.MultiSteps(PLAIN, 4).gradient_transformation()
)
# The optimizer of the first 500 updates and that of the rest, with their micro-batches.
HISTORIES = {
    "protect": (PROTECTED, 1, PROTECTED, 1),
    "accumulate": (accumulating(4), 4, accumulating(4), 4),
    "migrated": (PLAIN, 1, PROTECTED, 1),
    "accumulating less": (accumulating(8), 8, accumulating(4), 4),
    "migrated from MultiSteps": (MULTI_STEPS, 4, accumulating(4), 4),
}


@pytest.mark.parametrize("fault", [8, np.nan])
@pytest.mark.parametrize("name", [*[*HISTORIES][:2], *slow(*[*HISTORIES][2:])])
def test_the_last_update_before_the_trouble_is_left_out(name, fault):
    first, earlier, second, length = HISTORIES[name]
    state = train(first, *steady(500 * earlier))
    if second is not first:
        state = oc.migrate(state, second.init(TWO_LEAVES))
    norms, losses = steady(500 * length + length // 2, seed=1)
    norms[100 * length : 103 * length] = np.nan  # A loop counts these three updates.
    losses[300 * length + length // 2 :] += fault
    report = oc.report(train(second, norms, losses, state))
    assert (report.status, report.rewind_to) == ("diverged", 799)
    both = " (3,196 micro-batches)" * (length > 1)
    assert f"after at most 799 updates{both}. It began suddenly" in said(report)


def test_a_state_that_does_not_say_its_window_still_gives_a_safe_update():
    norms, losses = steady(800)
    losses[602:] += 8
    state = train(accumulating(4), norms, losses)
    state[1].history["losses"]["streak"] = 0  # As 0.4 stored it.
    assert oc.report(state).rewind_to == 149


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (None, 599),
        (range(1000), 599),
        (range(1, 1001), 599),
        (range(10, 10_001, 10), 5999),
    ],
)
def test_a_log_may_count_from_0_or_from_1(steps, expected):
    norms, losses = steady(1000)
    assert oc.replay(norms, losses, steps).rewind_to is None
    losses[600:] += 8
    assert oc.replay(norms, losses, steps).rewind_to == expected


def test_the_advice_follows_how_the_trouble_began():
    norms, losses = steady(1000)
    step = np.arange(1000)
    losses += 3 * np.exp(-step / 30)
    sudden = said(oc.replay(norms, losses + 8 * (step >= 600)))
    assert "batches from step 600 on, and skip them" in sudden
    gradual = said(oc.replay(norms, losses + np.maximum(step / 200 - 3, 0) ** 3))
    assert "It began gradually, so lower the learning rate." in gradual
    assert "skip them" not in gradual
