"""The printed report and the plot."""

import io
import math
import re
import sys

import numpy as np
import pytest

import optax_clip as oc
from tests.helpers import array, step
from tests.monitoring.helpers import (
    PROTECTED,
    final_state,
    noise,
    replay,
    said,
    steady,
    train,
)


def test_the_text_of_a_spike_and_of_a_run_of_nan():
    norms = np.ones((1000, 5)) * [1, 2, 2, 4, 12]
    norms[300, 1] = 200
    norms[700:702, 2:4] = np.nan, np.inf
    assert str(replay(norms, timeline=True)).splitlines() == [
        "Recovered: the run went on as before after 2 incidents.",
        "",
        "watch: 1,000 steps, 2 not finite, 2 incidents",
        "",
        "   step  where        norm  usual  ratio",
        "    300  global norm   200     13   15.4",
        "           layer[1]    200      2    100",
        "700-701  global norm   nan     13      -",
        "           layer[2]    nan      2      -",
        "           layer[3]    inf      4      -",
        "",
        "The global norm had a median of 13, and 99% of steps were under 13. The "
        "largest",
        "  was 200, in step 300.",
        "This report saw no loss, so it misses a divergence that spares the norm.",
        "A limit of 13 would clip 10% of recent steps (1% at 13).",
    ]


def test_a_ramp_shows_how_far_it_went():
    norms = np.ones((1000, 5))
    norms[300:303] *= np.c_[[10, 4000, 100]]
    norms[301, 2] *= 2
    norms[700:702] *= np.c_[[10, np.nan]]
    text = str(replay(norms))
    assert re.search(r"300-302 .* 10\n.*\n +worst later: layer\[2\] +8000\n", text)
    assert re.search(r"700-701 .* 10\n.*\n +later not finite\n", text)


@pytest.mark.parametrize(
    ("count", "struck", "expected"),
    [
        (3, 3, r"layer\[\d\]  "),
        (3, 8, "and 6 more$"),
        (3, 1000, "1,000 of 1,000 layers rose$"),
        (40, 1, r"layer\[0\]  "),
        (40, 8, r"layer\[\d\] \(worst of 8\) "),
        (40, 600, "600 of 1,000 layers rose$"),
    ],
)
@pytest.mark.slow
def test_a_thousand_layers_fit_a_terminal(count, struck, expected):
    norms = noise(layers=1000, spread=0.1) * 1.234e-10
    norms[100 : 100 + 20 * count : 20, :struck] *= 1e11
    lines = str(replay(norms)).splitlines()
    assert len(lines) <= (28 if count <= 3 else 44)
    assert max(map(len, lines)) <= 80
    assert re.match(expected, lines[8 if count <= 3 and struck < 1000 else 6].strip())


def test_long_paths_keep_both_ends_and_the_rest_of_a_block_is_named():
    block = {"long" * 30 + name: array(1, np.nan) for name in "abcde"}
    _, state = step(oc.watch(stacks={"blocks": 0}), {"blocks": block, "head": 1.0})
    lines = str(oc.report(state)).splitlines()
    assert max(map(len, lines)) == 80
    assert re.search(r" blocks/long\w+\.\.\.\w+longa\[1\] +nan", lines[-3])
    assert lines[-1].strip() == "and 3 more in blocks/*[1]"


def test_a_watcher_that_has_seen_nothing():
    report = oc.report(oc.watch().init(1.0))
    assert (report.status, report.onset, report.limits) == ("unclear", None, {})
    assert str(report).endswith("watch: 0 steps, 0 not finite, 0 incidents")
    assert math.isnan(report.quantile(0.5))
    with pytest.raises(ValueError, match="nothing to plot"):
        report.plot()


@pytest.mark.parametrize("q", [-0.1, 99, math.nan])
def test_a_quantile_is_a_share(q):
    with pytest.raises(ValueError, match="`q` must be from 0 to 1"):
        oc.report(final_state()).quantile(q)


def test_without_matplotlib_only_the_plot_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    report = oc.report(final_state())
    assert "2 incidents" in str(report)
    with pytest.raises(ModuleNotFoundError, match="pip install matplotlib"):
        report.plot()


def heat_map(figure):
    axes = figure.axes[1]
    labels = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(labels, axes.images[0].get_array().filled(np.nan), strict=True))


def test_without_a_timeline_the_plot_holds_the_last_window():
    norms = noise()
    norms[950, 3] *= 50
    figure, recent = replay(norms).plot(), norms[-128:]
    steps, whole = figure.axes[0].lines[0].get_data()
    np.testing.assert_array_equal(steps, np.arange(872, 1000))
    np.testing.assert_allclose(whole, np.linalg.norm(recent, axis=1), 1e-5)
    expected = (recent / np.median(recent, axis=0)).T
    np.testing.assert_allclose([*heat_map(figure).values()], expected, 1e-5)
    assert [text.get_text() for text in figure.axes[0].texts] == ["950"]


