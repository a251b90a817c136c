"""Train NFNets with adaptive gradient clipping. Each command has its own --help."""

import argparse
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal

import jax
import numpy as np
import tyro

from examples.common.plot import plot_runs
from examples.common.run import UsageError
from examples.nfnet import ablate as ablation
from examples.nfnet import classifier, data
from examples.nfnet import train as training
from examples.nfnet.augment import evaluation_view
from examples.nfnet.classifier import Loading
from examples.nfnet.evaluate import make_evaluator
from examples.nfnet.parallel import Devices
from examples.nfnet.recipe import PRESETS, Recipe
from examples.nfnet.train import Execution

_FLAT = tyro.conf.arg(name="")
Preset = Literal[
    "small", "narrow", "F0", "F1", "F2", "F3", "F4", "F5", "F6", "nf_resnet50"
]


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Several hosts, each running this command on a shared run directory."""

    coordinator: str | None = None
    """HOST:PORT of host 0, or "auto" on Cloud TPU, Slurm and Open MPI."""
    hosts: int | None = None
    host: int | None = None
    """This host's number, from 0."""

    def join(self) -> None:
        given = [value is not None for value in dataclasses.astuple(self)]
        if self.coordinator == "auto":
            jax.distributed.initialize(None, self.hosts, self.host)
        elif all(given):
            jax.distributed.initialize(
                self.coordinator,
                self.hosts,
                self.host,
                cluster_detection_method="deactivate",
            )
        elif any(given):
            raise UsageError("--coordinator, --hosts and --host go together.")


def _train_command(name: str) -> Callable[..., int]:
    def train(
        preset: Preset = "small",
        recipe: Annotated[Recipe, _FLAT] = PRESETS[name],
        *,
        execution: Annotated[Execution, _FLAT],
        cluster: Annotated[Cluster, _FLAT],
    ) -> int:
        """Train a network, or resume its run.

        Args:
            preset: Sets the defaults of the recipe's flags.
        """
        _simulate_devices(execution.devices or 2)
        cluster.join()
        outcome = training.train(recipe, execution)
        if jax.process_index() == 0:
            print(f"{outcome.summary}\nThe log and a plot are in {execution.out}.")
        return int(outcome.diverged)

    return train


def demo(out: Path = Path("runs/demo"), epochs: float = PRESETS["small"].epochs) -> int:
    """Train a small NFNet on digits with and without AGC, and plot both.

    Args:
        out: Gets demo.png, and a new directory with the two runs.
        epochs: The length of each run.
    """
    _simulate_devices(2)
    try:
        recipe = dataclasses.replace(PRESETS["small"], epochs=epochs)
    except ValueError as error:
        raise UsageError(str(error)) from None
    out.mkdir(parents=True, exist_ok=True)
    runs = Path(tempfile.mkdtemp(prefix="runs-", dir=out))
    print(f"Training under pmap on {jax.devices()}.")
    outcomes = {
        label: training.train(each, Execution(runs / each.clip, evaluate_every=10))
        for label, each in [
            ("with AGC", recipe),
            ("without", dataclasses.replace(recipe, clip="none")),
        ]
    }
    records = {label: outcome.records for label, outcome in outcomes.items()}
    plot_runs(records, training.PANELS, out / "demo.png")
    for label, outcome in outcomes.items():
        print(f"{label:>8}: {outcome.summary}")
    print(f"The plot is {out / 'demo.png'}, and the logs are in {runs}.")
    return 0


