"""A jaxpr interpreter whose caller supplies the rule for each equation."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core, source_info_util


def interpret(
    jaxpr: Any,
    args: Sequence[Any],
    apply: Callable[[core.JaxprEqn, list[Any]], Sequence[Any]],
    constant: Callable[[Any], Any] = lambda value: value,
    eqns: Sequence[core.JaxprEqn] | None = None,
) -> list[Any]:
    """Evaluates a jaxpr, closed or not, by calling `apply` on each equation.

    `constant` converts a literal or a closed-over value to the form of `args`.
    `eqns` has the equations in another order.
    """
    consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*map(constant, consts), *args], strict=True))

    def read(atom: Any) -> Any:
        return constant(atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns if eqns is None else eqns:
        # Keep the source info, so that errors and profiles point to the user's code.
        scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
        origin = source_info_util.user_context(
            eqn.source_info.traceback, name_stack=scopes
        )
        with origin, eqn.ctx.manager:
            results = apply(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))
