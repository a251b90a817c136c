"""Costs that can be checked without a clock."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_clip as oc
from tests.helpers import CLIPPERS, each, last_norm

TREE = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(512, 512), (512,)] * 3]
TREE_BYTES = sum(4 * leaf.size for leaf in TREE)
NESTEROV = optax.sgd(0.1, momentum=0.9, nesterov=True)
fuses_well = pytest.mark.skipif(
    jax.__version_info__ < (0, 10, 2), reason="this XLA stores a second gradient"
)


def compile_step(tx, tree=TREE):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, tree)
    return jax.jit(step, donate_argnums=(0, 1)).lower(tree, state, tree).compile()


@fuses_well
@each(CLIPPERS, quick=["global", "agc"])
def test_a_step_holds_no_second_gradient_and_never_calls_the_host(case):
    compiled = compile_step(optax.chain(case.build(), NESTEROV))
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.1 * TREE_BYTES
    assert "python_cpu_callback" not in compiled.as_text()


@fuses_well
@each(CLIPPERS, "global", "agc")
def test_a_bfloat16_step_holds_no_second_gradient(case):
    tree = [leaf.update(dtype=jnp.bfloat16) for leaf in TREE]
    compiled = compile_step(optax.chain(case.build(), NESTEROV), tree)
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.1 * TREE_BYTES / 2


@pytest.mark.usefixtures("full_compiler")
def test_a_guarded_bfloat16_step_holds_no_more_than_its_new_moments():
    tree = [leaf.update(dtype=jnp.bfloat16) for leaf in TREE]
    compiled = compile_step(oc.skip_bad_steps(optax.adamw(0.1)), tree)
    if jax.__version_info__ >= (0, 12, 2):  # Earlier ones must only compile it.
        assert compiled.memory_analysis().temp_size_in_bytes <= 2.1 * TREE_BYTES / 2


ADAMW = optax.adamw(0.1)
RULE = oc.clip_by_rule(last_norm, 1.0)
RECIPES = {
    "protect": oc.protect(ADAMW),
    "accumulate": oc.protect(ADAMW, accumulate=4),
    "guard": oc.skip_bad_steps(optax.chain(oc.zclip(stats="leaves"), NESTEROV)),
    "rule": oc.skip_bad_steps(optax.chain(RULE, ADAMW)),
}


@fuses_well
@each(RECIPES, quick=["protect", "accumulate"])
def test_a_guarded_step_copies_neither_gradient_nor_state(case):
    compiled = compile_step(case)
    assert compiled.memory_analysis().temp_size_in_bytes <= 0.1 * TREE_BYTES
    assert "python_cpu_callback" not in compiled.as_text()


@fuses_well
@pytest.mark.parametrize("shape", [(512, 512), (512, 8, 64)])
def test_a_guard_around_agc_holds_no_second_gradient(shape):
    tree = [jax.ShapeDtypeStruct(shape, jnp.float32)] * 3
    tx = oc.skip_bad_steps(optax.chain(oc.adaptive_grad_clip(0.1, axis=0), NESTEROV))
    temporaries = compile_step(tx, tree).memory_analysis().temp_size_in_bytes
    assert temporaries <= 0.1 * TREE_BYTES


def reads(tx):
    """The compiler's count of bytes for the norms of `tx`, beside those of a clip."""

    def bytes_accessed(tx):
        def norms(grads, state, params):
            found = oc.metrics(tx.update(grads, state, params)[1])
            return [value for key, value in found.items() if key.endswith("/norm")]

        lowered = jax.jit(norms).lower(TREE, jax.eval_shape(tx.init, TREE), TREE)
        return lowered.compile().cost_analysis()["bytes accessed"]

    return bytes_accessed(tx) / bytes_accessed(oc.clip_by_global_norm(1.0))


def watched(clipper):
    return optax.chain(oc.watch(), oc.skip_bad_steps(clipper))


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_on_a_gpu_watched_agc_reads_gradient_and_weights_once(backend):
    assert reads(watched(oc.adaptive_grad_clip(0.1))) < 2.2


@pytest.mark.parametrize("inner", [oc.zclip(stats="leaves"), oc.clip_by_block_rms(1.0)])
@pytest.mark.slow
def test_a_gradient_is_read_once_however_many_ask(backend, inner):
    assert reads(watched(inner)) < 1.2


def test_a_guard_in_a_guard_adds_no_read():
    assert reads(watched(oc.skip_bad_steps(oc.zclip(), name="inner"))) < 1.2


def test_a_changed_gradient_is_read_again():
    assert reads(optax.chain(oc.watch(), optax.scale(3.0), oc.zclip())) > 1.8


@fuses_well
@pytest.mark.parametrize(
    "name", ["per_example_global_norm_clip", "per_example_layer_norm_clip"]
)
def test_per_example_clipping_holds_no_more_than_optaxs(name):
    grads = [jax.ShapeDtypeStruct((64, 256, 256), jnp.float32)] * 2
    ours, theirs = (
        jax.jit(getattr(library, name), static_argnums=1)
        .lower(grads, 1.0)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for library in (oc, optax)
    )
    assert ours <= theirs


def test_only_raising_calls_the_host():
    compiled = compile_step(oc.clip(1.0, nonfinite="raise"))
    assert "python_cpu_callback" in compiled.as_text()


def test_importing_imports_no_framework():
    unwanted = {"equinox", "flax", "jax.experimental.sparse"}
    code = f"import sys, optax_clip; assert not {unwanted} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("devices", [8, 24, 256])
def test_a_gpus_partial_sums_are_few_on_any_mesh(devices):
    """Auto sharding does not show whether a leaf is split or replicated."""
    mesh = jax.sharding.AbstractMesh((devices,), ("d",), (jax.sharding.AxisType.Auto,))

    def chunks(rows):
        leaf = jax.ShapeDtypeStruct((rows, 200), jnp.float32)
        with jax.sharding.use_abstract_mesh(mesh):
            text = str(jax.make_jaxpr(oc.global_norm)(leaf))
        found = re.search(r"c64\[(\d+),(\d+),200\]", text)
        return int(found[1]) * int(found[2]) if found else 0

    assert chunks(768) <= 768 / 32
    assert 0 < chunks(8192) <= 8192 / 32
