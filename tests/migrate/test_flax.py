"""`migrate` takes Flax's containers of a state, and its checkpoints of them."""

import optax
import pytest

import optax_clip as oc
from tests.helpers import array, assert_same_bits
from tests.migrate.helpers import through_flax, through_orbax
from tests.migrate.test_migrate import SCHEDULE, with_adam

nn = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
TrainState = pytest.importorskip("flax.training.train_state").TrainState


def test_a_train_state_with_boxed_parameters(tmp_path):
    def create(tx):
        params = {"kernel": nn.Partitioned(array(1, 2), ("d",))}
        return TrainState.create(apply_fn=None, params=params, tx=tx)

    saved = create(with_adam(optax.clip(1.0)))
    saved = saved.apply_gradients(grads=saved.params)
    fresh = create(with_adam(oc.zclip()))
    opt_state = (fresh.opt_state[0], saved.opt_state[1])
    expected = saved.replace(tx=fresh.tx, opt_state=opt_state)
    for each in (saved, through_flax(saved), through_orbax(saved, tmp_path)):
        assert_same_bits(oc.migrate(each, fresh), expected)


def test_an_nnx_optimizer(tmp_path):
    model = nnx.Sequential(nnx.Linear(2, 1, rngs=nnx.Rngs(0)))

    def create(*clippers):
        return nnx.Optimizer(model, with_adam(*clippers), wrt=nnx.Param)

    old = create(oc.clip(SCHEDULE), oc.clip_by_value(-1.0, 1.0))
    old.update(model, nnx.state(model))
    state = nnx.state(old)
    pure = through_flax(nnx.to_pure_dict(state))
    for saved in (old, state, pure, through_orbax(state, tmp_path)):
        new = create(oc.zclip(), optax.identity(), oc.clip(SCHEDULE, stats=True))
        nnx.update(new, oc.migrate(saved, nnx.state(new)))
        assert_same_bits(new.opt_state[3], old.opt_state[2])
        assert [int(x.step[...]) for x in (new, *new.opt_state[:3:2])] == [1, 0, 1]

    fresh = nnx.state(create(oc.clip(SCHEDULE), oc.zclip()))
    expected = oc.migrate(old, fresh)
    assert_same_bits(
        oc.migrate(pure, nnx.to_pure_dict(fresh)), nnx.to_pure_dict(expected)
    )
    inner = oc.migrate(pure["opt_state"], fresh["opt_state"])
    assert_same_bits(inner, expected["opt_state"])
