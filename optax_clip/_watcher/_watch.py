"""The watcher: a transformation that changes nothing, and remembers what it saw."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_clip._arguments import (
    check_choice,
    check_length,
    check_name,
    explain_options,
    unlimited,
)
from optax_clip._norms._extended import ExtendedFloat
from optax_clip._norms._groups import Groups, global_group, layer_groups
from optax_clip._state import ClipState, History, Recorder, leaf_name, unknown_leaves
from optax_clip._transformation import Outcome, Step, by_leaf, transformation
from optax_clip._tree._flat import FlatTree, is_inexact
from optax_clip._tree._leaves import Leaf, Stacks, sum_dtype
from optax_clip._tree._masks import Mask
from optax_clip._tree._selection import Selector
from optax_clip._tree._shards import Specs
from optax_clip._watcher import _incidents, _timeline

_WINDOW, _KEEP = 128, 16


def _check_distinct(params: FlatTree, leaves: list[Leaf]) -> None:
    for path, count in collections.Counter(leaf.path for leaf in leaves).items():
        if count > 1:
            raise ValueError(
                f"Two leaves have the path {path!r}, so a report could not tell them "
                "apart. Rename one of them."
            )


def _check_known(owner: str, leaves: list[Leaf], table: Any) -> None:
    """A layer that the state lacks would be missing from the report."""
    if message := unknown_leaves(owner, leaves, table):
        raise ValueError(message)


def _columns(layers: Groups, table: Any) -> np.ndarray:
    """Where each layer of the state is among `layers`, or -1 if it has no gradient.

    The state's layers are in the order of their names, which a checkpoint keeps.
    """
    ends = itertools.accumulate(map(math.prod, layers.shapes), initial=0)
    names = (leaf_name(leaf.path) for leaf in layers.leaves)
    found = dict(
        zip(names, itertools.starmap(range, itertools.pairwise(ends)), strict=True)
    )
    held = sorted(table.items()) if isinstance(table, Mapping) else []
    return np.array(
        [i for name, x in held for i in found.get(name, [-1] * x.size)], int
    )


def _check_loss_is_given(step: Step, name: str) -> None:
    given = [key for key, value in step.extra_args.items() if value is not None]
    if name not in given:
        raise ValueError(
            f"`watch` has `loss_name={name!r}`, but the extra arguments of `update` "
            f"are {given}. Call `update(..., {name}=loss)`, or change `loss_name`."
        )


@jax.jit
def _ratios(norms: ExtendedFloat, weights: ExtendedFloat, most: float) -> jax.Array:
    """Weights of zero give `most`, and a norm of zero gives 0."""
    ratios = (norms / weights.astype(norms.dtype)).to_float()
    return jnp.where(norms.mantissa == 0, 0, jnp.minimum(ratios, most))


def _remember_loss(
    losses: History, step: jax.Array, loss: jax.Array, of_norms: jax.Array
) -> tuple[jax.Array, History]:
    """The step's severity, given that of its norms, and the new `losses`."""
    severity, usual, new = _incidents.follow_loss(losses, loss)
    severity, peaks = (
        jnp.maximum(severity, of_norms),
        {"loss": loss, "of_norms": of_norms},
    )
    return severity, new | {
        "recent": losses["recent"].at[step % len(losses["recent"])].set(loss),
        "incidents": _incidents.record(
            losses["incidents"], step, severity, {"usual": usual}, peaks
        ),
    }


@jax.jit
def remember(
    memory: History,
    step: jax.Array,
    whole: jax.Array,
    layers: jax.Array,
    columns: jax.Array,
    loss: jax.Array | None,
) -> History:
    recent, incidents = memory["recent"], memory["incidents"]
    norms = jnp.concatenate([whole[None], jnp.pad(layers, (0, 1))[columns]])
    norms, loss = norms.astype(recent.dtype), _incidents.encode_loss(loss, recent.dtype)
    usual = _incidents.usual_norms(memory["levels"])
    severities, levels = _incidents.follow(memory["levels"], norms, recent[:, 0])
    stored, severity = _incidents.stored(norms), severities.max()
    new = {
        "recent": recent.at[step % len(recent)].set(stored),
        "histogram": _incidents.count_norm(memory["histogram"], norms[0]),
        "levels": levels,
    }

    current = incidents["current"]
    is_peak = severity > current["severity"]
    if "loss" in memory:
        is_peak = severity > memory["loss"]["incidents"]["current"]["of_norms"]
        severity, new["loss"] = _remember_loss(memory["loss"], step, loss, severity)
    if "timeline" in memory:
        timeline = memory["timeline"]
        new["timeline"] = _timeline.extend(timeline, step, norms[0], loss, usual)

    marked = _incidents.mark_worst(current["usual"], severities)
    current = current | {"usual": jnp.where(is_peak, marked, current["usual"])}
    first = {"norms": stored, "usual": _incidents.mark_worst(usual, severities)}
    incidents = incidents | {"current": current}
    incidents = _incidents.record(incidents, step, severity, first, {})
    # A stored state may still hold NaN.
    return new | {"incidents": jax.tree.map(_incidents.stored, incidents)}


