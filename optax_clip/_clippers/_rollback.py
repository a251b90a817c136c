"""Runs an optimizer's update, and keeps its old state if the step is skipped."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optax_clip._compat import bind
from optax_clip._jaxprs import interpret
from optax_clip._tree._flat import PyTree

_Update = Callable[[], tuple[PyTree, PyTree, Any]]
_TRACED = object()


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic, int, float, complex))


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _keep_if(skip: jax.Array, old: PyTree, new: PyTree) -> PyTree:
    def choose(old: Any, new: Any) -> Any:
        if _is_numeric(new):
            return jnp.where(skip, old, new)
        # Such as a string, which only an eager step can change.
        return old if not _is_traced(skip) and skip else new

    return jax.tree.map(choose, old, new)


def update_unless(
    skip: jax.Array, update: _Update, old: PyTree
) -> tuple[PyTree, PyTree, jax.Array]:
    """Runs `update`, which gives updates, a new state, and a veto of its own step.

    Returns those updates, the state to go on with, and whether that is `old`, as it is
    after `skip` or a veto.

    The optimizer always runs, so no device misses a collective inside it. Each large
    array of its state is chosen as soon as it is made, and the rest of the update reads
    that choice. Chosen only at the end, the old array would have two readers, and XLA
    would copy it rather than write it in place.
    """
    if not _is_traced(skip):
        updates, new, veto = update()
        return updates, _keep_if(skip | veto, old, new), skip | veto

    outlines: list[Any] = []
    jaxpr = jax.make_jaxpr(lambda: _set_aside_untraced(update(), outlines))()
    (outline,) = outlines
    _, variables, veto = _fill(outline, jaxpr.jaxpr.outvars)
    before_veto, after_veto = _split_at(veto, jaxpr.eqns)

    # One array may stand twice in the new state. It is chosen early for one place.
    replaces: dict[core.Var, Any] = {}
    made = {variable for eqn in after_veto for variable in eqn.outvars}

    def plan(was: Any, variable: Any) -> None:
        if isinstance(variable, core.Var) and variable in made and _fits(was, variable):
            replaces[variable] = was

    def choose_early(variable: core.Var, value: Any) -> Any:
        nonlocal skip
        if variable is veto:  # It comes before every variable in `replaces`.
            skip |= value
        if variable in replaces:
            return jax.lax.select(skip, replaces[variable], value)
        return value

    def apply(eqn: core.JaxprEqn, values: list[Any]) -> list[Any]:
        return list(map(choose_early, eqn.outvars, bind(eqn, *values)))

    def choose_late(was: Any, variable: Any, value: Any) -> Any:
        is_chosen = isinstance(variable, core.Var) and replaces.get(variable) is was
        return value if is_chosen else _keep_if(skip, was, value)

    jax.tree.map(plan, old, variables)
    results = interpret(jaxpr, [], apply, eqns=before_veto + after_veto)
    updates, new, _ = _fill(outline, results)
    return updates, jax.tree.map(choose_late, old, variables, new), skip


def _split_at(
    variable: Any, eqns: Sequence[core.JaxprEqn]
) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
    """The equations that `variable` depends on or that have effects, and the others."""
    if not isinstance(variable, core.Var):
        return [], list(eqns)
    needed, before, after = {id(variable)}, [], []
    for eqn in reversed(eqns):
        if not eqn.effects and needed.isdisjoint(map(id, eqn.outvars)):
            after.append(eqn)
        else:
            before.append(eqn)
            needed.update(map(id, eqn.invars))
    return before[::-1], after[::-1]


def _fits(was: Any, variable: core.Var) -> bool:
    """Whether choosing between the two gives the type that the rest was traced for."""
    if not np.ndim(was):  # A scalar is cheap to copy.
        return False
    old, new = jax.typeof(was), variable.aval
    return old == new or (old.weak_type and old.update(weak_type=False) == new)


def _set_aside_untraced(tree: PyTree, outlines: list[PyTree]) -> list[jax.Array]:
    """The tracers in `tree`. The rest, such as a string, goes round the jaxpr."""
    outlines.append(jax.tree.map(lambda x: _TRACED if _is_traced(x) else x, tree))
    return list(filter(_is_traced, jax.tree.leaves(tree)))


def _fill(tree: PyTree, values: Iterable[Any]) -> PyTree:
    remaining = iter(values)
    return jax.tree.map(lambda x: next(remaining) if x is _TRACED else x, tree)
