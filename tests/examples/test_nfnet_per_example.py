import jax
import pytest
from flax import nnx

from examples import nfnet
from tests.per_example.oracle import check, filled, normal


@pytest.mark.slow
def test_the_nfnet():
    def loss(params, example, graph):
        image, key = example
        return jax.nn.logsumexp(nnx.merge(graph, params)(image[None], key[None]))

    arch = nfnet.Architecture("nfnet", (8,), (2,), (8,), (1,), group_width=2)
    model = nnx.eval_shape(lambda: nfnet.NFNet(arch, 8, channels=1, rngs=nnx.Rngs(0)))
    graph, shapes = nnx.split(model)
    batch = normal(0, x=(3, 8, 8, 1))["x"], jax.random.split(jax.random.key(0), 3)
    check(loss, filled(shapes), batch, graph, rtol=1e-4)
