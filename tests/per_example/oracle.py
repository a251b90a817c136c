"""`jax.grad` on one example at a time, clipped and summed in NumPy's float64."""

import functools

import jax
import numpy as np

import optax_clip as oc
from optax_clip._per_example._products import example_gradient
from tests.reference import wide


def normal(seed, **shapes):
    rng = np.random.default_rng(seed)
    return {k: rng.normal(size=s).astype(np.float32) for k, s in shapes.items()}


def filled(shapes):
    """Random values in place of `init`'s, which is slow to compile and has zeros."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(x.dtype), shapes)


def norm(leaves):
    return np.sqrt(sum(np.sum(abs(wide(x)) ** 2) for x in jax.tree.leaves(leaves)))


def can_broadcast_transpose():
    """Older versions of JAX insist on increasing `broadcast_dimensions`."""
    try:
        jax.eval_shape(
            lambda: jax.lax.broadcast_in_dim(np.ones((1, 1)), (1, 1), (1, 0))
        )
    except TypeError:
        return False
    return True


class Oracle:
    def __init__(self, loss, params, batch, *args):
        one = jax.jit(jax.value_and_grad(lambda p, x: loss(p, x, *args)))
        count = len(jax.tree.leaves(batch)[0])
        examples = (jax.tree.map(lambda x, i=i: x[i], batch) for i in range(count))
        losses, grads = zip(*(one(params, x) for x in examples), strict=True)
        self.params, self.losses = params, wide(np.array(losses))
        self.grads = [list(map(wide, jax.tree.leaves(each))) for each in grads]
        self.norms = np.array(list(map(norm, self.grads)))
        self.limit = float(np.median(self.norms))
        """One that clips some examples and leaves others."""

    def check(self, result, limit=None, weights=None, rtol=2e-5):
        grads, info = jax.device_get(result)
        limit = self.limit if limit is None else limit
        weights = np.ones(len(self.norms)) if weights is None else wide(weights)
        real = np.flatnonzero(weights)
        np.testing.assert_allclose(info.norms[real], self.norms[real], rtol, 1e-18)
        np.testing.assert_allclose(
            wide(info.losses)[real], self.losses[real], rtol, rtol
        )
        scales = [weights[i] * min(1, limit / (self.norms[i] or 1)) for i in real]
        size = np.dot(np.abs(scales), self.norms[real])
        assert jax.tree.structure(grads) == jax.tree.structure(self.params)
        leaves = zip(*map(jax.tree.leaves, (grads, self.params)), strict=True)
        for position, (got, param) in enumerate(leaves):
            assert (got.shape, got.dtype) == (param.shape, param.dtype)
            parts = (self.grads[i][position] for i in real)
            expected = sum(map(np.multiply, scales, parts))
            assert norm(wide(got) - expected) <= rtol * (norm(expected) + size / 100)


def check(loss, params, batch, *args, weights=None, rtol=2e-5, **options):
    oracle = Oracle(loss, params, batch, *args)
    f = oc.clipped_grad(loss, oracle.limit, **options)
    oracle.check(f(params, batch, *args, weights=weights), None, weights, rtol)


def never_formed(loss, params, batch, *args):
    """The paths of the leaves whose gradient is kept as factors."""
    example = jax.tree.map(lambda x: x[0], batch)
    gradient = functools.partial(example_gradient, lambda *x: (loss(*x, *args), 0))
    forms, _ = jax.eval_shape(gradient, params, example)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/")
        for (path, _), form in zip(
            jax.tree.leaves_with_path(params), forms, strict=True
        )
        if isinstance(form, list)
    }
