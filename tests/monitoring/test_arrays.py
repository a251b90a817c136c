"""`replay` takes a log's arrays as they come, and answers in the log's own steps."""

import jax
import numpy as np
import pandas as pd
import pytest

import optax_clip as oc
from tests.monitoring.helpers import PROTECTED, said, steady, train


def test_a_run_that_is_lost_after_its_first_row_though_its_norm_comes_back():
    rng = np.random.default_rng(0)
    losses = np.r_[1.4, 3, 20, 30, 18, 11, np.linspace(9, 7.5, 54)]
    norms = np.r_[0.7, 600, 50, 700, rng.lognormal(-1, 1, 56)]
    report = oc.replay(norms, losses + rng.normal(0, 0.1, 60), range(5, 305, 5))
    assert (report.status, report.onset, report.limits) == ("diverged", 6, {})
    assert "60 rows for steps 5 to 300" in said(report)


def test_incidents_and_the_onset_are_in_the_log_s_steps():
    norms, losses = steady(500)
    steps = 7000 + np.cumsum(np.random.default_rng(0).integers(1, 50, 500))
    norms[200:203] *= 50
    losses[494:] += 8
    report = oc.replay(norms, losses, steps)
    assert report.incidents[0][:2] == (steps[200], steps[202] - steps[200] + 1)
    assert (report.status, report.onset) == ("diverged", steps[493] + 1)
    np.testing.assert_array_equal(report.plot().axes[0].lines[0].get_xdata(), steps)


def test_a_masked_loss_is_missing_and_nan_is_not_finite():
    norms, losses = steady(300)
    losses[1::2] = np.nan
    assert oc.replay(norms, losses).nonfinite_steps == 150
    report = oc.replay(norms, np.ma.masked_invalid(losses))
    assert (report.status, report.nonfinite_steps) == ("healthy", 0)


@pytest.mark.slow
def test_a_long_log_has_the_incidents_of_a_watcher_across_its_blocks(full_compiler):
    norms, losses = steady(36_000)
    norms[[2047, 2048, 4096, 32_767, 32_768, 35_000]] *= 20
    losses[10_240] += 2
    watched, logged = (
        oc.report(train(PROTECTED, norms, losses)),
        oc.replay(norms, losses),
    )
    expected = [(2047, 2), (4096, 1), (10_240, 1), (32_767, 2), (35_000, 1)]
    assert [x[:2] for x in logged.incidents] == expected
    for theirs, ours in zip(watched.incidents, logged.incidents, strict=True):
        assert ours[:4] == pytest.approx(theirs[:4], 1e-4)
    assert logged.quantile(0.9) == np.quantile(norms, 0.9)


@pytest.mark.parametrize("scale", [1e-20, 1e300])
def test_any_scale_and_any_array(scale):
    report = oc.replay(np.full(50, scale), jax.device_put(np.arange(50, 0, -1)))
    assert report.status == "healthy"
    assert report.limits == {}
    assert report.quantile(0.5) == pytest.approx(scale, rel=0.05, abs=0)


def test_a_loss_near_the_largest_float():
    losses = np.where(np.arange(100) < 40, 2.5, 1.7e308)
    assert oc.replay(np.ones(100), losses).onset == 40


@pytest.mark.parametrize("norm", [1.0, 0.0, np.nan, np.inf])
def test_one_row(norm):
    assert "1 step" in said(oc.replay([norm], [norm]))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (([],), r"`norms` must have one number for each row; got the shape \(0,\)"),
        (([[1, 2]],), r"`norms` .* shape \(1, 2\)"),
        ((1.0,), r"`norms` .* shape \(\)"),
        ((["1", "2"],), "`norms` must hold real numbers"),
        (([1, None],), "`norms` must hold real numbers"),
        (([1, [2]],), "`norms` must hold real numbers"),
        (([1, -2],), "`norms` must not be negative; got -2 in row 1"),
        ((np.ma.masked_equal([1, 2], 2),), "`norms` must have no masked row"),
        (([1, 2], [1]), "`losses` has 1 row, but `norms` has 2"),
        (([1, 2], [1j, 2]), "`losses` must hold real numbers"),
        (([1, 2], None, [0, 1.5]), "`steps` must be whole numbers; got 1.5 in row 1"),
        (([1, 2], None, [0, np.nan]), "`steps` must be whole numbers"),
        (([1, 2, 3], None, [0, 5, 5]), "`steps` must increase; got 5 in row 2"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(ValueError, match=message):
        oc.replay(*arrays)


def test_pandas_columns_of_a_nullable_type():
    norms, losses = steady(100)
    columns = (pd.Series(x, dtype="Float64") for x in (norms, losses))
    assert str(oc.replay(*columns)) == str(oc.replay(norms, losses))
