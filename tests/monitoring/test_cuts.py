"""What the report says of the layers that AGC holds back."""

import functools
import io
import re

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_clip as oc
from optax_clip._reporting._cuts import cut_lines
from optax_clip._reporting._state import Cut
from tests.monitoring.helpers import replay, said, steady, train

ONES = np.ones(4, np.float32)
# A gradient of ones has a norm of 2, and AGC allows 1% of the weights' norm, or 1e-5.
PARAMS = {
    "blocks": {"bias": np.outer([100, 0, 100], ONES).astype(np.float32)},
    "fine": {"bias": 20 * ONES, "kernel": 200 * ONES},
    "head": {"bias": 0 * ONES, "kernel": 0 * ONES},
    "small": ONES,
}
MASK = oc.select(exclude="head/kernel")


def protected(mask=MASK, accumulate=None):
    agc = oc.adaptive_grad_clip(0.01, stacks={"blocks": 0}, mask=mask, stats="details")
    return oc.protect(optax.sgd(0.1), agc, accumulate=accumulate)


@functools.cache
def final_state(steps=120, **options):
    tx, grads = protected(**options), jax.tree.map(np.ones_like, PARAMS)

    def step(_, state):
        return tx.update(grads, state, PARAMS)[1]

    return jax.jit(lambda: jax.lax.fori_loop(0, steps, step, tx.init(PARAMS)))()


def pasted(text):
    (code,) = re.findall(r"mask=(oc\.select\(.*\]\))$", text, re.DOTALL | re.MULTILINE)
    return eval(code, {"oc": oc, "re": re})


def assert_names_the_layers(report):
    assert (
        "Warning: it cuts 3 of 7 layers hard in nearly every step. "
        "layer norm kept weights below `eps` "
        "blocks/bias[1] 0.0005% 100% of steps "
        "head/bias 0.0005% 100% of steps "
        "small 1% 0% of steps Under AGC"
    ) in said(report)
    selected = pasted(str(report))(PARAMS)
    assert selected.pop("fine") == {"bias": True, "kernel": True}
    assert not any(jax.tree.leaves(selected))


def test_layers_are_named_with_a_mask_that_extends_the_old_one():
    report = oc.report(final_state())
    assert_names_the_layers(report)
    kept = np.linalg.norm([2, 1e-5, 2, 0.4, 2, 1e-5, 0.02]) / np.linalg.norm([2] * 7)
    assert f"It kept {kept:.0%} of the last step's norm." in said(report)
    assert report.status == "healthy"


@pytest.mark.slow
def test_from_a_checkpoint_under_accumulation(tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", final_state(accumulate=2))
    assert_names_the_layers(oc.report(tmp_path / "saved"))


@pytest.mark.slow
def test_a_short_run_proves_nothing():
    assert "Warning" not in str(oc.report(final_state(20)))


@pytest.mark.slow
@pytest.mark.parametrize("migrates", [True, False])
def test_the_pasted_mask_ends_the_warning(migrates):
    state = final_state()
    tx = protected(pasted(str(oc.report(state))))
    if migrates:
        state = oc.migrate(state, lambda: tx.init(PARAMS))
    _, state = jax.jit(tx.update)(jax.tree.map(np.ones_like, PARAMS), state, PARAMS)
    assert "Warning" not in str(oc.report(state))


@pytest.mark.slow
def test_the_plot_shows_the_layers_and_the_clipped_norm():
    state = final_state()
    figure = oc.report(state).plot()
    norm, _, bars, _ = figure.axes
    names = [label.get_text() for label in bars.get_yticklabels()]
    drawn = dict(zip(names, (bar.get_x() for bar in bars.patches), strict=True))
    assert (drawn["small"], drawn["fine/bias"]) == pytest.approx((0.01, 0.2), 1e-4)
    clipped = oc.metrics(state)["adaptive_grad_clip/clipped_norm"]
    assert norm.lines[-1].get_ydata() == [clipped]
    figure.savefig(io.BytesIO(), dpi=20)


@pytest.mark.parametrize("spread", [1.01, 2, 4, 6, 9, 30, 200, 400, 1e6])
@pytest.mark.slow
def test_the_axis_of_the_norm_has_a_few_labels(spread):
    figure = replay(np.geomspace(1.05, 1.05 * spread, 100)[:, None]).plot()
    figure.draw_without_rendering()
    low, high = (axes := figure.axes[0]).get_ylim()
    labels = [x for x in axes.get_yticklabels(which="both") if x.get_text()]
    assert 3 <= sum(low <= x.get_position()[1] <= high for x in labels) <= 8


def test_a_mask_is_exact_for_any_paths():
    rng = np.random.default_rng(0)
    keys = [
        "a",
        "a1",
        "a2",
        "1",
        "*",
        "**",
        "a*",
        "",
        "'\"\\",
        "\n\x1b",
        "[0]",
        "k, " * 40,
    ]
    for _ in range(200):
        paths = {"/".join(rng.choice(keys, rng.integers(1, 4))) for _ in range(12)}
        masked, *paths = rng.permutation(sorted(paths - {""})).tolist()
        cuts = [Cut(x, x, 99, 1e-3, i % 2, 0) for i, x in enumerate(paths)]
        lines = list(cut_lines(cuts, [masked]))
        assert all(len(line) <= 80 and line.isprintable() for line in lines)
        expected = {masked: False} | {x.path: not x.share for x in cuts}
        assert pasted("\n".join(lines))(dict.fromkeys(expected, 0.0)) == expected


@pytest.mark.slow
def test_any_agc_that_keeps_next_to_nothing_is_suspect_but_for_a_spike():
    tx = oc.protect(optax.sgd(0.1), oc.adaptive_grad_clip(1e-3, name="mine"))
    norms = np.outer(steady(200)[0], [1, 1e-4])  # Half of the units are never clipped.
    warning = "it keeps next to nothing"
    assert warning in said(oc.report(train(tx, norms)))
    norms[:-1] /= 100
    assert "Warning" not in (text := said(oc.report(train(tx, norms))))
    assert '`stats="details"` shows' in text
