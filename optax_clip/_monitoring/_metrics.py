"""Finds the metrics in an optimizer's state."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from optax_clip._tree._flat import Keys, flatten
from optax_clip._tree._leaves import layer_names


def find_records(state: Any) -> dict[Keys, dict[Keys, Any]]:
    """The entries of each record in `state`, by the keys that lead to its name."""
    # Going by key rather than by type also serves `nnx.state` and restored dicts.
    records: dict[Keys, dict[Keys, Any]] = {}
    flat = flatten(state)
    for keys, value in zip(flat.keys, flat.values, strict=True):
        if "clip_metrics" in keys[:-2] and value is not None and jnp.size(value):
            end = keys.index("clip_metrics") + 2
            length = 2 if keys[end] in ("leaf_norm", "ratio") else 1
            records.setdefault(keys[:end], {})[keys[end : end + length]] = value
    return records


def metrics(state: Any) -> dict[str, jax.Array]:
    """Collects the metrics of every clipper, guard and watcher in an optimizer's state.

    Args:
        state: Any nesting of optimizer state, or an `nnx.Optimizer`. The metrics of a
            state from `pmap` keep its device axis.

    Returns:
        `{"name/metric": scalar}`. A repeated name gets `_1`, `_2` and so on.

    Raises:
        ValueError: If the state holds no metrics.

    Examples:
        >>> tx = optax.chain(oc.clip_by_global_norm(1.0), optax.sgd(0.1))
        >>> grads = jnp.array([3.0, 4.0])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> for key, value in oc.metrics(state).items():
        ...     print(key, value)
        clip_by_global_norm/clipped_fraction 1.0
        clip_by_global_norm/clipped_norm 1.0
        clip_by_global_norm/clipped_steps 1
        clip_by_global_norm/limit 1.0
        clip_by_global_norm/nonfinite_steps 0
        clip_by_global_norm/norm 5.0
    """
    records = find_records(state)
    if not records:
        raise ValueError(
            "`state` holds no clipping metrics. It needs a transformation of "
            "optax_clip with `stats=True` (`clip` and `clip_by_value` default to "
            "`stats=False`). If it was made by another optimizer, `migrate` it first."
        )

    found: dict[str, jax.Array] = {}
    names = {str(keys[-1]) for keys in records}
    used: set[str] = set()
    for keys, entries in records.items():
        name = str(keys[-1])
        if name in used:
            numbered = (f"{keys[-1]}_{number}" for number in itertools.count(1))
            name = next(each for each in numbered if each not in names | used)
        used.add(name)
        device_axes = min(map(jnp.ndim, entries.values()))
        for metric, value in entries.items():
            key, lengths = (
                "/".join(map(str, (name, *metric))),
                jnp.shape(value)[device_axes:],
            )
            if lengths:
                layers = value.reshape(*value.shape[:device_axes], -1)
                rows = jnp.unstack(layers, axis=-1)
                found |= zip(layer_names(key, lengths), rows, strict=True)
            elif not str(metric[0]).startswith("_"):
                found[key] = value
    return found
