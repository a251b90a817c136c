"""A trained network for `evaluate` and `predict`, from a run or published weights."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import jax

from examples.common.run import Run, UsageError
from examples.nfnet import pretrained
from examples.nfnet.checkpoint import Checkpoints
from examples.nfnet.model import Numerics
from examples.nfnet.parallel import Devices
from examples.nfnet.recipe import PRESETS, Recipe, make_optimizer
from examples.nfnet.step import Network, Params, params_of


class Classifier(NamedTuple):
    network: Network
    params: Params
    classes: tuple[str, ...] | None
    """Published weights do not name theirs."""


@dataclasses.dataclass(frozen=True)
class Loading:
    """How to read the weights."""

    size: int | None = None
    """The resolution: by default the recipe's test_size."""
    ema: bool = False
    """Of a run, take the moving average of the weights."""
    numerics: Numerics = "timm"
    """For published weights, whose GELU, epsilon and crop to use."""

    def __post_init__(self) -> None:
        if self.size is not None and self.size < 1:
            raise ValueError(f"size={self.size} must be positive.")


def load(source: str, loading: Loading, devices: Devices) -> Classifier:
    """`source` is a run's directory, a safetensors file or a Hugging Face name."""
    if Path(source).is_dir():
        return _from_run(Path(source), loading, devices)
    if loading.ema:
        raise UsageError(f"ema needs a run's directory, which {source} is not.")
    tensors = pretrained.read_tensors(source)
    variant = pretrained.variant_of(tensors)
    recipe = PRESETS[variant]
    model = pretrained.from_timm_state_dict(tensors, recipe.model, loading.numerics)
    size, margin = loading.size or recipe.test_size, recipe.test_margin
    if loading.numerics == "timm":
        margin = int(size / pretrained.CROP_FRACTIONS[variant]) - size
    recipe = dataclasses.replace(
        recipe, model=model.arch, test_size=size, test_margin=margin
    )
    return Classifier(Network(recipe, model.head.out_features), params_of(model), None)


def _from_run(path: Path, loading: Loading, devices: Devices) -> Classifier:
    settings = Run(path, writes=False).settings()
    if "data" not in settings or not (path / "checkpoints").is_dir():
        raise UsageError(f"{path} holds no checkpoint.")
    classes = tuple(settings.pop("data")["classes"])
    settings["test_size"] = loading.size or settings["test_size"]
    network = Network(Recipe.from_json(settings), len(classes))
    optimizer = make_optimizer(network.recipe, lambda step: 0.0)
    shapes = jax.eval_shape(lambda: network.init(optimizer))
    state, _ = Checkpoints(path, devices, writes=False).restore(shapes)
    return Classifier(network, state.ema if loading.ema else state.params, classes)
