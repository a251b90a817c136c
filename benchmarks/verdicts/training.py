"""Plans the runs, trains them, and labels each by its loss on held-out data."""

import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_clip as oc
from benchmarks.verdicts.models import MODELS, STEPS, Model, Params
from benchmarks.verdicts.moving_targets import TASKS
from examples.common.run import write_atomically

_BATCH, _HELD_OUT = 16, 1024
BENIGN = ("plain", "restarts", "change of data", "noisy loss", "bad batches")
FAULTS = (
    "high rate",
    "rate jumps",
    "slow blow-up",
    "NaN for good",
    "dead gradient",
    "noisy collapse",
)


class Plan(NamedTuple):
    """What is done to a run in each step."""

    rate: np.ndarray
    """The factor on the model's learning rate."""
    change: np.ndarray
    batch_size: np.ndarray
    has_wrong_targets: np.ndarray
    has_nan_weight: np.ndarray
    stuck_at: np.ndarray


class Run(NamedTuple):
    model: str
    scenario: str
    norms: np.ndarray
    losses: np.ndarray
    damage: float
    """The last held-out loss, where 0 is that of the plain run and 1 an untrained's."""
    first_bad_step: int | None
    """For a sudden fault, the first step whose loss or gradient it can touch."""

    @property
    def truth(self) -> str:
        """It depends on no logged loss or norm."""
        if not self.damage < 0.5:
            return "failed"
        return "damaged" if self.scenario in FAULTS and self.damage >= 0.1 else "sound"


def plan(name: str, scenario: str, seed: int) -> tuple[Plan, int | None]:
    """The plan, and `Run.first_bad_step`."""
    rng = np.random.default_rng([seed, *f"{name} {scenario}".encode()])
    step, start = np.arange(STEPS), int(rng.integers(300, STEPS - 200))
    is_after, never = step >= start, np.zeros(STEPS, bool)
    warm_up, factor = np.minimum((step + 1) / 100, 1), 10 ** rng.uniform(1.5, 3)

    def cosine(period: int) -> np.ndarray:
        return warm_up * (0.55 + 0.45 * np.cos(np.pi * (step % period) / period))

    rate = cosine(STEPS)
    noisy = {"batch_size": np.full(STEPS, 2), "rate": rate / 2}
    changes: dict[str, Any] = {
        "plain": {},
        "restarts": {"rate": 2 * cosine(int(rng.integers(200, 750)))},
        "change of data": {"change": rng.uniform(0.1, 0.5) * is_after},
        "noisy loss": noisy,
        "bad batches": {"has_wrong_targets": rng.random(STEPS) < 0.005},
        "high rate": {"rate": rate * factor},
        "rate jumps": {"rate": rate * factor**is_after},
        "slow blow-up": {
            "rate": rate * (3 * factor) ** (is_after * (step - start) / (STEPS - start))
        },
        "NaN for good": {"has_nan_weight": is_after},
        "dead gradient": {"stuck_at": np.where(is_after, 0, np.nan)},
        "noisy collapse": noisy | {"stuck_at": np.where(is_after, 0.05, np.nan)},
    }
    plain = Plan(
        rate,
        np.zeros(STEPS),
        np.full(STEPS, _BATCH),
        never,
        never,
        np.full(STEPS, np.nan),
    )
    first = dict.fromkeys(["NaN for good", "dead gradient", "noisy collapse"], start)
    first["rate jumps"] = start + 1
    return plain._replace(**changes[scenario]), first.get(scenario)


def batch_loss(
    model: Model, params: Params, key: jax.Array, now: Plan, size: int = _BATCH
) -> Any:
    x, y = jax.vmap(model.example, (0, None))(jax.random.split(key, size), now.change)
    y = jnp.where(now.has_wrong_targets, y[::-1], y)
    params = params | {
        "head": params["head"] * jnp.where(now.has_nan_weight, np.nan, 1)
    }
    losses = jax.vmap(model.example_loss, (None, 0, 0, None))(
        params, x, y, now.stuck_at
    )
    return losses.mean(where=np.arange(size) < now.batch_size)


@functools.partial(jax.jit, static_argnums=0)
def held_out_loss(
    name: str, key: jax.Array, params: Params, whole: Plan, step: int = -1
) -> jax.Array:
    """The loss on many clean examples of the data in a step."""
    clean: dict[str, Any] = {"batch_size": _HELD_OUT, "has_wrong_targets": False}
    now = jax.tree.map(lambda x: x[step], whole)._replace(**clean)
    return batch_loss(MODELS[name], params, key, now, _HELD_OUT)


@functools.partial(jax.jit, static_argnums=0)
def _train(name: str, seed: int, limit: float, whole: Plan) -> dict[str, jax.Array]:
    model = MODELS[name]
    tx = optax.chain(oc.clip_by_global_norm(limit), model.optimizer)
    for_params, for_batches, for_held_out = jax.random.split(jax.random.key(seed), 3)

    def step(carry: Any, inputs: Any) -> Any:
        (params, state), (key, now) = carry, inputs
        loss, grads = jax.value_and_grad(batch_loss, 1)(model, params, key, now)
        updates, state = tx.update(grads, state)
        params = optax.tree.add_scale(params, -model.rate * now.rate, updates)
        return (params, state), (oc.global_norm(grads), loss)

    first = model.init(for_params)
    (last, _), (norms, losses) = jax.lax.scan(
        step, (first, tx.init(first)), (jax.random.split(for_batches, STEPS), whole)
    )
    ends = {
        "untrained": held_out_loss(name, for_held_out, first, whole, 0),
        "trained": held_out_loss(name, for_held_out, last, whole),
    }
    return {"norms": norms, "losses": losses, **ends}


def _recorded(name: str, scenario: str, seed: int, out: Path) -> dict[str, np.ndarray]:
    path = out / f"{name}_{scenario.replace(' ', '_')}_{seed}.npz"
    if not path.exists():
        if name in TASKS:
            arrays = TASKS[name](seed)
        else:
            limit = 1.0 if seed % 2 else 1e30  # Runs with an odd seed are clipped.
            arrays = _train(name, seed, limit, plan(name, scenario, seed)[0])
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        write_atomically(path, content.getvalue())
    with np.load(path) as arrays:
        return dict(arrays)


def runs(seeds: Sequence[int], out: Path) -> Iterator[Run]:
    """Every model in every scenario. A run is trained unless `out` holds it."""
    out.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        for seed in seeds:
            plain = _recorded(name, "plain", seed, out)
            progress = plain["untrained"] - plain["trained"]
            for scenario in BENIGN + FAULTS:
                run = _recorded(name, scenario, seed, out)
                damage = float((run["trained"] - plain["trained"]) / progress)
                first = plan(name, scenario, seed)[1]
                yield Run(name, scenario, run["norms"], run["losses"], damage, first)
    for name, seed in itertools.product(TASKS, seeds):
        run = _recorded(name, "plain", seed, out)
        damage = float(run["trained"] / run["untrained"])
        yield Run(name, name, run["norms"], run["losses"], damage, None)
