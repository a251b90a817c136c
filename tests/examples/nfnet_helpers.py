"""A tiny recipe, and files as people have them."""

import dataclasses
import zlib

import numpy as np
from flax import nnx
from PIL import Image

from examples.nfnet import NFNet
from examples.nfnet.augment import Augmentation
from examples.nfnet.model import Architecture
from examples.nfnet.pretrained import timm_name
from examples.nfnet.recipe import PRESETS

TINY_MODEL = Architecture(
    stem_widths=(16,),
    stem_strides=(2,),
    widths=(8,),
    depths=(1,),
    group_width=4,
    dropout=0.1,
)
# 22 steps, with randomness in both the data and the network.
TINY = dataclasses.replace(
    PRESETS["small"],
    model=TINY_MODEL,
    augment=Augmentation(min_area=1, flip=False, cutmix=False, randaugment_layers=0),
    batch_size=32,
    epochs=0.5,
    warmup_epochs=0.05,
    base_rate=12.0,
)


def flags(settings, prefix="--"):
    """The command line that gives a dataclass's every field."""
    words = []
    for field in dataclasses.fields(settings):
        name, value = (
            prefix + field.name.replace("_", "-"),
            getattr(settings, field.name),
        )
        if dataclasses.is_dataclass(value):
            words += flags(value, f"{name}.")
        elif isinstance(value, bool):
            words.append(name if value else name.replace(prefix, f"{prefix}no-", 1))
        else:
            words += [name, *map(str, value if isinstance(value, tuple) else [value])]
    return words


def normal(key, shape):
    return np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)


def timm_tensors(shapes):
    """Weights that anyone can make again, from Flax's shapes to timm's layout."""
    tensors = {}
    for key, shape in shapes.items():
        z = normal(key, shape)
        if key.endswith("weight"):
            x = z / np.sqrt(np.prod(shape[:-1]))
            x = x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T
            x = x[..., None, None] if "attn_last" in key else x
        else:
            x = 0.1 * z + (not key.endswith("bias"))
            x = x[:, None, None, None] if key.endswith(".gain") else x
        tensors[key] = np.array(x, np.float32, order="C")
    return tensors


def timm_tensors_for(arch, classes):
    model = nnx.eval_shape(lambda: NFNet(arch, classes, rngs=nnx.Rngs(0)))
    flat = nnx.to_flat_state(nnx.state(model))
    return timm_tensors({timm_name(path, arch): x.shape for path, x in flat})


COLOURS = {"blue": (0, 0, 255), "red": (255, 0, 0)}


def write_folder(root, colours=COLOURS, train=8, val=3):
    """One class per colour, as JPEGs of several sizes."""
    for split, count in [("train", train), ("val", val)]:
        for name, colour in colours.items():
            (root / split / name).mkdir(parents=True)
            for i in range(count):
                image = Image.new("RGB", (20 + i, 30 - i), colour)
                image.save(root / split / name / f"{i}.JPEG")
    return root
