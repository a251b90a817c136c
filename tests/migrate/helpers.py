"""The forms in which a checkpoint gives a state back."""

import collections

import jax
import orbax.checkpoint as ocp
import pytest


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint")


def like_orbax(state):
    """What `through_orbax` gives for built-in containers, without the disk."""
    if hasattr(state, "_fields"):
        return like_orbax(state._asdict()) or None
    if isinstance(state, dict):
        return {str(key): like_orbax(x) for key, x in state.items()}
    return list(map(like_orbax, state)) if isinstance(state, tuple | list) else state


def through_flax(state):
    serialization = pytest.importorskip("flax.serialization")

    # Flax cannot store the `OrderedDict` of a named chain.
    def is_named(node):
        return isinstance(node, collections.OrderedDict)

    def plain(x):
        return jax.tree.map(plain, dict(x), is_leaf=is_named) if is_named(x) else x

    state = jax.tree.map(plain, state, is_leaf=is_named)
    return serialization.msgpack_restore(serialization.to_bytes(state))


FORMS = {"live": lambda state: state, "orbax": like_orbax, "flax": through_flax}
