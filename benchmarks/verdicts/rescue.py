"""How often the loop of `examples/recover.py` rescues a run, and what that costs."""

import collections
import contextlib
import functools
import io
import json
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from tqdm import tqdm

import optax_clip as oc
from benchmarks.verdicts.models import MODELS, STEPS
from benchmarks.verdicts.training import BENIGN, Plan, batch_loss, held_out_loss, plan
from examples import recover
from examples.recover import ACCUMULATE, EVERY

SEEDS = {"tuning": range(3), "reported": range(200, 207)}
FAULTS = ("corrupt batches", "NaN weights", "rate jumps", "slow blow-up")
_MOST_BATCHES = 10 * STEPS * ACCUMULATE


class Result(NamedTuple):
    scenario: str
    damage: float
    """As in the study of verdicts. It is NaN if the loop gave up."""
    unaided_damage: float
    rewinds: list[dict[str, Any]]


class InMemoryManager:
    """Stands in for Orbax's, whose files would take most of the study's time."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.states = directory, dict[int, Any]()
        self.all_steps, self.delete = self.states.keys, self.states.pop

    def save(self, step: int, args: Any) -> None:
        self.states[step] = args.item

    def restore(self, step: int, args: Any) -> Any:
        return self.states[step]


def _faults(name: str, scenario: str, seed: int) -> tuple[Plan, np.ndarray, int]:
    """The plan by update, the batches with wrong targets, and that of a NaN weight."""
    rng = np.random.default_rng([seed, *f"{name} {scenario}".encode()])
    is_new = scenario in FAULTS[:2]
    by_update, _ = plan(name, "plain" if is_new else scenario, seed)
    start = int(rng.integers(300, STEPS - 200)) * ACCUMULATE
    is_wrong = rng.random(_MOST_BATCHES) < by_update.has_wrong_targets.mean()
    if scenario == "corrupt batches":
        is_wrong[start : start + rng.integers(100, 400) * ACCUMULATE] = True
    return by_update, is_wrong, start if scenario == "NaN weights" else -1


def _protected(name: str, limit: Any) -> optax.GradientTransformationExtraArgs:
    return oc.protect(MODELS[name].optimizer, limit, accumulate=ACCUMULATE)


@functools.partial(jax.jit, static_argnums=0)
def _advance(
    name: str, seed: int, faults: Any, state: Any, step: int, batch: int, rate: float
) -> Any:
    (by_update, is_wrong, nan_at), model = faults, MODELS[name]
    tx = _protected(name, jnp.where(seed % 2, 1.0, 1e30))

    def train_step(i: jax.Array, state: Any) -> Any:
        params, opt_state = state
        now = Plan(*(x[step + i // ACCUMULATE] for x in by_update))
        now = now._replace(has_wrong_targets=is_wrong[batch + i])
        params["head"] *= jnp.where(batch + i == nan_at, np.nan, 1)
        key = jax.random.fold_in(jax.random.key(seed), batch + i)
        loss, grads = jax.value_and_grad(batch_loss, 1)(model, params, key, now)
        updates, opt_state = tx.update(grads, opt_state, value=loss)
        size = -model.rate * now.rate * rate
        return optax.tree.add_scale(params, size, updates), opt_state

    return jax.lax.fori_loop(0, EVERY * ACCUMULATE, train_step, state)


def _results(name: str, seed: int) -> Iterator[Result]:
    for_params, for_held_out = jax.random.split(jax.random.key(seed + 2**20))
    params = MODELS[name].init(for_params)
    first = params, _protected(name, 1.0).init(params)
    held_out = functools.partial(held_out_loss, name, for_held_out)
    plain = None
    for scenario in BENIGN + FAULTS:
        faults = jax.device_put(_faults(name, scenario, seed))
        advance = functools.partial(_advance, name, seed, faults)
        with tempfile.TemporaryDirectory() as folder:
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    aided = recover.train(
                        InMemoryManager(Path(folder)), first, advance, STEPS
                    )
            except SystemExit:
                aided = [optax.tree.full_like(params, np.nan)]
            log = Path(folder, "rewinds.json")
            rewinds = json.loads(log.read_text()) if log.exists() else []
        unaided = first if rewinds else aided
        for step in range(0, STEPS if rewinds else 0, EVERY):
            unaided = advance(unaided, step, step * ACCUMULATE, 1.0)
        losses = np.array([held_out(x[0], faults[0]) for x in (aided, unaided, first)])
        plain = losses if plain is None else plain
        damages = (losses[:2] - plain[1]) / (plain[2] - plain[1])
        yield Result(scenario, damages[0], damages[1], rewinds)


def table(results: Sequence[Result]) -> Iterator[str]:
    by_scenario = collections.defaultdict(list)
    for result in results:
        kind = "**all faults**" if result.scenario in FAULTS else "sound runs"
        by_scenario[kind].append(result)
        if result.scenario in FAULTS:
            by_scenario[result.scenario].append(result)
    yield (
        "| scenario | runs | rewound | unaided: sound | failed | with the loop: sound "
        "| failed | gave up | updates repeated: median | most |"
    )
    yield "|---|" + "--:|" * 9
    for scenario in (*FAULTS, "**all faults**", "sound runs"):
        runs = by_scenario[scenario]
        costs = [
            sum(x["from_step"] - x["to_step"] for x in run.rewinds)
            for run in runs
            if run.rewinds
        ]
        cells = [scenario, len(runs), len(costs)]
        for damages in zip(*((x.unaided_damage, x.damage) for x in runs), strict=True):
            cells += sum(x < 0.1 for x in damages), sum(not x < 0.5 for x in damages)
        cells.append(sum(np.isnan(x.damage) and bool(x.rewinds) for x in runs))
        cells += f"{statistics.median(costs or [0]):g}", max(costs, default=0)
        yield f"| {' | '.join(map(str, cells))} |"


def rescue(seeds: Literal["reported", "tuning"] = "reported") -> None:
    """Train small models with and without the loop, and compare their held-out losses.

    Args:
        seeds: The loop's constants were chosen on the tuning seeds alone.
    """
    pairs = [(name, seed) for name in MODELS for seed in SEEDS[seeds]]
    results = [result for pair in tqdm(pairs) for result in _results(*pair)]
    print(*table(results), sep="\n")


if __name__ == "__main__":
    tyro.cli(rescue, prog="python -m benchmarks.verdicts.rescue")
