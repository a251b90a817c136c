"""Lowering for accelerators, and running on one where there is one."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.helpers import (
    TRANSFORMATIONS,
    assert_close,
    each,
    figures,
    random_tree,
    step,
)

GRADS, PARAMS = random_tree(0), random_tree(1)
# A `case` on a computed flag. The choice of platform is a `case` on a constant.
BRANCH = re.compile(r'tensor<i1>\) -> tensor<i32>\n.*"stablehlo.case"')

for state_type in (optax.EmptyState, optax.MultiStepsState):
    with contextlib.suppress(ValueError):  # A later Optax may register them itself.
        jax.export.register_namedtuple_serialization(
            state_type, serialized_name=state_type.__name__
        )


def expected(case, grads):
    return case.first_step(jax.tree.leaves(grads), jax.tree.leaves(PARAMS))


@each(TRANSFORMATIONS, quick=["global", "skip"])
def test_exports_for_every_platform_and_runs_after_serialising(case):
    tx = case.build(stats=True)
    state = tx.init(PARAMS)
    export = jax.export.export(jax.jit(tx.update), platforms=["cpu", "cuda", "tpu"])
    revived = jax.export.deserialize(export(GRADS, state, PARAMS).serialize())
    result, state = revived.call(GRADS, state, PARAMS)
    assert_close(result, expected(case, GRADS))
    assert figures(state)["norm"] > 0


@each(TRANSFORMATIONS, quick=["global"])
def test_accelerators_get_no_branch(case):
    tx = case.build(stats=True)
    tree = PARAMS | {"large": jax.ShapeDtypeStruct((512, 512), jnp.float32)}
    traced = jax.jit(tx.update).trace(tree, jax.eval_shape(tx.init, tree), tree)
    assert not BRANCH.search(traced.lower(lowering_platforms=("cuda",)).as_text())
    if case is TRANSFORMATIONS["global"]:
        assert BRANCH.search(traced.lower(lowering_platforms=("cpu",)).as_text())


@each(TRANSFORMATIONS, quick=["global", "agc"])
def test_a_tpu_gets_large_leaves_in_their_shape_and_behind_no_barrier(case):
    # There, a barrier costs a second read of the leaf, and flattening costs a copy.
    tree = {"kernel": jax.ShapeDtypeStruct((1200, 1000), jnp.float32)}
    tx = case.build(stats=True)
    traced = jax.jit(tx.update).trace(tree, jax.eval_shape(tx.init, tree), tree)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "1200x1000x" in text
    assert "1200000x" not in text
    assert not re.search("optimization_barrier.*1200x1000x", text)


@pytest.mark.slow
@each(TRANSFORMATIONS, "global", "agc")
def test_each_platforms_code_gives_the_same_result_on_a_cpu(case, backend):
    tx, params = case.build(), [PARAMS] * 2
    update = jax.jit(lambda g, p: tx.update(g, tx.init(p), p)[0])
    for scale in (2, 2e30):
        twins = [GRADS, {key: scale * np.asarray(g) for key, g in GRADS.items()}]
        want = case.first_step(*map(jax.tree.leaves, (twins, params)))
        assert_close(update(twins, params), want)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or TPU")
@pytest.mark.usefixtures("full_compiler")
@each(TRANSFORMATIONS)
def test_on_an_accelerator(case):
    for scale in (1e-3, 1, 3e37):
        grads = jax.tree.map(lambda g, scale=scale: g * scale, GRADS)
        result, _ = step(case.build(), grads, PARAMS)
        assert {d.platform for d in result["dense"].devices()} != {"cpu"}
        assert_close(result, expected(case, grads))
