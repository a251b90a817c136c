"""One run with known faults, and what NumPy says that its report must hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_clip as oc

STEPS, SPIKE, NAN = 60, 40, 50
STACKS = {"blocks/up": 0, "blocks/down": 1}
SHAPES = {"blocks": {"down": (2, 4, 6), "up": (4, 6, 2)}, "head": (8,), "value": ()}


def _gradients():
    rng = np.random.default_rng(0)
    grads = jax.tree.map(
        lambda shape: rng.uniform(1, 2, (STEPS, *shape)).astype(np.float32),
        SHAPES,
        is_leaf=lambda x: isinstance(x, tuple),
    )
    grads["blocks"]["down"][SPIKE, :, 2] *= 1000
    grads["blocks"]["up"][NAN : NAN + 3, 3, -1, -1] = np.nan
    return grads


GRADS = _gradients()
PARAMS = jax.tree.map(lambda x: x[0], GRADS)


def layer_norms(grads, step):
    tree = jax.tree.map(lambda x: x[step].astype(float), grads)
    layers = {"head": tree["head"], "value": tree["value"]}
    for i in range(4):
        layers[f"blocks/up[{i}]"] = tree["blocks"]["up"][i]
        layers[f"blocks/down[{i}]"] = tree["blocks"]["down"][:, i]
    return {path: np.linalg.norm(x) for path, x in layers.items()}


def scan(tx, state, grads):
    """The state after all `grads`, which have the steps on their first axis."""
    return jax.lax.scan(lambda s, g: (tx.update(g, s)[1], None), state, grads)[0]


@functools.cache
def final_state():
    tx = oc.watch(stacks=STACKS)
    return jax.jit(functools.partial(scan, tx))(tx.init(PARAMS), GRADS)


def assert_reports_the_faults(report):
    norms = [layer_norms(GRADS, step) for step in range(STEPS)]
    whole = np.array([np.linalg.norm([*each.values()]) for each in norms])
    assert (report.steps, report.nonfinite_steps) == (STEPS, 3)
    assert [(x.step, x.length, x.layers[0].path) for x in report.incidents] == [
        (SPIKE, 1, "blocks/down[2]"),
        (NAN, 3, "blocks/up[3]"),
    ]
    for incident in report.incidents:
        expected = pytest.approx(norms[incident.step], rel=1e-5, nan_ok=True)
        assert {x.path: x.norm for x in incident.layers} == expected
        assert incident.norm == pytest.approx(whole[incident.step], 1e-5, nan_ok=True)
        assert incident.usual == pytest.approx(whole[:SPIKE].mean(), 0.02)
        for layer in incident.layers:
            usual = np.exp(np.mean([np.log(x[layer.path]) for x in norms[:SPIKE]]))
            assert layer.usual == pytest.approx(usual, 0.05)
    for q in (0, 0.5, 0.99, 1):
        assert report.quantile(q) == pytest.approx(np.nanquantile(whole, q), 0.05)


@functools.cache
def _replayer(count, **options):
    tx = oc.watch(stacks={"layer": 0}, **options)
    start = {"layer": np.zeros(count, np.float32)}
    return jax.jit(lambda norms: scan(tx, tx.init(start), {"layer": norms}))


def replay(norms, **options):
    """The report on layers `layer[i]` whose norms are the columns of `norms`."""
    return oc.report(_replayer(norms.shape[1], **options)(norms.astype(np.float32)))


def noise(steps=1000, layers=5, seed=0, spread=0.2):
    return np.random.default_rng(seed).lognormal(0, spread, (steps, layers))


def said(report):
    """The report's text on one line. No line of it may be too wide for a terminal."""
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= 80
    return " ".join(" ".join(lines).split())


def steady(steps, seed=0):
    """Norms of about 0.55 and losses of about 2.5."""
    rng = np.random.default_rng(seed)
    return 0.55 * rng.lognormal(0, 0.05, steps), rng.normal(2.5, 0.03, steps)


PROTECTED = oc.protect(optax.adam(0.1))
TWO_LEAVES = {"big": np.float32(0), "small": np.float32(0)}
_CHUNK = 1024


@functools.cache
def accumulating(micro_batches):
    return oc.protect(optax.adam(0.1), accumulate=micro_batches)


def old_chain(clipper=None, **guard_options):
    """What the manual recommended before `protect`."""
    inner = optax.chain(clipper or oc.clip_by_global_norm(1.0), optax.adam(0.1))
    guard = oc.skip_bad_steps(inner, num_stds=None, **guard_options)
    return optax.chain(oc.watch(), guard)


OLD_CHAIN = old_chain()


@functools.partial(jax.jit, static_argnums=0)
def _train_chunk(tx, state, count, grads, losses):
    def step(i, state):
        row, loss = jax.tree.map(lambda x: x[i], (grads, losses))
        extra = {} if loss is None else {"value": loss}
        return tx.update(row, state, jax.tree.map(jnp.ones_like, row), **extra)[1]

    return jax.lax.fori_loop(0, count, step, state)


def train(tx, norms, losses=None, state=None):
    """The state after gradients of these norms. One program serves every length.

    `norms` has the norms of `TWO_LEAVES` in its columns, or only the global one.
    """
    columns = np.outer(norms, [0.96, 0.28]) if np.ndim(norms) == 1 else norms
    inputs = dict(zip(TWO_LEAVES, columns.T, strict=True)), losses
    state = jax.jit(tx.init)(TWO_LEAVES) if state is None else state
    for start in range(0, len(norms), _CHUNK):
        chunk = jax.tree.map(
            lambda x, start=start: np.resize(np.float32(x[start:]), _CHUNK), inputs
        )
        state = _train_chunk(tx, state, min(_CHUNK, len(norms) - start), *chunk)
    return state
