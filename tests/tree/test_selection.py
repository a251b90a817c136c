"""Which leaves are clipped, and in which units."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests import reference
from tests.helpers import CLIPPERS, array, assert_close, clipped, each, figures, step

PARAMS = {
    "blocks": [{"kernel": 1.0}, {"kernel": 1.0}],
    "head": {"bias": 1.0, "kernel": 1.0},
    "overhead": {"kernel": 1.0},
}
B0, B1, BIAS, HEAD, OVER = range(5)


def chosen(tree):
    return [i for i, flag in enumerate(jax.tree.leaves(tree)) if flag]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("head", [BIAS, HEAD]),
        ("head/kernel", [HEAD]),
        ("*head", [BIAS, HEAD, OVER]),
        ("/*/kernel", [HEAD, OVER]),
        ("blocks/*/kernel", [B0, B1]),
        ("blocks/**/kernel", [B0, B1]),
        ("/head/**/bias", [BIAS]),
        ("b**l", [B0, B1]),
        ("1", [B1]),
        (["bias", "blocks/0"], [B0, BIAS]),
        (re.compile(r"^(over)?head/k"), [HEAD, OVER]),
        (lambda keys, leaf: keys[:2] == ("blocks", 1), [B1]),
    ],
)
def test_patterns(pattern, expected):
    assert chosen(oc.select(pattern)(PARAMS)) == expected
    assert chosen(oc.select(exclude=pattern)(PARAMS)) == sorted(
        {*range(5)} - {*expected}
    )


@pytest.mark.parametrize(
    "pattern", ["hea", "/kernel", "blocks/kernel", "h.ad", "", "/"]
)
def test_a_pattern_matches_whole_components_only(pattern):
    with pytest.raises(ValueError, match="matches no leaf"):
        oc.select(pattern)(PARAMS)


def test_a_typing_error_gets_a_suggestion():
    with pytest.raises(ValueError, match=r"'haed' in `mask`.*paths are 'head/bias'"):
        oc.clip_by_global_norm(1.0, mask="haed").init(PARAMS)


@pytest.mark.parametrize(
    "mask",
    [
        "head",
        ["head/bias", re.compile("^head/k")],
        oc.select(exclude=["blocks", "overhead"]),
        {"blocks": False, "head": True, "overhead": {"kernel": np.False_}},
        lambda tree: {key: key == "head" for key in tree},
    ],
)
def test_every_form_of_mask(mask):
    result, _ = oc.clip(0.5, mask=mask).update(PARAMS, None)
    assert chosen(jax.tree.map(lambda x: x == 0.5, result)) == [BIAS, HEAD]


@pytest.mark.parametrize(
    ("mask", "kind", "message"),
    [
        ({"head": True}, ValueError, "nothing for the leaf at 'blocks/0/kernel'"),
        (dict.fromkeys([*PARAMS, "tail"], True), ValueError, "entry at 'tail'"),
        ({"head": 1}, TypeError, "got 1 at 'head'"),
        (lambda tree: tree, TypeError, "got 1.0 at 'blocks/0/kernel'"),
        (lambda keys, leaf: True, TypeError, "goes inside `select`"),
    ],
)
def test_a_bad_mask(mask, kind, message):
    with pytest.raises(kind, match=message):
        oc.clip(1.0, mask=mask).init(PARAMS)


@each(CLIPPERS, quick=["clip", "global"])
def test_other_leaves_are_untouched_and_outside_the_norm(case):
    grads = {"train": array(0.5), "frozen": array(np.nan), "label": "text"}
    params = grads | {"train": array(10)}
    tx = case.build(mask="train", stats=True)
    result, state = tx.update(grads, tx.init(params), params)
    assert result["frozen"] is grads["frozen"]
    assert result["label"] == "text"
    assert result["train"] == 0.5
    assert figures(state)["norm"] == 0.5


def test_a_masked_node_may_hide_the_match():
    inner = oc.clip(0.5, mask=["head/bias", "blocks/0"])
    tx = optax.masked(inner, {"blocks": False, "head": True, "overhead": True})
    assert chosen(jax.tree.map(lambda x: x == 0.5, step(tx, PARAMS)[0])) == [BIAS]


def test_global_and_per_leaf_groups():
    grads = {"a": array(3), "b": array(4)}
    assert_close(clipped(oc.clip_by_global_norm(1.0), grads), [[0.6], [0.8]])
    assert_close(clipped(oc.clip_by_leaf_norm(1.0), grads), [[1], [1]])


def test_output_first():
    tx = oc.adaptive_grad_clip(0.01, axis="output_first")
    result = clipped(tx, array([3, 4], [0.001, 0]), jnp.ones((2, 2)))
    assert_close(result, [[[0.008485, 0.011314], [0.001, 0]]], rtol=1e-4)


@pytest.mark.parametrize(
    ("axis", "reduced"),
    [
        (-1, {1: None, 2: 1, 3: 2}),
        ((0, 1), {1: None, 2: None, 3: (0, 1)}),
        ("output_last", {1: None, 2: 0, 3: (0, 1)}),
        ("output_first", {1: None, 2: 1, 3: (1, 2)}),
        ({"conv": (0, 2), "c*": 1}, {1: None, 2: 0, 3: (0, 2)}),
    ],
)
@pytest.mark.slow
def test_forms_of_axis(axis, reduced):
    # Leaves of one shape are stacked to be measured, and must not be mixed up.
    shapes = {"a": (3, 4), "bias": (4,), "conv": (2, 3, 4), "d": (3, 4), "e": (4,)}
    rng = np.random.default_rng(0)
    grads, params = (
        {k: rng.normal(size=s).astype(np.float32) for k, s in shapes.items()}
        for _ in range(2)
    )
    expected = reference.adaptive_grad_clip(
        grads.values(), params.values(), 0.5, axes=lambda x: reduced[x.ndim]
    )
    assert_close(
        clipped(oc.adaptive_grad_clip(0.5, axis=axis), grads, params), expected
    )


def test_rank_three_warns_once_at_init_about_selected_leaves():
    params = {key: np.ones((2, 3, 4), np.float32) for key in ("a", "b", "c")}
    tx = oc.adaptive_grad_clip(0.1, mask=["a", "b"])
    with pytest.warns(UserWarning, match=r"guess: 'a', 'b'\..*unit_axes") as caught:
        state = tx.init(params)
    assert len(caught) == 1
    jax.eval_shape(tx.update, params, state, params)


def test_describe():
    params = {
        "conv": jax.ShapeDtypeStruct((3, 4, 5), jnp.bfloat16),
        "dense": np.ones((4, 6), np.float32),
        "head": np.ones((6, 2), np.float32),
        "none": None,
    }
    table = oc.describe(params, mask=oc.select(exclude="head"), axis={"dense": 1})
    assert [re.split(r"\s\s+", line) for line in table.splitlines()[1:]] == [
        ["conv", "(3, 4, 5)", "bfloat16", "yes", "(0,) ?", "20"],
        ["dense", "(4, 6)", "float32", "yes", "(1,)", "4"],
        ["head", "(6, 2)", "float32", "no", "-", "-"],
    ]


def with_fp8_scales(kernel, scales):
    return {"_overwrite_with_gradient": {"scale": scales}, "params": {"w": kernel}}


@each(CLIPPERS, "clip", "global", "agc", "adagc", quick=["global"])
def test_flaxs_fp8_scales_are_no_gradient(case):
    stacks = {"stacks": {"scale": 0}} if case is CLIPPERS["adagc"] else {}
    grads = with_fp8_scales(array(4), array(64, 8))
    result, state = step(case.build(stats="leaves", **stacks), grads)
    assert_close(result, [[64, 8], *case.first_step([array(4)], [array(4)])])
    assert figures(state)["norm"] == 4
    assert len(state.clip_metrics.popitem()[1]["leaf_norm"]) == 2  # As it is stored.


@pytest.mark.slow
def test_an_fp8_scale_is_watched_only_for_nan():
    tx, one = oc.protect(optax.identity()), array(1)
    update = jax.jit(lambda g: tx.update(g, tx.init(g)))
    result, state = update(with_fp8_scales(4 * one, 64 * one))
    assert_close(result, [64, 1])
    assert {float(x) for k, x in oc.metrics(state).items() if "/norm" in k} == {4}
    result, state = update(with_fp8_scales(4 * one, np.inf * one))
    assert_close(result, [0, 0])
    assert oc.report(state).incidents[0].layers[0].path.endswith("scale")


def test_an_fp8_scale_counts_toward_an_examples_bound():
    grads = with_fp8_scales(array([3]), array([4]))
    assert jax.jit(oc.global_norm)(grads) == 3
    clip = jax.jit(lambda g: oc.per_example_global_norm_clip(g, 1.0)[0])
    assert_close(clip(grads), [0.8, 0.6])
