"""What the watcher measures in one step, and that it changes nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import optax_clip as oc
from tests.helpers import array, assert_same_bits, figures, step
from tests.monitoring.helpers import GRADS, PARAMS, STACKS, layer_norms


def test_every_bit_passes_through():
    odd = np.array([0x7FC00123, 0x80000000, 1, 0xFF800000], np.uint32)
    grads = {
        "odd": jnp.asarray(odd.view(np.float32)),  # NaN, -0, a subnormal, -inf.
        "half": array(65504, 1e-7, dtype=jnp.float16),
        "brain": array(3e38, -1, dtype=jnp.bfloat16),
        "complex": array(3 + 4j, dtype=jnp.complex64),
        "integer": array(3, dtype=jnp.int32),
        "absent": None,
    }
    updates, state = step(oc.watch(), grads)
    assert_same_bits(updates, grads)
    assert figures(state)["nonfinite_steps"] == 1
    assert figures(state)["leaf_norm/complex"] == 5


def test_outside_jit_the_leaves_are_the_same_objects():
    grads, tx = {"a": array(3, 4), "b": 12.0}, oc.watch()
    updates, state = tx.update(grads, tx.init(grads))
    assert all(updates[key] is grads[key] for key in grads)
    assert figures(state)["norm"] == 13


@pytest.mark.parametrize("option", [True, "norms"])
def test_the_metrics_are_the_norms_and_their_ratios_to_the_weights(option):
    grads = jax.tree.map(lambda x: x[1], GRADS)
    _, state = step(oc.watch(stacks=STACKS, weights=option), grads, PARAMS)
    norms, weights = layer_norms(GRADS, 1), layer_norms(GRADS, 0)
    expected = {"norm": np.linalg.norm([*norms.values()]), "nonfinite_steps": 0}
    expected |= {f"leaf_norm/{path}": norms[path] for path in norms}
    expected |= {f"ratio/{path}": norms[path] / weights[path] for path in norms}
    if option == "norms":
        expected |= {f"weight_norm/{path}": weights[path] for path in norms}
    assert figures(state) == pytest.approx(expected, 1e-5)


def test_weights_of_zero_give_no_nan():
    tx, zeros = oc.watch(weights=True), {"a": array(0), "b": array(0)}
    metrics = figures(step(tx, {"a": array(0), "b": array(1)}, zeros)[1])
    assert metrics["ratio/a"] == 0
    assert metrics["ratio/b"] == np.inf
    with pytest.raises(ValueError, match="`params` is None"):
        tx.update(zeros, tx.init(zeros))


def test_absent_masked_sparse_and_integer_leaves_shift_no_other():
    params = dict.fromkeys(["absent", "masked", "sparse", "z"], jnp.ones(3))
    params["count"] = jnp.int32(1)
    twice = BCOO((array(1, 2, 4), jnp.array([[0], [0], [2]])), shape=(3,))
    grads = params | {"absent": None, "sparse": twice, "z": array(0, np.inf, 0)}
    grads["count"] = np.zeros((), jax.dtypes.float0)
    updates, state = step(oc.watch(mask=oc.select(exclude="masked")), grads, params)
    assert_same_bits(updates["sparse"], twice)
    assert updates["absent"] is None
    (incident,) = oc.report(state).incidents
    found = [layer[:2] for layer in incident.layers]
    assert found == [("z", np.inf), ("sparse", 5), ("absent", 0)]


def test_last_in_a_chain_it_watches_the_updates():
    tx = optax.chain(oc.watch(), optax.sgd(0.1), oc.watch(name="updates"))
    _, state = step(tx, array(3, 4))
    assert oc.report(state, "watch").quantile(1) == pytest.approx(5, 0.05)
    assert oc.report(state, "updates").quantile(1) == pytest.approx(0.5, 0.05)


def test_a_norm_beyond_its_dtype_is_still_finite():
    report = oc.report(step(oc.watch(), array(3e38, 3e38))[1])
    assert (report.nonfinite_steps, report.incidents) == (0, [])
    assert report.quantile(1) == pytest.approx(np.finfo(np.float32).max, 0.05)


def test_float64_has_its_whole_range():
    with jax.enable_x64():
        tx, norms = oc.watch(), np.r_[np.full(40, 1e-130), 1e-120, 1.7e308]
        state, _ = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(0.0), norms)
    report = oc.report(state)
    (incident,) = report.incidents
    assert incident[:4] == pytest.approx((40, 2, 1e-120, 1e-130), rel=1e-6, abs=0)
    assert report.quantile(1) == pytest.approx(1.7e308, 0.05)
    assert "e+308" in str(report)


def test_two_leaves_of_one_name_are_refused():
    with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
        oc.watch().init({"a": {"b": 1.0}, "a/b": 1.0})


def test_a_step_has_no_sort_branch_or_call_to_the_host():
    tx = oc.watch(stacks=STACKS, loss_name="value")
    state = tx.init(PARAMS)
    history = jax.tree.leaves(state.history)
    program = jax.jit(tx.update).lower(PARAMS, state, value=1.0).as_text()
    assert all("x".join(map(str, x.shape)) in program for x in history)
    assert not any(word in program for word in (".sort", ".while", "callback"))


@pytest.mark.parametrize(
    "options",
    [
        {"window": 0},
        {"keep": 0},
        {"keep": 1.5},
        {"weights": "yes"},
        {"name": ""},
        {"loss_name": True},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        oc.watch(**options)
