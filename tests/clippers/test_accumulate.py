"""`protect(accumulate=k)` does what the bare optimizer does with each window's mean."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from optax import contrib

import optax_clip as oc
from tests.helpers import assert_same_bits, each, slow

NAN, INF = np.nan, np.inf
WEIGHTS = np.float32([[1, -2], [0.5, 3]])


def make_windows():
    """Gradients and losses, for windows of three micro-batches."""
    rng = np.random.default_rng(0)
    grads = rng.normal(1, 1, (14, 3, 2, 2)).astype(np.float32)
    losses = rng.uniform(1, 2, (14, 3)).astype(np.float32)
    for place in range(3):
        grads[place, place, 0, 0], losses[3 + place, place] = INF, NAN
    grads[6, :, 1, 1] = NAN  # Three windows in which nothing is good.
    losses[7] = -INF
    grads[8, 0, 0, 1], losses[8, 1:] = NAN, NAN
    losses[9, 1:] = 0, NAN  # Zero is a finite loss too.
    grads[10, 1:], losses[10, 2] = NAN, NAN
    grads[12, 0], grads[12, 1:] = 0, NAN  # A mean of zero is still a gradient.
    return grads, losses


GRADS, LOSSES = make_windows()


def train(tx, params, grads, losses, state=None, extra=lambda grad, loss: {}):
    """The last state, and the weights after each step. Leaves share the gradient."""

    def step(carry, given):
        (params, state), (grad, loss) = carry, given
        grad = jax.tree.map(lambda _: grad, params)
        updates, state = tx.update(grad, state, params, value=loss, **extra(grad, loss))
        params = optax.apply_updates(params, updates)
        return (params, state), params

    state = tx.init(params) if state is None else state
    (_, state), path = jax.lax.scan(step, (params, state), (grads, losses))
    return state, path


def expected(optimizer, params, **options):
    """What `train` should give, from the bare optimizer."""
    is_good = np.isfinite(GRADS).all((2, 3)) & np.isfinite(LOSSES)
    is_taken = is_good.any(1)
    means = np.where(is_good[..., None, None], GRADS, 0).mean(1)[is_taken]
    latest = np.array([x[np.isfinite(x)][-1] for x in LOSSES[is_taken]])
    bare = optax.with_extra_args_support(optimizer)
    state, path = train(bare, params, means, latest, **options)
    updates_so_far = np.cumsum(np.outer(is_taken, [0, 0, 1]))
    return state, jax.tree.map(
        lambda first, x: np.r_[[first], x][updates_so_far], params, path
    )


def assert_all_close(actual, wanted):
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(wanted), strict=True)
    for (path, x), y in pairs:
        if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            np.testing.assert_allclose(x, y, 2e-4, 1e-5, False, str(path))


def check(optimizer, params=WEIGHTS, **options):
    tx = oc.protect(optimizer, None, accumulate=3)
    grads, losses = GRADS.reshape(-1, 2, 2), LOSSES.ravel()
    (*_, window), path = train(tx, params, grads, losses, **options)
    assert (window.mini_step, window.gradient_step) == (0, len(GRADS))
    assert_all_close(
        (window.inner_opt_state[1], path), expected(optimizer, params, **options)
    )


def _with_rate(module, names):
    found = (name for name in names.split() if hasattr(module, name))
    return {name: functools.partial(getattr(module, name), 0.1) for name in found}


OPTIMIZERS = {
    **_with_rate(
        optax,
        "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad "
        "fromage lamb lars lion novograd optimistic_adam_v2 polyak_sgd radam rmsprop "
        "optimistic_gradient_descent rprop sgd sign_sgd signum sm3 yogi",
    ),
    **_with_rate(
        contrib,
        "acprop ademamix adopt cocob dadapt_adamw dog dowg galore madgrad momo "
        "momo_adam muon prodigy schedule_free_adamw schedule_free_sgd "
        "simplified_ademamix",
    ),
    "lbfgs": lambda: optax.lbfgs(0.01, 2, linesearch=None),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=jax.random.key(0)),
    "mechanize": lambda: contrib.mechanize(optax.sgd(0.1)),
    "plateau": lambda: optax.chain(optax.sgd(0.1), contrib.reduce_on_plateau(0.5, 1)),
    "sam": lambda: optax.GradientTransformation(
        *contrib.sam(optax.sgd(0.1), optax.sgd(0.01))
    ),
}
QUICK = ["adamw", "prodigy", "polyak_sgd"]


@pytest.mark.parametrize(
    "names", [QUICK, *slow(sorted(OPTIMIZERS.keys() - QUICK))], ids=["some", "others"]
)
def test_each_optimizer_with_the_fault_in_each_place(names):
    # With a leaf for each, they share one compilation.
    groups = {name: OPTIMIZERS[name]() for name in names}
    labels = dict(zip(names, names, strict=True))
    check(optax.partition(groups, labels), dict.fromkeys(names, WEIGHTS))


def with_extra_args(tx, *passed, **fixed):
    def update(*args, **extra):
        return tx.update(*args, **{name: extra[name] for name in passed}, **fixed)

    return optax.GradientTransformationExtraArgs(tx.init, update)


@pytest.mark.slow
def test_optimizers_that_take_functions_and_the_gradient():
    search = optax.scale_by_backtracking_linesearch(2)
    sophia = contrib.sophia(0.1, update_interval=2)
    both = optax.chain(
        with_extra_args(sophia, obj_fn=lambda x: jnp.sum(x**2)),
        with_extra_args(search, "value", "grad", value_fn=jnp.mean),
    )
    check(both, extra=lambda grad, _: {"grad": grad})


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["another argument", "a rule"])
def test_nan_that_comes_by_another_way_undoes_the_update(cause):
    def scaled(grads, state, params, *, scale=1, **_):
        return grads * scale, state

    reader = optax.GradientTransformationExtraArgs(optax.identity().init, scaled)
    rule = oc.clip_by_rule(lambda norm, _: (9 * jnp.sqrt(3 - norm), None))
    clip, extra = rule, lambda grad, loss: {}
    if cause == "another argument":
        clip, extra = None, lambda grad, loss: {"scale": jnp.where(grad > 3, NAN, 1)}
    tx = oc.protect(optax.chain(reader, optax.trace(0.5)), clip, accumulate=2)
    grads = np.float32([1, 1, 4, 4, 1, 1])
    state, path = train(tx, np.float32(0), grads, np.ones(6), extra=extra)
    np.testing.assert_allclose(path, [0, 1, 1, 1, 1, 2.5])
    assert oc.metrics(state)["skip_bad_steps/skipped_steps"] == 1


@pytest.mark.parametrize("how", ["pmap", *slow("shard_map")])
def test_a_fault_on_one_device_counts_on_all(how):
    optimizer = optax.chain(optax.polyak_sgd(0.1), optax.trace(0.5))
    grads, losses = GRADS.reshape(-1, 2, 2), LOSSES.ravel()
    losses = np.stack([np.nan_to_num(losses, nan=1, neginf=1), losses])
    if how == "pmap":
        tx = oc.protect(optimizer, None, accumulate=3)
        run = jax.pmap(lambda x: train(tx, WEIGHTS, grads, x)[1], "d")
        first, path = run(losses)
        assert_same_bits(first, path)
    else:
        optimizer = optax.sgd(0.1, 0.5)  # Polyak's rule would measure only its shard.
        tx = oc.protect(optimizer, None, accumulate=3, specs=P("d"))
        run = jax.shard_map(
            lambda weights, grads, x: train(tx, weights, grads, x[0])[1],
            mesh=jax.sharding.Mesh(jax.devices()[:2], "d"),
            in_specs=(P("d"), P(None, "d"), P("d")),
            out_specs=P(None, "d"),
        )
        path = jax.jit(run)(WEIGHTS, grads, losses)
    assert_all_close(path, expected(optimizer, WEIGHTS)[1])


@pytest.mark.usefixtures("full_compiler")
def test_the_mean_neither_overflows_nor_loses_digits():
    def halves(first, second, dtype):
        return np.repeat([first, second], 256).astype(dtype)

    most = np.finfo(np.float32).max
    cases = [
        (np.float32([3e38, -3e38] * 256), 0, 3e38),
        (halves(most, most, np.float32), most, most),
        (halves(1, 2, jnp.bfloat16), 1.5, 0),
        (halves(4e4, -4e4, np.float16), 0, 4e4),
        (halves(1 + 2j, 1 + 2j, np.complex64), 1 + 2j, 1),
        (halves(1e60, 3e60, np.float64), 2e60, 1e52),
    ]
    tx = oc.protect(optax.identity(), None, accumulate=512)
    grads = [values for values, _, _ in cases]
    with jax.enable_x64():
        state = tx.init([values[0] for values in grads])
        _, updates = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], state, grads)
    for (values, mean, scale), got in zip(cases, jax.device_get(updates), strict=True):
        assert got.dtype == values.dtype
        assert not got[:-1].any()
        assert abs(got[-1].item() - float(mean.real) - 1j * mean.imag) <= 1e-6 * scale


@pytest.mark.slow
def test_a_window_longer_than_the_watchers_memory():
    tx = oc.protect(optax.polyak_sgd(9.0), None, accumulate=200)
    losses = np.r_[0.25, np.full(399, NAN)].astype(np.float32)
    _, path = train(tx, np.float32(0), np.full(400, 200, np.float32), losses)
    np.testing.assert_allclose(path[198:], [0] + [-0.25] * 201, 1e-5)


@each({"float32": np.float32, "bfloat16": jnp.bfloat16}, quick=["bfloat16"])
def test_a_state_of_optaxs_multisteps_goes_on_in_mid_window(case):
    """In Optax 0.2.6, that has a mean in the weights' dtype."""
    optimizer, weights = optax.sgd(1.0, 0.5), case(0)
    tx = oc.protect(optimizer, None, accumulate=4)
    theirs = optax.MultiSteps(optax.chain(oc.clip_by_global_norm(None), optimizer), 4)
    grads = np.array([1, 3, 2, 6, 1, 1, 1, 1]).astype(case)
    window, _ = train(theirs, weights, grads[:2], np.ones(2))
    *others, fresh = tx.init(weights)
    assert jax.tree.structure(window) == jax.tree.structure(fresh)
    _, path = train(tx, weights, grads[2:], np.ones(6), (*others, window))
    assert path.tolist() == [0, -3, -3, -3, -3, -5.5]
