"""A chain in a wrong order is named for what it is, and a right one is left alone."""

import re

import jax
import numpy as np
import optax
import pytest

import optax_clip as oc
from tests.migrate.helpers import like_orbax
from tests.monitoring.helpers import TWO_LEAVES, old_chain, said, steady, train

WATCH, CLIP, ADAM = oc.watch(), oc.clip_by_global_norm(1.0), optax.adam(1e-3)


def guard(*parts, **options):
    return oc.skip_bad_steps(optax.chain(*parts), num_stds=None, **options)


def accumulated(*parts):
    return optax.MultiSteps(optax.chain(*parts), 2).gradient_transformation()


WRONG = {
    "clip_by_global_norm comes after the optimizer": (WATCH, guard(ADAM, CLIP)),
    "the watcher comes after clip_by_global_norm": (CLIP, WATCH, ADAM),
    "a clipper comes before skip_bad_steps": (WATCH, CLIP, guard(ADAM, max_norm=5.0)),
    "the optimizer is outside skip_bad_steps": (WATCH, guard(CLIP), ADAM),
    "`MultiSteps` is around skip_bad_steps": (accumulated(WATCH, guard(CLIP, ADAM)),),
}
RIGHT = {
    "protect": (oc.protect(ADAM),),
    "accumulating": (oc.protect(ADAM, accumulate=4),),
    "a guard around MultiSteps": (WATCH, guard(accumulated(CLIP, ADAM))),
    "a second clipper for the updates": (WATCH, guard(CLIP, ADAM, CLIP)),
    "only the updates are watched": (CLIP, ADAM, WATCH),
    "an injected limit": (
        WATCH,
        optax.inject_hyperparams(oc.clip_by_global_norm)(optax.constant_schedule(1.0)),
        CLIP,
        ADAM,
    ),
    "a named chain": (optax.named_chain(("w", WATCH), ("c", CLIP), ("a", ADAM)),),
}


def without_moments(state):
    """As a checkpoint whose large arrays were not loaded."""
    return jax.tree.map_with_path(
        lambda keys, x: (
            None if {"mu", "nu"} & {getattr(k, "key", 0) for k in keys} else x
        ),
        like_orbax(state),
    )


@pytest.mark.parametrize("restore", [lambda state: state, without_moments])
@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_order_is_named_before_it_does_harm(mistake, restore):
    text = said(oc.report(restore(optax.chain(*WRONG[mistake]).init(TWO_LEAVES))))
    assert f"Wrong order: {mistake}" in text
    assert text.count("Wrong order") == 1


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_order_is_not(name):
    assert "order" not in said(oc.report(optax.chain(*RIGHT[name]).init(TWO_LEAVES)))


@pytest.mark.slow
@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_order_gets_no_misleading_advice(mistake):
    norms, losses = steady(400)
    norms[[100, 200]] = 50, np.nan
    text = said(oc.report(train(optax.chain(*WRONG[mistake]), norms, losses)))
    assert f"Wrong order: {mistake}" in text
    assert text.startswith("Stalled") == ("MultiSteps" in mistake)
    assert not any(x in text for x in ("`mask`", "their batches", "learning rate"))


def test_a_masked_agc_gets_no_note_about_global_limits():
    agc = oc.adaptive_grad_clip(0.01, mask=oc.select(exclude="small"))
    text = said(oc.report(train(old_chain(agc), *steady(200))))
    assert "limit" not in text
    assert re.search("100% of the units.* in the last step.* raise its threshold", text)