def test_one_layer_needs_no_heat_map_and_close_incidents_share_a_number():
    norms = noise(layers=1)
    norms[[900, 902, 950]] *= 50
    report = replay(norms)
    (axes,) = report.plot().axes
    assert [text.get_text() for text in axes.texts] == ["900", "950"]
    assert len(axes.patches) == 3
    assert "layer[0]" not in str(report)


@pytest.mark.slow
def test_one_cell_of_a_million_stays_visible():
    norms = noise(layers=1000)
    norms[501, 777] *= 50
    norms[803, 888] = np.nan
    rows = heat_map(replay(norms, window=1000).plot())
    assert np.shape([*rows.values()]) == (40, 143)
    assert np.flatnonzero(rows["layer[777]"] > 10).tolist() == [501 // 7]
    assert np.flatnonzero(rows["layer[888]"] > 100).tolist() == [803 // 7]


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.slow
def test_a_run_without_one_usable_norm_is_printed_and_drawn(value):
    report = replay(np.full((1000, 5), value))
    assert ("0-999" in str(report)) == math.isnan(value)
    report.plot().savefig(picture := io.BytesIO(), dpi=20)
    assert picture.getvalue().startswith(b"\x89PNG")


@pytest.mark.parametrize("timeline", [True, False])
@pytest.mark.slow
def test_the_plot_shows_early_incidents(timeline):
    norms = noise(450)
    norms[[120, 180, 252], 3] *= 100
    figure = replay(norms, timeline=timeline).plot()
    axes = figure.axes[0]
    assert [text.get_text() for text in axes.texts] == ["120", "180", "252"]
    assert axes.get_xlim()[0] < (0 if timeline else 120)
    assert np.sum(heat_map(figure)["layer[3]"] > 20) == 3


def test_the_heat_map_dates_no_rise_early_and_shows_a_dead_layer():
    norms = noise(600)
    norms[402:, 1] *= 30
    norms[200:, 2] = 0
    report = replay(norms, timeline=True)
    rows = heat_map(report.plot())  # A cell has 4 steps.
    assert np.argmax(rows["layer[1]"] > 3) == 402 // 4
    assert (rows["layer[2]"][224 // 4 :] < 0.02).all()
    assert (rows["layer[2]"][32 // 4 : 200 // 4] > 0.5).all()
    assert "in nearly all of the last 128 steps: layer[2]." in said(report)


def test_many_layers_that_are_not_finite_are_not_said_to_rise():
    norms = noise()
    norms[500] = np.nan
    assert "5 of 5 layers not finite" in said(replay(norms))


def test_a_remark_may_be_wider_than_the_column_of_layers():
    grads = {"a_block_with_a_very_long_name": dict.fromkeys("abcd", np.float32(np.nan))}
    report = oc.report(step(oc.watch(), grads)[1])
    assert "4 of 4 layers not finite in a_block_with_a_very_long_name/*" in said(report)


@pytest.mark.slow
def test_the_plot_shows_the_whole_run_with_its_onset_and_every_peak():
    norms, losses = steady(5000)
    norms[3001] *= 2.5
    losses[4000:] += 8
    loss, norm, *_ = oc.report(train(PROTECTED, norms, losses)).plot().axes
    assert loss.get_title() == "watch, steps 0 to 4,999: diverged from step 4,000"
    steps, drawn = loss.lines[0].get_data()
    assert (steps[0], steps[-1]) == (0, 4999)
    np.testing.assert_allclose(drawn, losses[steps], 1e-6)
    lines = {line.get_label(): line for line in norm.lines}
    assert lines["onset"].get_xdata()[0] == 4000
    assert max(lines["largest between samples"].get_ydata()) == pytest.approx(
        norms[3001]
    )


def test_names_stay_text_in_the_terminal_and_the_plot():
    grads = {"$\\no{$\x1b[2J\n": np.float32(np.nan), "b": np.float32(1)}
    report = oc.report(step(oc.watch(name="$\\no{$\x07"), grads)[1])
    assert str(report).replace("\n", "").isprintable()
    assert r"$\no{$\x1b[2J\n" in str(report)
    report.plot().savefig(picture := io.BytesIO(), dpi=20)
    assert picture.getvalue().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_name_too_long_for_its_column_stays_whole():
    path = "encoder/blocks/11/attention/output_projection/low_rank/kernel"
    report = oc.report(step(oc.watch(), {path: np.float32(np.nan), "b": 1.0})[1])
    assert f" {path} nan - -" in said(report)
