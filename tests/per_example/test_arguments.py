import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_clip as oc

W, X = np.zeros(2, np.float32), np.float32([[3, 4], [1, 0], [0, 10]])


def test_aux_and_python_arguments_with_micro_batches():
    def loss(w, x, mode):
        return w @ x + x[0] if mode == "train" else 0.0, {"twice": 2 * x}

    f = oc.clipped_grad(loss, 5.0, has_aux=True, microbatch_size=2)
    grads, info = f(W, X, "train", weights=[True, 2, True])
    np.testing.assert_allclose(grads, [5, 9])
    np.testing.assert_allclose(info.norms, [5, 1, 10])
    np.testing.assert_array_equal(info.losses, X[:, 0])
    np.testing.assert_array_equal(info.aux["twice"], 2 * X)


def test_a_tree_of_limits_may_stop_above_the_leaves():
    def loss(params, x):
        return jnp.stack(params["body"]) @ x + params["head"]["w"] @ x

    params = {"body": [0.0, 0.0], "head": {"w": W, "static": None}}
    grads, info = oc.clipped_grad(loss, {"body": 5.0, "head": None})(params, X)
    assert isinstance(info, oc.ExampleInfo)
    np.testing.assert_allclose([grads["body"], grads["head"]["w"]], [[4, 9], [4, 14]])
    np.testing.assert_allclose([*info.norms.values()], [[5, 1, 10]] * 2)
    assert info.norms.keys() == params.keys()


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"a": 1.0}, "`max_norm` does not fit.* nothing for the leaf at 'b/c'"),
        ({"a": 1.0, "b": 1.0, "d": None}, "`max_norm` does not fit.* entry at 'd'"),
        ({"a": {"x": 1.0}, "b": 1.0}, "`max_norm` does not fit.* leaf at 'a'"),
        ({"a": 1.0, "b": {"c": -1}}, r"`max_norm\['b/c'\]` must be zero or more"),
    ],
)
def test_a_tree_of_limits_that_does_not_fit(limits, message):
    with pytest.raises(ValueError, match=message):
        oc.clipped_grad(lambda p, x: p["a"] @ x, limits)({"a": W, "b": {"c": W}}, X)


def test_micro_batches_of_padding_are_not_computed():
    def loss(w, x):
        jax.debug.callback(lambda x: seen.append(int(x)), x)
        return w * x, -x

    f = jax.jit(oc.clipped_grad(loss, None, microbatch_size=3, has_aux=True))
    x = np.arange(11, dtype=np.float32)
    for real, computed in [(x < 5, 6), (x % 4 == 2, 3), (x < 0, 0), (x >= 0, 12)]:
        seen = []
        grads, info = jax.device_get(f(0.0, x, weights=real))
        jax.effects_barrier()
        assert (grads, len(seen)) == (x[real].sum(), computed)
        np.testing.assert_allclose([info.norms[real], -info.aux[real]], [x[real]] * 2)


@pytest.mark.parametrize("size", [None, 1])
def test_an_empty_batch(size):
    f = oc.clipped_grad(lambda w, x: jnp.sum(x @ w), 1.0, microbatch_size=size)
    grads, info = f(np.ones((8, 8), "f4"), np.ones((0, 8), "f4"), weights=[])
    np.testing.assert_array_equal(grads, np.zeros((8, 8)))
    assert (info.norms.shape, info.aux) == ((0,), None)


def test_vmap_over_groups():
    f = oc.clipped_grad(jnp.dot, 5.0)
    grads, _ = jax.vmap(f, (None, 0))(W, np.stack([X, X * 1e30]))
    np.testing.assert_allclose(grads, [[4, 9], [8, 9]], 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": -1}, "`max_norm` must be zero or more"),
        ({"microbatch_size": 0}, "`microbatch_size` must be a positive integer"),
        ({"microbatch_size": 2.0}, "`microbatch_size` must be a positive integer"),
        ({"nonfinite": "skip"}, "`nonfinite` must be one of"),
        ({"dtype": jnp.int32}, "`dtype` must be a real floating type; got int32"),
        ({"loss_fn": 1.0}, "`loss_fn` must be a function"),
        ({"loss_fn": jnp.multiply}, r"scalar loss of one example.*\(2,\)"),
        ({"loss_fn": lambda w, x: (w @ x, x)}, "pass `has_aux=True`"),
        ({"loss_fn": lambda w, x: None}, "scalar loss; got a NoneType"),
        ({"has_aux": True}, r"must return `\(loss, aux\)`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.clipped_grad(**{"loss_fn": jnp.dot, "max_norm": 1.0} | options)(W, X)


@pytest.mark.parametrize(
    ("batch", "weights", "message"),
    [
        ({"x": X, "y": X[:2]}, None, r"at 'y' has shape \(2, 2\), and that at 'x'"),
        ({"x": X, "key": jax.random.key(0)}, None, "at 'key' has no axis of examples"),
        ({}, None, "`batch` holds no arrays"),
        (X, 1.0, r"`weights` must have shape \(3,\)"),
        (X, np.ones((3, 1)), r"`weights` must have shape \(3,\)"),
        (X, [1, np.nan, 1], "`weights` must be finite"),
        (X, [1j, 1, 1], "`weights` must be real"),
    ],
)
def test_bad_batches(batch, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oc.clipped_grad(jnp.dot, 1.0)(W, batch, weights=weights)


def test_export_for_accelerators_with_any_batch_size():
    f = jax.jit(lambda w, x: oc.clipped_grad(jnp.dot, 5.0)(w, x)[0])
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2"), X.dtype)
    exported = jax.export.export(f, platforms=["cpu", "cuda", "tpu"])(W, batch)
    np.testing.assert_allclose(exported.call(W, X), [4, 9])
