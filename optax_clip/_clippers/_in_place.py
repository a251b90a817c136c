"""Lets XLA:CPU update an optimizer's state in place, though the step may be undone.

If a moment is selected after the optimizer has run, the update and the selection both
read the old moment, and XLA:CPU copies it. So the optimizer's jaxpr is replayed with
each selection right where its moment is made, and the update reads the selected one.

JAX 0.12.2 makes this file needless: from there on, `keep_if` alone copies nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from optax_clip._clippers._rollback import keep_if
from optax_clip._compat import bind
from optax_clip._jaxprs import interpret
from optax_clip._tree._flat import PyTree

_Update = Callable[[], tuple[PyTree, PyTree, Any]]


def update_unless(
    skip: jax.Array, update: _Update, old: PyTree
) -> tuple[PyTree, PyTree, jax.Array]:
    """Runs `update`, which returns updates, a new state, and whether to undo it too.

    Returns the updates, the state to go on with, and whether that is `old`. If it is,
    the updates may hold anything.
    """
    if not isinstance(skip, jax.core.Tracer):
        updates, new, veto = update()
        return updates, keep_if(skip | veto, old, new), skip | veto

    jaxpr, rebuild = _trace(update)
    _, variables, veto = rebuild(jaxpr.jaxpr.outvars)
    first, rest = _split_at(veto, jaxpr.eqns)
    made = {id(variable) for eqn in rest for variable in eqn.outvars}
    pairs = zip(*map(jax.tree.leaves, (old, variables)), strict=True)
    early = {id(x): was for was, x in pairs if id(x) in made and _is_like(was, x)}

    def select_early(variable: core.Var, value: Any) -> Any:
        nonlocal skip
        if variable is veto:
            skip |= value
        was = early.get(id(variable))
        return value if was is None else jax.lax.select(skip, was, value)

    def apply(eqn: core.JaxprEqn, values: list[Any]) -> list[Any]:
        return list(map(select_early, eqn.outvars, bind(eqn, *values)))

    def select_late(was: Any, variable: Any, value: Any) -> Any:
        return value if early.get(id(variable)) is was else keep_if(skip, was, value)

    updates, new, _ = rebuild(interpret(jaxpr, [], apply, eqns=first + rest))
    return updates, jax.tree.map(select_late, old, variables, new), skip


def _trace(function: Callable[[], PyTree]) -> tuple[Any, Callable[[Any], PyTree]]:
    """A jaxpr, and a function from its outputs to the tree, which may hold strings."""
    constants: dict[int, Any] = {}
    treedefs: list[Any] = []

    def tracers() -> list[Any]:
        leaves, treedef = jax.tree.flatten(function())
        treedefs.append(treedef)
        constants.update(
            (i, x) for i, x in enumerate(leaves) if not isinstance(x, jax.core.Tracer)
        )
        return [x for i, x in enumerate(leaves) if i not in constants]

    def rebuild(outputs: Sequence[Any]) -> PyTree:
        (treedef,), remaining = treedefs, iter(outputs)
        positions = range(treedef.num_leaves)
        return treedef.unflatten(
            constants[i] if i in constants else next(remaining) for i in positions
        )

    return jax.make_jaxpr(tracers)(), rebuild


def _split_at(variable: Any, eqns: Sequence[core.JaxprEqn]) -> tuple[list, list]:
    """The equations that have effects or lead to `variable`, and the others."""
    if not isinstance(variable, core.Var):
        return [], list(eqns)
    needed, first, rest = {id(variable)}, [], []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(map(id, eqn.outvars)):
            first.append(eqn)
            needed.update(map(id, eqn.invars))
        else:
            rest.append(eqn)
    return first[::-1], rest[::-1]


def _is_like(was: Any, variable: core.Var) -> bool:
    """Whether `was` is worth selecting early, and has the type that was traced."""
    if not np.ndim(was):
        return False
    old, new = jax.typeof(was), variable.aval
    return old == new or (old.weak_type and old.update(weak_type=False) == new)