def evaluate(
    source: str,
    /,
    data_name: Annotated[str, tyro.conf.arg(name="data")],
    loading: Annotated[Loading, _FLAT],
    batch_size: int = 64,
) -> int:
    """Report top-1 and top-5 accuracy over every held-out image.

    Args:
        source: A run's directory, a safetensors file, or a Hugging Face name.
        data_name: digits, fashion_mnist, or a folder of classes or with val/.
        batch_size: Images at a time.
    """
    if batch_size < 1:
        raise UsageError(f"batch_size={batch_size} must be positive.")
    split, devices = data.load_held_out(data_name), Devices("jit")
    network, params, classes = classifier.load(source, loading, devices)
    if len(split.classes) != network.num_classes:
        raise UsageError(
            f"{data_name} has {len(split.classes)} classes, but {source} has "
            f"{network.num_classes}."
        )
    if classes is not None and classes != split.classes:
        unknown = sorted({*split.classes} - {*classes})
        raise UsageError(f"{source} was not trained on the classes {unknown}.")
    report = training.Unreadable().report
    scores = make_evaluator(network, split, devices, batch_size, report)({"": params})
    print(
        f"Held-out {training.describe_scores(scores)} on {scores['images']} images. "
        f"Unreadable images skipped: {scores['unreadable']}."
    )
    return 0


def predict(
    source: str, images: list[Path], /, loading: Annotated[Loading, _FLAT]
) -> int:
    """Print each image's five likeliest classes.

    Args:
        source: A run's directory, a safetensors file, or a Hugging Face name.
        images: Image files.
    """
    if not images:
        raise UsageError("Give at least one image.")
    network, params, classes = classifier.load(source, loading, Devices("jit", 1))
    recipe, logits = network.recipe, jax.jit(network.logits)
    names = classes or [f"class {i}" for i in range(network.num_classes)]
    unreadable = training.Unreadable()
    for path in images:
        try:
            image = data.read_image(path, recipe.channels)
        except data.UnreadableImage as error:
            unreadable.report(str(error))
            continue
        pixels = evaluation_view(image, recipe.test_size, recipe.test_margin)
        chances = np.asarray(jax.nn.softmax(logits(params, pixels[None])[0]))
        best = (f"{names[i]} {chances[i]:.1%}" for i in np.argsort(-chances)[:5])
        print(f"{path}: {', '.join(best)}")
    if unreadable:
        print(f"Unreadable images skipped: {len(unreadable)}.")
    return int(bool(unreadable))


def ablate(
    out: Path = Path("runs/ablation"),
    batch_sizes: tuple[int, ...] = (256, 1024, 4096),
    focus: int = 1024,
    seeds: int = 3,
    epochs: float = PRESETS["narrow"].epochs,
) -> int:
    """Repeat the paper's AGC experiment on Fashion-MNIST, or resume it.

    Args:
        out: Gets one line of metrics.jsonl per cell, and ablation.png.
        batch_sizes: Each runs without clipping and with the paper's five thresholds.
        focus: The batch size at which the other kinds of clipping are compared.
        seeds: For the cells that carry the conclusion. The others get one.
        epochs: The length of each cell.
    """
    sizes = (*batch_sizes, focus)
    if min(*sizes, seeds, epochs) <= 0 or any(n % ablation.PART for n in sizes):
        raise UsageError(
            f"batch_sizes={batch_sizes} and focus={focus} must be multiples of "
            f"{ablation.PART}, and seeds={seeds} and epochs={epochs} positive."
        )
    base = dataclasses.replace(PRESETS["narrow"], epochs=epochs, warmup_epochs=0)
    results = ablation.ablate(base, ablation.plan(sizes, focus, seeds), out)
    ablation.plot(results, focus, out / "ablation.png")
    print(f"{ablation.table(results)}\nThe plot is {out / 'ablation.png'}.")
    return 0


def _simulate_devices(count: int) -> None:
    """Splits the CPU, unless the user has. An accelerator still takes precedence."""
    is_set = "device_count" in os.environ.get("XLA_FLAGS", "")
    if not is_set and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", count)


def main(argv: Sequence[str] | None = None) -> int:
    # The preset is read first, because it decides the other flags' defaults.
    early = argparse.ArgumentParser("train", add_help=False, allow_abbrev=False)
    early.add_argument("--preset", choices=PRESETS, default="small")
    train = _train_command(early.parse_known_args(argv)[0].preset)
    try:
        return tyro.extras.subcommand_cli_from_dict(
            {f.__name__: f for f in (train, demo, evaluate, predict, ablate)},
            prog="python -m examples.nfnet",
            description=__doc__,
            args=argv,
        )
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
