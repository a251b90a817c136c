"""A training loop that rescues itself: `python -m examples.recover FOLDER`.

When the report says that the run is lost, the loop goes back to a safe checkpoint and
skips the batches since. It can be killed at any point, and started again.
"""

import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp

import optax_clip as oc

EVERY = 50  # Updates from one report and checkpoint to the next.
ACCUMULATE = 2
MOST_TRIES = 5
SAME_FAILURE = 1000  # A failure within this many updates of the last one has come back.
START = {"to_step": 0, "next_batch": 0, "rate": 1.0}


def delete(manager: Any, steps: list[int]) -> None:
    for step in steps:  # Orbax moves each to the trash, so none is ever half deleted.
        shutil.rmtree(manager.directory / "trash", ignore_errors=True)
        manager.delete(step)


def resume(manager: Any, like: Any) -> tuple[int, Any, list[dict[str, Any]]]:
    """The latest step and its state, and the rewinds so far. It ends one if need be."""
    log = Path(manager.directory, "rewinds.json")
    if (pending := log.with_suffix(".pending")).exists():
        to_step = json.loads(pending.read_text())[-1]["to_step"]
        delete(manager, [step for step in manager.all_steps() if step > to_step])
        pending.replace(log)
    if not manager.all_steps():
        manager.save(0, args=ocp.args.StandardSave(like))
    step = max(manager.all_steps())
    state = manager.restore(step, args=ocp.args.StandardRestore(like))
    return step, state, json.loads(log.read_text()) if log.exists() else []


def is_kept(step: int, now: int) -> bool:
    """Older checkpoints thin out, since a slow failure is seen long after its onset."""
    return step == 0 or now - step < 4 * EVERY * (step // EVERY & -(step // EVERY))


def train(manager: Any, first: Any, advance: Callable[..., Any], updates: int) -> Any:
    """`advance(state, step, batch, rate)` makes `EVERY` updates, from that batch on."""
    step, state, rewinds = resume(manager, first)
    while step < updates:
        last = rewinds[-1] if rewinds else START
        batch = last["next_batch"] + (step - last["to_step"]) * ACCUMULATE
        state, step = advance(state, step, batch, last["rate"]), step + EVERY
        report = oc.report(state)
        limit = step if report.rewind_to is None else report.rewind_to
        safe = max(x for x in manager.all_steps() if x <= limit)
        if report.status not in ("diverged", "stalled"):
            manager.save(step, args=ocp.args.StandardSave(state))
            old = [x for x in manager.all_steps() if x != safe and not is_kept(x, step)]
            delete(manager, old)
            continue

        tries = sum(step - x["from_step"] < SAME_FAILURE for x in rewinds)
        if tries == MOST_TRIES:
            sys.exit(
                f"Gave up after {tries} rewinds, in {manager.directory}.\n{report}"
            )
        rewind = {
            "from_step": step,
            "to_step": safe,
            "next_batch": batch + 2**tries * EVERY * ACCUMULATE,
            "rate": last["rate"] / 10 if tries else last["rate"],
        }
        print(f"The run {report.status}. Rewinding: {rewind}", flush=True)
        draft = Path(manager.directory, "rewinds.draft")
        draft.write_text(json.dumps([*rewinds, rewind], indent=1))
        draft.replace(draft.with_suffix(".pending"))
        step, state, rewinds = resume(manager, first)
    return state


def main(folder: Path, updates: int = 600) -> None:
    """Fits a small network to data in which batches 500 to 599 are corrupt."""
    tx = oc.protect(optax.adam(0.01), accumulate=ACCUMULATE)

    def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
        x = jax.random.normal(jax.random.key(batch), (64, 4))
        y = jnp.where((batch >= 500) & (batch < 600), 30, jnp.sin(x[:, 0] + x[:, 1]))
        return jnp.mean((jnp.tanh(x @ params["body"]) @ params["head"] - y) ** 2)

    @jax.jit
    def advance(state: Any, step: int, first_batch: int, rate: float) -> Any:
        def train_step(i: jax.Array, state: Any) -> Any:
            params, opt_state = state
            loss, grads = jax.value_and_grad(loss_fn)(params, first_batch + i)
            changes, opt_state = tx.update(grads, opt_state, params, value=loss)
            return optax.tree.add_scale(params, rate, changes), opt_state

        return jax.lax.fori_loop(0, EVERY * ACCUMULATE, train_step, state)

    body = jax.random.normal(jax.random.key(0), (4, 32)) / 2
    params = {"body": body, "head": jnp.zeros(32)}
    options = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False,
        cleanup_tmp_directories=True,
        todelete_subdir="trash",
    )
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        print(oc.report(train(manager, (params, tx.init(params)), advance, updates)))


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "runs/recover"))
