"""A state that another transformation made gets a message that points to `migrate`."""

import functools
import itertools

import jax
import numpy as np
import optax
import pytest

import optax_clip as oc

TREE = {"a": np.ones(2, "f"), "b": np.ones(3, "f")}
GUARD = functools.partial(oc.skip_bad_steps, optax.trace(0.9))
RULE = functools.partial(oc.clip_by_rule, lambda norm, history: (1.0, history))
GLOBAL = functools.partial(oc.clip_by_global_norm, 1.0)
KINDS = {
    "global": GLOBAL,
    "auto": oc.auto_clip,
    "zclip": oc.zclip,
    "adagc": oc.adagc,
    "rule": functools.partial(RULE, 1.0),
    "rule_by_leaf": functools.partial(RULE, 1.0, per_leaf=True),
    "rule_of_a_pair": functools.partial(RULE, (1.0, 1.0)),
    "rule_of_a_vector": functools.partial(RULE, np.ones(5)),
    "guard": GUARD,
    "watch": oc.watch,
}


def update(tx, state):
    return jax.eval_shape(tx.update, TREE, state)[1]


@pytest.mark.filterwarnings("ignore:.*another `stats`")
@pytest.mark.parametrize("name", KINDS)
def test_the_state_of_any_other_kind_is_refused(name):
    others = [build(name="same") for key, build in KINDS.items() if key != name]
    states = [jax.eval_shape(tx.init, TREE) for tx in others]
    if name != "global":  # What needs no state hands back one that is not ours.
        states += [jax.eval_shape(optax.adam(1).init, TREE), {"step": 0}]
    for state in states:
        with pytest.raises(ValueError, match=r"`init` of same.*optax_clip\.migrate"):
            update(KINDS[name](name="same"), state)


def test_a_difference_deep_in_a_history_is_shown():
    with pytest.raises(ValueError, match=r"'old'.*, not .*'new'"):
        update(RULE({"new": 1.0}), RULE({"old": 1.0}).init(TREE))


@pytest.mark.parametrize("build", [oc.auto_clip, GUARD, oc.watch])
def test_another_window_warns_and_stays_in_force(build):
    state = jax.eval_shape(build(window=8).init, TREE)
    with pytest.warns(UserWarning, match="`window=8`.*instead of 4.*migrate"):
        assert update(build(window=4), state) == state


@pytest.mark.parametrize(
    ("build", "choices"),
    [(oc.zclip, [False, True, "leaves"]), (GUARD, [False, "leaves", "details"])],
    ids=["zclip", "guard"],
)
def test_another_stats_warns_and_the_state_keeps_its_structure(build, choices):
    for old, new in itertools.permutations(choices, 2):
        state = jax.eval_shape(build(stats=old).init, TREE)
        with pytest.warns(UserWarning, match="another `stats`.*migrate"):
            assert update(build(stats=new), state) == state
