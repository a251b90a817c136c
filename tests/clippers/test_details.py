"""`stats="details"` against float64 NumPy, on one device and on several."""

import functools

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import optax_clip as oc
from optax_clip._state import HARD_CUT, LayerTrace
from tests.helpers import each

STEPS, CLIPPING, EPS = 12, 0.1, 1e-3
# Each leaf's shape, its stack's axis, and its spec.
LEAVES = {
    "blocks/bias": ((4, 6), 0, P("x")),
    "blocks/down": ((6, 4, 8), 1, P("y", None, "x")),
    "blocks/up": ((4, 6, 2), 0, P("x", None, "y")),
    "gain": ((), None, P()),
    "head/bias": ((4,), None, P("y")),
    "head/kernel": ((6, 4), None, P()),
    "stem/kernel": ((64, 68), None, P(None, ("x", "y"))),
}
SPECS = {path: spec for path, (*_, spec) in LEAVES.items()}
OPTIONS = {
    "stacks": {path: axis for path, (_, axis, _) in LEAVES.items()},
    "mask": oc.select(exclude="head/kernel"),
    "stats": "details",
}


def _arrays():
    """Units of very different sizes, so that some are clipped and some are floored."""
    rng = np.random.default_rng(0)

    def draw(shape, size):
        steps = (STEPS,) + (1,) * len(shape[:-1]) + shape[-1:]
        values = rng.normal(size=(STEPS, *shape)) * rng.lognormal(size, 3, steps)
        return values.astype(np.float32)

    return [{k: draw(x[0], size) for k, x in LEAVES.items()} for size in (-6, -5)]


GRADS, PARAMS = _arrays()
FIRST = {path: x[0] for path, x in PARAMS.items()}


def layers(tree):
    """Each selected layer, as float64 with the steps first and its units last."""
    found = {}
    for path, (_, axis, _) in LEAVES.items():
        x = tree[path].astype(float)
        if axis is not None:
            found |= {f"{path}[{i}]": x.take(i, axis + 1) for i in range(4)}
        elif path != "head/kernel":
            found[path] = x
    return {k: x if x.ndim == 3 else x.reshape(STEPS, -1, 1) for k, x in found.items()}


def units():
    """For each layer, its units' norms before and after AGC, and if it floors them."""
    for (name, grad), weight in zip(
        layers(GRADS).items(), layers(PARAMS).values(), strict=True
    ):
        before, weights = (np.linalg.norm(x, axis=1) for x in (grad, weight))
        after = np.minimum(before, CLIPPING * np.maximum(weights, EPS))
        yield name, np.stack([before, after, weights < EPS])


def figures(name, rows):
    before, after = np.linalg.norm(rows[:2], axis=-1)
    return {
        f"leaf_norm/{name}": before,
        f"leaf_scale/{name}": after / before,
        f"leaf_clipped_fraction/{name}": (rows[1] < rows[0]).mean(axis=-1),
    }


def tables(state, depth=None):
    found = jax.jit(oc.metrics, static_argnums=1)(state, depth).items()
    return {k.split("/", 1)[1]: x for k, x in found if k.count("/") > 1}


def assert_matches(state):
    """The metrics of the last step, and the averages over all steps."""
    expected, traces = {}, state.clip_metrics["adaptive_grad_clip"]["_trace"]
    for name, rows in units():
        expected |= {key: x[-1] for key, x in figures(name, rows).items()}
        path, _, index = name.rstrip("]").partition("[")
        scales = figures(name, rows)[f"leaf_scale/{name}"]
        trace = LayerTrace(
            units=rows.shape[-1],
            steps=STEPS,
            log_scale=np.log(scales).mean(),
            cut=np.mean(scales < HARD_CUT),
            floored=rows[2].mean(),
        )
        got = np.asarray(traces[path])[int(index) if index else ...]
        np.testing.assert_allclose(got, trace, 1e-5, 1e-6, err_msg=name)
    assert not np.any(traces["head/kernel"])
    assert jax.device_get(tables(state)) == pytest.approx(expected, 1e-5, abs=0)


def scan(tx, state, grads, params):
    def step(state, inputs):
        return tx.update(inputs[0], state, inputs[1])[1], None

    return jax.lax.scan(step, state, (grads, params))[0]


def agc(**options):
    return oc.adaptive_grad_clip(CLIPPING, EPS, **(OPTIONS | options))


@functools.cache
def final_state():
    return jax.jit(lambda *x: scan(agc(), agc().init(FIRST), *x))(GRADS, PARAMS)


def test_each_layer():
    assert_matches(final_state())


@pytest.mark.slow
def test_a_block_weighs_its_layers_by_their_norms_and_units():
    blocks, expected = {}, {}
    for name, rows in units():
        index = name[name.index("[") :] if "[" in name else ""
        blocks.setdefault(name.split("/")[0] + index, []).append(rows[:, -1])
    for name, members in blocks.items():
        expected |= figures(name, np.concatenate(members, axis=-1))
    assert jax.device_get(tables(final_state(), 1)) == pytest.approx(expected, 1e-5, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "shard_map"])
