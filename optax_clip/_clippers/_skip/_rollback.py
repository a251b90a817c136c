"""Runs an optimizer's update, and keeps its old state if the step is skipped."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optax_clip._compat import bind
from optax_clip._jaxprs import interpret
from optax_clip._tree._flat import PyTree

_Update = Callable[[], tuple[PyTree, PyTree]]
_TRACED = object()


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, int, float, complex))


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def keep_if(skip: jax.Array, old: PyTree, new: PyTree) -> PyTree:
    def choose(old: Any, new: Any) -> Any:
        if _is_numeric(new):
            return jnp.where(skip, old, new)
        # Such as a string, which only an eager step can change.
        return old if not _is_traced(skip) and skip else new

    return jax.tree.map(choose, old, new)


def update_unless(
    skip: jax.Array, update: _Update, old: PyTree
) -> tuple[PyTree, PyTree]:
    """`update()`, whose new state gives way to `old` if `skip`.

    The optimizer always runs, so no device misses a collective inside it. Each large
    array of its state is chosen as soon as it is made, and the rest of the update reads
    that choice. Chosen only at the end, the old array would have two readers, and XLA
    would copy it rather than write it in place.
    """
    if not _is_traced(skip):
        updates, new = update()
        return updates, keep_if(skip, old, new)

    given: list[Any] = []
    jaxpr = jax.make_jaxpr(lambda: _note_untraced(update(), given))()
    (result,) = given
    variables = _fill(result, jaxpr.jaxpr.outvars)[1]

    # One array may stand twice in the new state. It is chosen early for one place.
    replaces: dict[core.Var, Any] = {}

    def plan(was: Any, variable: Any) -> None:
        if isinstance(variable, core.Var) and variable in made and _fits(was, variable):
            replaces[variable] = was

    made = {variable for eqn in jaxpr.eqns for variable in eqn.outvars}
    jax.tree.map(plan, old, variables)

    def apply(eqn: core.JaxprEqn, values: list[Any]) -> list[Any]:
        return [
            jnp.where(skip, replaces[variable], value)
            if variable in replaces
            else value
            for variable, value in zip(eqn.outvars, bind(eqn, *values), strict=True)
        ]

    def finish(was: Any, variable: Any, value: Any) -> Any:
        is_chosen = isinstance(variable, core.Var) and replaces.get(variable) is was
        return value if is_chosen else keep_if(skip, was, value)

    updates, new = _fill(result, interpret(jaxpr, [], apply))
    return updates, jax.tree.map(finish, old, variables, new)


def _fits(was: Any, variable: core.Var) -> bool:
    """Whether choosing between the two gives the type that the rest was traced for."""
    if not np.ndim(was):  # A scalar is cheap to copy.
        return False
    old, new = jax.typeof(was), variable.aval
    return old == new or (old.weak_type and old.update(weak_type=False) == new)


def _note_untraced(tree: PyTree, notes: list[PyTree]) -> list[jax.Array]:
    """The tracers in `tree`. The rest, such as a string, goes round the jaxpr."""
    notes.append(jax.tree.map(lambda x: _TRACED if _is_traced(x) else x, tree))
    return list(filter(_is_traced, jax.tree.leaves(tree)))


def _fill(tree: PyTree, values: Iterable[Any]) -> PyTree:
    remaining = iter(values)
    return jax.tree.map(lambda x: next(remaining) if x is _TRACED else x, tree)
