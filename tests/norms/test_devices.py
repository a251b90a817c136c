"""The single-device answer under every way of splitting a tree."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_clip as oc
from tests import reference
from tests.helpers import (
    CLIPPERS,
    DISTINCT,
    EVERYTHING,
    PROTECTED,
    TRANSFORMATIONS,
    VARIANTS,
    array,
    assert_close,
    each,
    figures,
    slow,
    step,
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
LAYOUT = {
    "both": ((4, 4), P("data", "model")),
    "columns": ((2, 4), P(None, "model")),
    "conv": ((2, 2, 3, 4), P("stage")),
    "replica": ((4, 4), P()),
    "rows": ((4, 2), P(("data", "stage"))),  # Each shard looks like a vector.
    "scalar": ((), P()),
    "vector": ((8,), P("data")),
}
SPECS = {key: spec for key, (_, spec) in LAYOUT.items()}
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\("


def make_mesh(kind=AUTO):
    return jax.make_mesh((2, 2, 2), ("data", "model", "stage"), (kind,) * 3)


def line(count):
    return jax.make_mesh((count,), ("d",), (AUTO,), devices=jax.devices()[:count])


def make_tree(seed):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(size=s).astype(np.float32) for k, (s, _) in LAYOUT.items()}


GRADS, PARAMS = make_tree(0), make_tree(1)


def spoiled(value):
    grads = jax.tree.map(np.copy, GRADS)
    grads["both"][-1, -2:] = value
    return grads


def place(tree, mesh, specs=SPECS):
    return jax.device_put(tree, jax.tree.map(lambda s: NamedSharding(mesh, s), specs))


def first_update(tx):
    """The update, and the state without a running mean, which alone would be split."""

    def update(grads, params):
        updates, state = tx.update(grads, tx.init(params), params)
        if state and isinstance(state[-1], optax.MultiStepsState):
            state = *state[:-1], state[-1]._replace(acc_grads=None)
        return updates, state

    return update


def mapped(tx, mesh, specs=SPECS, **options):
    out_specs = (specs, P())
    return jax.jit(
        jax.shard_map(
            first_update(tx),
            mesh=mesh,
            in_specs=(specs,) * 2,
            out_specs=out_specs,
            **options,
        )
    )


def collectives(compiled):
    return re.findall(COLLECTIVE, compiled.as_text().replace("-start(", "("))


def assert_unsplit(case, run):
    """Checks values and metrics, also when one shard alone overflows or holds NaN."""
    for grads in (GRADS, spoiled(1e30)):
        result, state = run(grads)
        leaves = jax.tree.leaves(grads)
        want = case.first_step(leaves, jax.tree.leaves(PARAMS))
        assert_close(result, want)
        ord = getattr(case.build, "keywords", {}).get("ord", 2)
        norms = {"norm": leaves, "clipped_norm": want}
        for key, value in figures(state).items():
            if key in norms:
                assert value == pytest.approx(
                    reference.global_norm(norms[key], ord), 1e-5
                )
    result, state = run(spoiled(np.nan))
    counts = figures(state)
    assert counts.get("skipped_steps", counts.get("nonfinite_steps")) == 1
    for leaf in jax.tree.leaves(state):
        copies = [np.asarray(shard.data) for shard in leaf.addressable_shards]
        np.testing.assert_array_equal(copies, [copies[0]] * len(copies))


@each(DISTINCT, quick=["global", "agc", "skip_warm"])
def test_shard_map(case):
    run = mapped(case.build(specs=SPECS, stats=True), make_mesh())
    assert_unsplit(case, lambda grads: run(grads, PARAMS))


@each(EVERYTHING, "global", "agc", "columns_inf", "accumulate", quick=["global"])
def test_shard_map_without_check_vma(case):
    run = mapped(case.build(specs=SPECS), make_mesh(), check_vma=False)
    assert_unsplit(case, lambda grads: run(grads, PARAMS))


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@each(TRANSFORMATIONS, "agc", "accumulate")
@pytest.mark.slow
def test_partly_manual_mesh(case, kind):
    if kind is EXPLICIT and jax.__version_info__ < (0, 10):
        pytest.skip("this JAX cannot split a dimension over Manual and Explicit axes")
    mesh = make_mesh(kind)
    manual = dict.fromkeys(SPECS, P()) | {
        k: P("data") for k in ("both", "rows", "vector")
    }
    run = mapped(case.build(specs=SPECS), mesh, manual, axis_names={"data"})
    with jax.set_mesh(mesh):
        assert_unsplit(case, lambda grads: run(place(grads, mesh), place(PARAMS, mesh)))


def check_jit(case, kind):
    mesh = make_mesh(kind)
    params = place(PARAMS, mesh)
    update = jax.jit(first_update(case.build(specs=SPECS, stats=True)))
    compiled = update.lower(params, params).compile()
    assert_unsplit(case, lambda grads: compiled(place(grads, mesh), params))
    assert set(collectives(compiled)) == {"all-reduce"}
    for key, leaf in compiled(params, params)[0].items():
        assert leaf.sharding.is_equivalent_to(params[key].sharding, leaf.ndim)


@each(
    DISTINCT,
    *(name for name in DISTINCT if name not in VARIANTS),
    "columns_3",
    quick=["global", "agc"],
)
def test_jit_with_explicit_sharding(case):
    check_jit(case, EXPLICIT)


@each(
    EVERYTHING,
    "global",
    "global_inf",
    "rms",
    "agc",
    "adagc_warm",
    "accumulate",
    quick=["global", "agc"],
)
def test_jit_with_auto_sharding(case):
    check_jit(case, AUTO)


@pytest.mark.parametrize("how", ["shard_map", AUTO, EXPLICIT])
@each(CLIPPERS, "agc")
@pytest.mark.slow
def test_a_large_leaf_of_short_units_beside_a_small_one(case, how):
    rng = np.random.default_rng(0)
    shapes, specs = [(4, 2**19), (4, 4)], [P("data", "model")] * 2
    grads, params = (
        [rng.normal(size=shape).astype(np.float32) for shape in shapes]
        for _ in range(2)
    )
    grads[0][-1, -1] = 1e30
    tx = case.build(specs=specs)
    mesh = make_mesh(AUTO if how == "shard_map" else how)
    run = mapped(tx, mesh, specs) if how == "shard_map" else jax.jit(first_update(tx))
    result, _ = run(place(grads, mesh, specs), place(params, mesh, specs))
    assert_close(result, case.first_step(grads, params))


@each(TRANSFORMATIONS, *PROTECTED, quick=["accumulate"])
def test_a_fresh_state_need_not_be_on_the_gradients_mesh(case):
    mesh, tx = jax.make_mesh((2,), ("d",), (EXPLICIT,)), case.build()
    grads = place(array(3, 4), mesh, P("d"))
    result, _ = jax.jit(tx.update)(grads, tx.init(grads))
    assert_close(result, [[0.6, 0.8]])


def test_agc_keeps_the_gradients_sharding_when_the_weights_have_another():
    mesh = make_mesh(EXPLICIT)
    grads = place(GRADS["both"], mesh, P())
    weights = place(PARAMS["both"], mesh, P("data", "model"))
    result, _ = step(oc.adaptive_grad_clip(0.5), grads, weights)
    assert result.sharding.is_fully_replicated
    assert_close(result, reference.adaptive_grad_clip([grads], [weights], 0.5))


@each(EVERYTHING, "global", "rms", "agc", *PROTECTED, quick=["global", "agc"])
def test_pmap(case):
    grads, params = ([t["rows"], t["replica"]] for t in (GRADS, PARAMS))
    update = first_update(case.build(specs=[P("d"), P()]))
    shards = ([t[0].reshape(4, 1, 2), t[1]] for t in (grads, params))
    result, state = jax.pmap(update, "d", in_axes=([0, None],) * 2)(*shards)
    rows, replica = case.first_step(grads, params)
    assert_close(result, [rows, np.stack([replica] * 4)])
    assert figures(state)["norm"] == pytest.approx([reference.global_norm(grads)] * 4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_drawn_meshes_specs_shapes_and_dtypes(seed):
    rng = np.random.default_rng(seed)
    sizes = [(8,), (3,), (2, 3), (4, 2), (1, 2, 4), (2, 2, 2)][rng.integers(6)]
    axes = dict(zip("abc", sizes, strict=False))
    mesh = jax.make_mesh(sizes, tuple(axes), (AUTO,) * len(sizes))
    grads, params, specs = [], [], []
    for rank in rng.choice([0, 1, 2, 2, 4], 4):
        homes = {
            axis: rng.integers(-1, rank)
            for axis in rng.permutation(list(axes)).tolist()
        }
        entries = [tuple(a for a in homes if homes[a] == dim) for dim in range(rank)]
        shape = [
            rng.integers(1, 3) * int(np.prod([axes[a] for a in e])) for e in entries
        ]
        dtype = [np.float32, np.float16, jnp.bfloat16][rng.integers(3)]
        grads.append(rng.normal(0, 100, shape).astype(dtype))
        params.append(rng.normal(size=shape).astype(np.float32))
        specs.append(P(*(entry or None for entry in entries)))
    names = ["global", "global_1", "leaf", "rms", "agc", "rows", "columns_3", "adagc"]
    case = EVERYTHING[names[seed % len(names)]]
    run = mapped(case.build(specs=specs), mesh, specs, check_vma=bool(rng.integers(2)))
    assert_close(run(grads, params)[0], case.first_step(grads, params))


def test_a_replica_counts_once():
    specs = [P("d"), P()]

    @jax.jit
    @jax.shard_map(mesh=line(2), in_specs=(specs,), out_specs=(specs, P(), P()))
    def measure(grads):
        return *oc.clip_grad_norm(grads, 6.5, specs=specs), oc.global_norm(
            grads, specs=specs
        )

    assert_close(measure([array(3, 4), array(12)]), [[1.5, 2], [6], 13, 13])


def test_unitwise_norm_of_a_shard():
    spec = P("data", "model")
    norm = jax.shard_map(
        lambda x: oc.unitwise_norm(x, specs=spec),
        mesh=make_mesh(),
        in_specs=spec,
        out_specs=spec,
    )
    expected = np.tile(reference.norm(GRADS["both"], axis=0), (4, 1))
    assert_close(jax.jit(norm)(GRADS["both"]), [expected])


@pytest.mark.slow
def test_clipped_fraction_counts_each_unit_once():
    tx = oc.adaptive_grad_clip(1.0, specs=SPECS, stats="leaves")
    split, whole = mapped(tx, make_mesh())(GRADS, PARAMS), step(tx, GRADS, PARAMS)
    assert 0 < figures(whole[1])["clipped_fraction"] < 1
    chex.assert_trees_all_close(figures(split[1]), figures(whole[1]), rtol=1e-5)


@pytest.mark.xfail(
    jax.__version_info__ <= (0, 10, 0),
    reason="this JAX cannot map `where(flag, 0, 1)` over an Explicit axis",
    strict=True,
)
@each(TRANSFORMATIONS, "global", "adagc", quick=["global"])
def test_vmap_over_an_explicit_axis(case):
    rows, tx = np.array([[3, 4], [0.3, 0.4]], np.float32), case.build()
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
        update = jax.jit(jax.vmap(lambda row: tx.update(row, tx.init(row))[0]))
        assert_close(update(jax.device_put(rows, P("d"))), [[0.6, 0.8, 0.3, 0.4]])


@pytest.mark.slow
def test_derivatives_cross_shards():
    def gradient(update):
        return jax.jit(jax.grad(lambda g: update(g, PARAMS)[0]["vector"].sum()))(GRADS)

    tx = oc.clip_by_global_norm(1.0, specs=SPECS)
    assert_close(gradient(mapped(tx, make_mesh())), gradient(first_update(tx)), 1e-5)


def test_each_device_may_clip_its_own_gradient():
    tx, specs = oc.clip_by_leaf_norm(1.0, specs=P(), stats=False), [P("d"), P()]
    result, _ = mapped(tx, line(2), specs)(*[[array(10, -0.5), array(2)]] * 2)
    assert_close(result, [[1, -0.5], [1]])


@pytest.mark.parametrize("specs", [P("d"), *slow(P(), None)])
def test_all_devices_skip_together(specs):
    tx = oc.skip_bad_steps(optax.sgd(1.0), specs=specs)
    update = jax.pmap(lambda g, loss: tx.update(g, tx.init(g), value=loss)[0], "d")
    good, bad = np.float32([[1, 1, 1, 1], [1, 1, np.nan, 1]])
    np.testing.assert_array_equal(update(good[:, None], good), -np.ones((4, 1)))
    np.testing.assert_array_equal(update(bad[:, None], good), np.zeros((4, 1)))
    np.testing.assert_array_equal(update(good[:, None], bad), np.zeros((4, 1)))


@pytest.mark.parametrize("kind", [AUTO, *slow(EXPLICIT)])
def test_all_devices_raise_on_a_partly_manual_mesh(kind):
    mesh, spec = make_mesh(kind), P("data")
    tx = oc.clip_by_global_norm(1.0, nonfinite="raise", specs=spec)
    run = mapped(tx, mesh, spec, axis_names={"data"})
    good, bad = (
        place(x["both"], mesh, SPECS["both"]) for x in (GRADS, spoiled(np.nan))
    )
    with jax.set_mesh(mesh):
        if jax.__version_info__ < (0, 10, 2):
            with pytest.raises(NotImplementedError, match="some axes of a mesh needs"):
                run(good, good)
            return
        with pytest.raises(RuntimeError, match="non-finite"):
            jax.block_until_ready(run(bad, good))
        run.clear_cache()
        assert_close(run(good, good)[0], reference.clip_by_global_norm([good], 1.0))


@pytest.mark.parametrize("how", ["shard_map", *slow(AUTO), EXPLICIT])
def test_all_devices_raise_together(how):
    tx = oc.clip_by_global_norm(1.0, nonfinite="raise", specs=SPECS)
    mesh = make_mesh(AUTO if how == "shard_map" else how)
    run = mapped(tx, mesh) if how == "shard_map" else jax.jit(first_update(tx))
    with pytest.raises(RuntimeError, match="gradient at 'both' is non-finite"):
        jax.block_until_ready(run(place(spoiled(np.nan), mesh), PARAMS))
    run.clear_cache()  # Or JAX keeps the failed call's token, and reports it at exit.
    result, _ = run(place(GRADS, mesh), PARAMS)
    assert_close(result, reference.clip_by_global_norm(jax.tree.leaves(GRADS), 1.0))


@pytest.mark.slow
def test_all_devices_raise_though_the_arguments_show_no_mesh():
    tx, mesh = oc.clip_by_global_norm(1.0, nonfinite="raise"), make_mesh()
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), SPECS)
    run = jax.jit(first_update(tx), in_shardings=(shardings,) * 2)
    with pytest.raises(RuntimeError, match="gradient at 'both' is non-finite"):
        jax.block_until_ready(run(spoiled(np.nan), PARAMS))
    run.clear_cache()
    expected = reference.clip_by_global_norm(jax.tree.leaves(GRADS), 1.0)
    assert_close(run(GRADS, PARAMS)[0], expected)


@pytest.mark.parametrize("how", ["shard_map", AUTO, EXPLICIT])
@pytest.mark.slow
def test_large_sharded_units_under_a_guard(how, backend):
    rng, specs = np.random.default_rng(0), [P("data", "model"), P(None, "model"), P()]
    grads, params = (
        [rng.normal(0, size, (256, 128)).astype(np.float32) for _ in specs]
        for size in (1, 2)
    )
    grads[0][-1, -1] = 1e30
    tx = oc.skip_bad_steps(CLIPPERS["agc"].build(specs=specs), specs=specs)
    mesh = make_mesh(AUTO if how == "shard_map" else how)
    run = mapped(tx, mesh, specs) if how == "shard_map" else jax.jit(first_update(tx))
    result, _ = run(place(grads, mesh, specs), place(params, mesh, specs))
    assert_close(result, CLIPPERS["agc"].first_step(grads, params))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (None, "'both' varies over the manual axis 'data'.*`specs`.*pmean"),
        (SPECS | {"vector": P()}, "'vector'.*varies over 'data', which splits other"),
        (
            SPECS | {"replica": P("data")},
            "'replica'.*same on every device along 'data'",
        ),
        (SPECS | {"vector": P("date")}, "'vector'.*no axis 'date'"),
        (SPECS | {"scalar": P("data")}, "'scalar'.*rank is only 0"),
        (SPECS | {"both": P("data", "data")}, "'both'.*names an axis twice"),
        ({"both": SPECS["both"]}, "nothing for the leaf at 'columns'"),
    ],
)
def test_wrong_specs_name_the_leaf(specs, message):
    with pytest.raises(ValueError, match=message):
        mapped(oc.clip_by_global_norm(1.0, specs=specs), make_mesh()).trace(
            GRADS, PARAMS
        )


def test_element_clippers_need_specs_only_for_figures():
    mapped(oc.clip(1.0), make_mesh()).trace(GRADS, PARAMS)
    with pytest.raises(ValueError, match="varies over"):
        mapped(oc.clip(1.0, stats=True), make_mesh()).trace(GRADS, PARAMS)


class TestCollectives:
    def test_a_global_clip_is_one_all_reduce_of_two_scalars(self):
        run = mapped(oc.clip_by_global_norm(1.0, specs=SPECS), make_mesh())
        compiled = run.lower(GRADS, PARAMS).compile()
        assert collectives(compiled) == ["all-reduce"]
        assert re.search(r"= f32\[2\]\S* all-reduce", compiled.as_text())

    def test_nothing_split_needs_none(self):
        run = mapped(oc.clip_by_global_norm(1.0, specs=P()), make_mesh(), P())
        assert collectives(run.lower(GRADS, PARAMS).compile()) == []

    @each(TRANSFORMATIONS | VARIANTS, quick=["global", "agc"])
    def test_their_number_does_not_grow_with_the_leaves(self, case):
        # Counted before XLA merges any, so that it holds on every backend.
        def count(copies):
            specs, tree = [SPECS] * copies, [GRADS] * copies
            run = mapped(case.build(specs=specs, stats=True), make_mesh(), specs)
            return run.lower(tree, tree).as_text().count("stablehlo.all_reduce")

        assert count(1) == count(2) > 0

    @pytest.mark.parametrize("kind", [AUTO, *slow(EXPLICIT)])
    def test_jit_needs_no_more_than_optax(self, kind):
        grads = place(GRADS, make_mesh(kind))
        ours, theirs = (
            jax.jit(first_update(m.clip_by_global_norm(1.0)))
            .lower(grads, grads)
            .compile()
            for m in (oc, optax)
        )
        assert 0 < len(collectives(ours)) <= len(collectives(theirs))

    @pytest.mark.parametrize("manual", [False, True])
    @pytest.mark.slow
    def test_compiled_agc_needs_no_more_for_more_leaves(self, manual):
        def count(copies):
            mesh, specs = (
                make_mesh(),
                [{k: SPECS[k] for k in ("both", "rows")}] * copies,
            )
            tree = place([{k: GRADS[k] for k in specs[0]}] * copies, mesh, specs)
            tx = oc.adaptive_grad_clip(0.1, specs=specs)
            run = mapped(tx, mesh, specs) if manual else jax.jit(first_update(tx))
            return len(collectives(run.lower(tree, tree).compile()))

        assert count(3) <= count(1)
