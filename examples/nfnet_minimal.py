"""Adaptive gradient clipping in a Flax training loop: an NFNet on 8x8 digits.

    python -m examples.nfnet_minimal

To use it elsewhere, copy this file and examples/nfnet/model.py.
"""

import functools
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from tqdm import trange

import optax_clip as oc
from examples.nfnet.model import ARCHITECTURES, Architecture, NFNet

Tree = Any


def digits() -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Returns standardised images and labels, as a training set and a held-out set."""
    raw = load_digits()
    images = raw.images[..., None].astype(np.float32)
    is_held_out = np.arange(len(images)) % 5 == 0
    training = images[~is_held_out]
    images = (images - training.mean()) / training.std()
    return (
        (images[~is_held_out], raw.target[~is_held_out]),
        (images[is_held_out], raw.target[is_held_out]),
    )


def train(
    architecture: Architecture = ARCHITECTURES["small"],
    steps: int = 120,
    batch_size: int = 256,
    peak_rate: float = 0.4,
    clipping: float = 0.01,
) -> tuple[float, oc.Report]:
    """Trains on this host's devices, and returns the held-out accuracy and a report.

    Args:
        architecture: The network's shape.
        steps: The number of updates.
        batch_size: Images in one update, rounded down to divide among the devices.
        peak_rate: The learning rate after the warm-up.
        clipping: AGC's threshold.
    """
    (images, labels), (test_images, test_labels) = digits()
    graph, params = nnx.split(NFNet(architecture, 10, channels=1, rngs=nnx.Rngs(0)))

    schedule = optax.warmup_cosine_decay_schedule(0.0, peak_rate, steps // 10, steps)
    sgd = optax.chain(
        optax.add_decayed_weights(2e-5, mask=oc.select("kernel")),
        optax.sgd(schedule, momentum=0.9, nesterov=True),
    )
    # No unit's gradient may exceed 1% of the norm of that unit's weights.
    # As in the paper, the classifier's kernel is left unclipped.
    mask = oc.select(exclude="head/kernel")
    agc = oc.adaptive_grad_clip(clipping, mask=mask, stats="details")
    optimizer = oc.protect(sgd, clip=agc)
    state = optimizer.init(params)

    def logits_of(params: Tree, images: jax.Array) -> jax.Array:
        return nnx.merge(graph, params)(images)

    def loss_fn(params: Tree, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = logits_of(params, images)
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
        return optax.softmax_cross_entropy(logits, targets).mean()

    # Every device gets the same weights and state, and its own part of the batch.
    @functools.partial(
        jax.pmap, axis_name="devices", in_axes=(None, None, 0, 0), out_axes=None
    )
    def step(params: Tree, state: Tree, images: jax.Array, labels: jax.Array) -> Tree:
        loss, grads = jax.value_and_grad(loss_fn)(params, images, labels)
        # Average first, so that the clipper sees the gradient of the whole batch.
        loss, grads = jax.lax.pmean((loss, grads), "devices")
        # AGC compares each gradient with its weights, so `update` needs `params`.
        updates, state = optimizer.update(grads, state, params, value=loss)
        return optax.apply_updates(params, updates), state, loss

    rng, devices = np.random.default_rng(0), jax.local_device_count()
    with trange(steps) as progress:
        for _ in progress:
            rows = rng.choice(len(images), (devices, batch_size // devices), False)
            params, state, loss = step(params, state, images[rows], labels[rows])
            clipped = oc.metrics(state)["adaptive_grad_clip/clipped_fraction"]
            progress.set_postfix(loss=f"{loss:.3f}", clipped=f"{clipped:.0%}")

    logits = jax.jit(logits_of)(params, test_images)
    return float((logits.argmax(1) == test_labels).mean()), oc.report(state)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)  # A GPU or TPU takes precedence.
    accuracy, report = train()
    print(f"Held-out accuracy: {accuracy:.1%}\n\n{report}")
