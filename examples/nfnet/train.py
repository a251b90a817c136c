"""The training loop."""

import dataclasses
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax
from jax.experimental import multihost_utils
from tqdm import tqdm

from examples.common.plot import Panel, plot_runs
from examples.common.run import Record, Run, UsageError
from examples.nfnet import data, pretrained
from examples.nfnet.batches import training_batches
from examples.nfnet.checkpoint import Checkpoints
from examples.nfnet.evaluate import make_evaluator
from examples.nfnet.parallel import Devices, Mode
from examples.nfnet.recipe import Recipe, make_optimizer, make_schedule
from examples.nfnet.step import Network, Params, State, params_of

PANELS = (
    Panel("loss", "Training loss", log=True),
    Panel("clip/norm", "Gradient norm before clipping", log=True),
    Panel("clip/clipped_fraction", "Clipped share"),
    Panel("top1", "Held-out accuracy"),
)


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a recipe is run. These may change when a run resumes."""

    out: Path = Path("runs/nfnet")
    """The run's directory. Give it again to resume."""
    parallel: Mode = "pmap"
    """pmap and jit split the batch; fsdp also splits weights and optimizer state."""
    devices: int | None = None
    """How many of each host's devices to use: by default all, or two on a CPU."""
    accumulate: int = 1
    """Take each batch's gradient in this many parts, to save memory."""
    workers: int | None = None
    """Processes that decode images: by default one per core for a large folder."""
    checkpoint_every: int = 200
    evaluate_every: int = 1000

    def __post_init__(self) -> None:
        for name in ("accumulate", "checkpoint_every", "evaluate_every"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name}={getattr(self, name)} must be at least 1.")
        if (self.workers or 0) < 0:
            raise ValueError(f"workers={self.workers} must be at least 0.")


class Outcome(NamedTuple):
    records: list[Record]
    """The whole log. Unless the run diverged, the last record has its scores."""
    diverged: bool
    summary: str


class Unreadable(list[str]):
    """Names each skipped image once."""

    def report(self, message: str) -> None:
        if message not in self:
            self.append(message)
            tqdm.write(f"Skipped an unreadable image: {message}", sys.stderr)


def train(recipe: Recipe, execution: Execution) -> Outcome:
    """Starts or resumes the run in `execution.out`."""
    devices = Devices(execution.parallel, execution.devices)
    if recipe.batch_size % (len(devices.all) * execution.accumulate):
        raise UsageError(
            f"batch_size={recipe.batch_size} does not divide among {len(devices.all)} "
            f"devices with accumulate={execution.accumulate}."
        )
    images, held_out = data.load(recipe.data)
    network = Network(recipe, len(images.classes))
    optimizer = make_optimizer(recipe, make_schedule(recipe, len(images)))
    shapes = _check_optimizer(network, optimizer)
    run = Run(execution.out, writes=devices.host == 0)
    # A wrong name for the weights must fail before the directory is claimed.
    weights = None if (run.path / "checkpoints").exists() else _pretrained_body(recipe)
    _claim(run, _settings(recipe, images, held_out), devices)

    with run.lock():
        checkpoints, unreadable = Checkpoints(run.path, devices), Unreadable()
        if checkpoints.latest is None:
            state = network.init(optimizer, weights or _pretrained_body(recipe))
        else:
            state, unreadable[:] = checkpoints.restore(shapes)
            tqdm.write(f"Resuming {run.path} at step {state.step}.", sys.stderr)
        del weights
        state = devices.for_step(state)
        steps = range(int(state.step), recipe.steps(len(images)))
        run.rewind(steps.start)

        step = devices.make_step(network, optimizer, state, execution.accumulate)
        evaluate = make_evaluator(
            network,
            held_out,
            devices,
            recipe.batch_size // execution.accumulate,
            unreadable.report,
            execution.workers,
        )
        batches = training_batches(
            images,
            recipe,
            steps,
            host=devices.host,
            hosts=devices.hosts,
            workers=execution.workers,
        )
        diverged = False
        with tqdm(
            desc=recipe.clip,
            initial=steps.start,
            total=steps.stop,
            disable=devices.host > 0,
        ) as progress:
            for done, (batch, skipped) in enumerate(batches, steps.start + 1):
                for message in skipped:
                    unreadable.report(message)
                previous, (state, metrics) = state, step(state, batch)
                record = {"step": done, **jax.device_get(metrics)}
                # Only now is the previous state's loss known, and so if it is good.
                is_good = record["loss"] < 10 * math.log(network.num_classes + 1)
                if is_good and (done - 1) % execution.checkpoint_every == 0:
                    checkpoints.save(previous, unreadable)
                del previous
                if done % execution.evaluate_every == 0 or done == steps.stop:
                    record |= evaluate({"": state.params, "ema_": state.ema})
                run.log(record)
                progress.set_postfix(loss=f"{record['loss']:.3g}", refresh=False)
                progress.update()
                if diverged := not math.isfinite(record["loss"] + record.get("nll", 0)):
                    break
        if not diverged:
            checkpoints.save(state, unreadable)
        if devices.host > 0:
            return Outcome([], diverged, "")
        records = run.records()
        plot_runs({recipe.clip: records}, PANELS, run.path / "plot.png")
    summary = _summary(records[-1], diverged, checkpoints.latest, len(unreadable))
    return Outcome(records, diverged, summary)


def describe_scores(scores: Record, prefix: str = "") -> str:
    return f"top-1 {scores[prefix + 'top1']:.2%}, top-5 {scores[prefix + 'top5']:.2%}"


def _summary(last: Record, diverged: bool, kept: int | None, unreadable: int) -> str:
    if diverged:
        text = f"Diverged at step {last['step']}: the loss is not finite."
        if kept is not None:
            text += f" The last good checkpoint, of step {kept}, is kept."
    else:
        text = (
            f"Held-out {describe_scores(last)} (EMA: {describe_scores(last, 'ema_')}) "
            f"on {last['images']} images, after {last['step']} steps."
        )
    return text + (f" Unreadable images skipped: {unreadable}." if unreadable else "")


def _check_optimizer(
    network: Network, optimizer: optax.GradientTransformation
) -> State:
    """Gives the state's shapes, and finds bad patterns before anything is written."""
    try:
        return jax.eval_shape(lambda: network.init(optimizer))
    except ValueError as error:
        raise UsageError(str(error)) from error


def _settings(recipe: Recipe, images: data.Split, held_out: data.Split) -> Record:
    # The data is known by its content, so that its folder may move.
    return dataclasses.asdict(recipe) | {
        "data": {
            "train": images.fingerprint(),
            "held_out": held_out.fingerprint(),
            "classes": images.classes,
        }
    }


def _claim(run: Run, settings: dict[str, Any], devices: Devices) -> None:
    if devices.hosts > 1:  # All hosts look before one writes, so all refuse together.
        Run(run.path, writes=False).claim(settings)
        multihost_utils.sync_global_devices("claim")
    if devices.host == 0:
        run.claim(settings)


def _pretrained_body(recipe: Recipe) -> Params | None:
    if recipe.init_from is None:
        return None
    if recipe.channels != 3:
        raise UsageError("init_from needs RGB: give pixel_mean three values.")
    tensors = pretrained.read_tensors(recipe.init_from)
    params = params_of(pretrained.from_timm_state_dict(tensors, recipe.model))
    del params["head"]
    return params