def latest_finite_loss(state: ClipState) -> jax.Array:
    """The latest finite loss that a watcher of the loss has seen, or 0 before any."""
    losses = state.history["watch"]["loss"]
    recent = losses["recent"]
    ages = (state.step - 1 - jnp.arange(len(recent), dtype=jnp.int32)) % len(recent)
    is_finite = (recent > _incidents.NO_LOSS) & (recent < jnp.finfo(recent.dtype).max)
    latest = recent[jnp.argmin(jnp.where(is_finite, ages, len(recent)))]
    # One that has left the window is still in `capped`, though lower if it was high.
    return jnp.where(is_finite.any(), latest, losses["capped"][0])


@explain_options
def watch(
    *,
    stacks: Stacks = None,
    weights: bool | Literal["norms"] = False,
    loss_name: str | None = None,
    timeline: bool = False,
    window: int | None = None,
    keep: int | None = None,
    mask: Mask = None,
    specs: Specs = None,
    name: str = "watch",
) -> optax.GradientTransformationExtraArgs:
    """Changes no value, and keeps what `report` needs to explain a spike afterwards.

    `protect` includes one. First in a chain it watches gradients, and last, updates.
    Put it outside `skip_bad_steps`, which would undo what it saw of a skipped step. Its
    state has a fixed size, and it never calls the host. Its `metrics` are `norm`,
    `nonfinite_steps` and `leaf_norm/<path>`.

    An incident is a step that is not finite, or in which the norm of the whole tree or
    of one layer is far above its own usual level. Such steps in a row are one incident.

    Args:
        weights: Whether to add `ratio/<path>` to the metrics: a layer's norm over that
            of its weights. That reads the weights, so `update` needs `params`.
            "norms" also adds `weight_norm/<path>`.
        loss_name: The extra argument of `update` that holds the loss, such as "value".
            A loss that stands out or is not finite is then an incident too.
        timeline: Whether also to keep the whole run, coarsely, so that `report` can
            say how it ended. The loss is then optional: the watcher follows it
            whenever `update` is given it, as `loss_name` or by default as "value".
        window: For how many steps to keep each layer's norm. `None` means 128.
        keep: How many incidents to keep, the worst first. `None` means 16.

    Examples:
        >>> tx = oc.watch()
        >>> grads = {"body": jnp.array([3.0, 4.0]), "head": jnp.array([12.0])}
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(oc.metrics(state)["watch/leaf_norm/body"])
        5.0
    """
    check_choice("weights", weights, [True, False, "norms"])
    check_choice("timeline", timeline, [True, False])
    if timeline and loss_name is None:
        loss_name = "value"
    if loss_name is not None:
        check_name("loss_name", loss_name)
    length = check_length("window", window, default=_WINDOW)
    kept = check_length("keep", keep, default=_KEEP)
    of_weights = {False: (), True: ("ratio",), "norms": ("ratio", "weight_norm")}
    tables = ("leaf_norm", *of_weights[weights])
    recorder = Recorder(
        name, True, ("norm",), ("nonfinite_steps",), (), tables
    ).checked()

    def init_history(params: FlatTree, leaves: list[Leaf]) -> History:
        count = 1 + sum(math.prod(leaf.stack_shape) for leaf in leaves)
        dtype = sum_dtype(params.values)
        memory = {
            "recent": jnp.zeros((length, count), dtype),
            "histogram": _incidents.init_histogram(dtype),
            "levels": _incidents.init_levels(count, dtype),
            "incidents": _incidents.init_incidents(
                kept, dtype, norms=(count,), usual=(count,)
            ),
        }
        if loss_name:
            memory["loss"] = _incidents.init_losses(length, kept, dtype)
        if timeline:
            memory["timeline"] = _timeline.init_timeline(count, dtype)
        return {"watch": memory}

    def advance(step: Step) -> Outcome:
        count, history, record = step.state
        table = record.get(name, {}).get("leaf_norm")
        floating = [x for x in step.leaves if is_inexact(step.tree.values[x.position])]
        _check_known(name, floating, table)
        leaves = step.watched
        layers = layer_groups(leaves)
        whole, norms = jax.lax.stop_gradient(
            (global_group(leaves).measure(), layers.measure())
        )
        columns = _columns(layers, table)
        if loss_name and not timeline:
            _check_loss_is_given(step, loss_name)
        memory = history["watch"]
        loss = step.loss(loss_name, memory["recent"].dtype) if loss_name else None
        memory = remember(
            memory, count, whole.saturated(), norms.saturated(), columns, loss
        )

        def metrics() -> dict[str, Any]:
            is_finite = (
                whole.is_finite
                if loss is None
                else whole.is_finite & jnp.isfinite(loss)
            )
            values: dict[str, Any] = {
                "norm": whole.to_float(),
                "nonfinite_steps": ~is_finite,
                "leaf_norm": by_leaf(layers, norms.to_float()),
            }
            if weights:
                sizes = step.of_weights(layers).measure()
                ratios = _ratios(norms, sizes, unlimited(norms.dtype))
                values["ratio"] = by_leaf(layers, ratios)
                if weights == "norms":
                    values["weight_norm"] = by_leaf(layers, sizes.to_float())
            return values

        return Outcome(step.updates, {"watch": memory}, metrics)

    return transformation(
        advance,
        Selector(mask, specs, stacks=stacks),
        recorder,
        init_history=init_history,
        check_params=_check_distinct,
        reads_weights=bool(weights),
    )