def test_sharded_units(kind):
    is_manual = kind == "shard_map"
    mesh = jax.make_mesh(
        (2, 2), ("x", "y"), (AxisType.Auto if is_manual else kind,) * 2
    )
    specs = {path: P(None, *spec) for path, spec in SPECS.items()}
    run = functools.partial(scan, agc(specs=SPECS if is_manual else None))
    if is_manual:
        run = jax.shard_map(run, mesh=mesh, in_specs=(P(), specs, specs), out_specs=P())
    shardings = {path: NamedSharding(mesh, spec) for path, spec in specs.items()}
    inputs = [jax.device_put(tree, shardings) for tree in (GRADS, PARAMS)]
    with jax.set_mesh(mesh):
        assert_matches(jax.jit(run)(jax.jit(agc().init)(FIRST), *inputs))


@pytest.mark.slow
def test_pmap_with_split_units():
    def halves(tree):
        split = {"stem/kernel": np.stack(np.split(tree["stem/kernel"], 2, axis=-1))}
        return {path: np.stack([x, x]) for path, x in tree.items()} | split

    tx = agc(specs=dict.fromkeys(LEAVES, P()) | {"stem/kernel": P(None, "devices")})
    run = jax.pmap(lambda *x: scan(tx, agc().init(FIRST), *x), "devices")
    state = jax.device_get(run(halves(GRADS), halves(PARAMS)))
    assert_matches(jax.tree.map(lambda x: x[1], state))
    for key, value in tables(final_state(), 1).items():
        np.testing.assert_allclose(tables(state, 1)[key], [value] * 2, 1e-5)


OTHERS = {
    "leaf": (functools.partial(oc.clip_by_leaf_norm, 0.01, ord=1), 1),
    "slices": (functools.partial(oc.clip_by_leaf_norm, 0.01, axis="output_last"), 2),
    "rms": (functools.partial(oc.clip_by_block_rms, 0.01), 2),
    "adagc": (functools.partial(oc.adagc, max_norm=0.01), 2),
    "rule": (
        functools.partial(oc.clip_by_rule, lambda n, h: (0.01, h), per_leaf=True),
        2,
    ),
}


@each(OTHERS, quick=[])
def test_other_clippers_of_leaves(case):
    build, ord = case
    tx = build(**OPTIONS)
    clipped, state = jax.jit(jax.vmap(lambda x: tx.update(x, tx.init(x))))(GRADS)
    found, after = tables(state), layers(jax.device_get(clipped))
    for name, before in layers(GRADS).items():
        norms = [
            np.linalg.norm(x.reshape(STEPS, -1), ord, 1) for x in (after[name], before)
        ]
        np.testing.assert_allclose(found[f"leaf_scale/{name}"], np.divide(*norms), 1e-5)


def test_a_clipper_of_the_global_norm_has_no_details():
    with pytest.raises(ValueError, match="'leaves'; got 'details'"):
        oc.clip_by_global_norm(1.0, stats="details")


@pytest.mark.parametrize("nonfinite", ["propagate", "zero"])
@pytest.mark.slow
def test_averages_survive_nan_and_follow_a_change(nonfinite):
    tx = oc.adaptive_grad_clip(0.1, stats="details", nonfinite=nonfinite)
    grads = np.repeat(np.float32([100, np.nan, np.inf, 0]), [1500, 1, 1, 1000])
    state = jax.jit(lambda x: scan(tx, tx.init(0.0), x, x * 0 + 1))(grads)
    trace = LayerTrace.of(state.clip_metrics["adaptive_grad_clip"]["_trace"]["root"])
    assert trace.cut == pytest.approx(0.999**1000, 1e-3)
    assert trace.log_scale == pytest.approx(np.log(1e-3) * 0.999**1000, 1e-3)
    assert tables(state)["leaf_scale/root"] == 1


@pytest.mark.slow
def test_migrate_adds_the_details_to_a_run_under_way():
    old, new = (optax.chain(x, optax.trace(0.9)) for x in (agc(stats=True), agc()))
    saved = jax.jit(lambda *x: scan(old, old.init(FIRST), *x))(PARAMS, GRADS)
    state = oc.migrate(saved, lambda: new.init(FIRST))
    state, _ = jax.jit(functools.partial(scan, new))(state, GRADS, PARAMS)
    assert state.step == 2 * STEPS
    assert_matches(state)


def test_a_state_keeps_its_structure_under_a_wider_mask():
    state = jax.eval_shape(agc(mask="gain").init, FIRST)
    assert jax.eval_shape(agc().update, FIRST, state, FIRST)[1] == state
