"""Three tiny models, each with a task whose examples never repeat.

Their ReLUs leak. Otherwise nearly every failure would kill all units, and a gradient of
exactly zero is the easiest end to tell.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

Params = dict[str, jax.Array]
STEPS = 1500
_WIDTH, _CLASSES, _LENGTH = 16, 16, 8
_TEACHERS = np.random.default_rng(0).normal(size=(2, _CLASSES, _CLASSES))


class Model(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    example: Callable[..., tuple[jax.Array, jax.Array]]
    """Draws an input and a target, from a key and how far the data has changed."""
    features: Callable[[Params, jax.Array], jax.Array]
    loss: Callable[[jax.Array, jax.Array], jax.Array]
    optimizer: optax.GradientTransformation
    rate: float

    def init(self, key: jax.Array) -> Params:
        keys = jax.random.split(key, len(self.shapes))
        return {
            name: jax.random.normal(key, shape) / np.sqrt(shape[0])
            for key, (name, shape) in zip(keys, self.shapes.items(), strict=True)
        }

    def example_loss(
        self, params: Params, x: jax.Array, y: jax.Array, stuck_at: ArrayLike
    ) -> jax.Array:
        """Unless `stuck_at` is NaN, all of the last layer's units have that value."""
        features = jax.nn.leaky_relu(self.features(params, x), 0.1)
        features = jnp.where(jnp.isnan(stuck_at), features, stuck_at)
        return self.loss(features @ params["head"], y).mean()


def _teacher(change: jax.Array) -> jax.Array:
    """Changed data follows other rules in part, and is harder to predict."""
    first, second = jnp.asarray(_TEACHERS, jnp.float32)
    return (1 - change) * first + change * second


def _labelled_point(key: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    for_x, for_y = jax.random.split(key)
    x = jax.random.normal(for_x, [_CLASSES])
    return x, jax.random.categorical(for_y, x @ _teacher(change))


def _mlp(params: Params, x: jax.Array) -> jax.Array:
    return jax.nn.leaky_relu(x @ params["first"], 0.1) @ params["second"]


def _markov_text(key: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each token depends on the last two."""
    table = 2.5 * _teacher(change)
    tokens = [jnp.int32(0), jnp.int32(0)]
    for noise in jax.random.gumbel(key, (_LENGTH + 1, _CLASSES)):
        tokens.append(jnp.argmax(table[tokens[-1]] + table.T[tokens[-2]] / 2 + noise))
    text = jnp.stack(tokens[2:])
    return text[:-1], text[1:]


def _transformer(params: Params, tokens: jax.Array) -> jax.Array:
    def normed(x: jax.Array) -> jax.Array:
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)

    x = jax.nn.one_hot(tokens, _CLASSES) @ params["embedding"] + params["positions"]
    query, key, value = jnp.split(normed(x) @ params["attention"], 3, -1)
    scores = jnp.where(np.tri(_LENGTH), query @ key.T / np.sqrt(_WIDTH), -jnp.inf)
    return normed(x + jax.nn.softmax(scores) @ value) @ params["mlp"]


def _noisy_wave(key: jax.Array, change: jax.Array) -> tuple[jax.Array, jax.Array]:
    for_phase, for_noise = jax.random.split(key)
    times = jax.random.uniform(for_phase, maxval=7) + (0.6 + change) * np.arange(9)
    wave = jnp.sin(times) + 0.05 * (1 + change) * jax.random.normal(for_noise, [9])
    return wave[:-1], wave[-1]


def _rnn(params: Params, wave: jax.Array) -> jax.Array:
    hidden = jnp.zeros(_WIDTH)
    for value in wave:
        inputs = jnp.stack([value, 1.0]) @ params["input"]
        hidden = jnp.tanh(inputs + 0.7 * hidden @ params["recurrent"])
    return hidden @ params["output"]


def _gaussian_nll(prediction: jax.Array, target: jax.Array) -> jax.Array:
    """It is negative once the model fits."""
    mean, log_scale = prediction
    return log_scale + 0.5 * ((target - mean) * jnp.exp(-log_scale)) ** 2


_CROSS_ENTROPY = optax.softmax_cross_entropy_with_integer_labels
MODELS = {
    "MLP": Model(
        {"first": (_CLASSES, 32), "second": (32, 32), "head": (32, _CLASSES)},
        _labelled_point,
        _mlp,
        _CROSS_ENTROPY,
        optax.trace(0.9),
        0.02,
    ),
    "Transformer": Model(
        {
            "embedding": (_CLASSES, _WIDTH),
            "positions": (_LENGTH, _WIDTH),
            "attention": (_WIDTH, 3 * _WIDTH),
            "mlp": (_WIDTH, 32),
            "head": (32, _CLASSES),
        },
        _markov_text,
        _transformer,
        _CROSS_ENTROPY,
        optax.scale_by_adam(),
        0.005,
    ),
    "RNN": Model(
        {
            "input": (2, _WIDTH),
            "recurrent": (_WIDTH, _WIDTH),
            "output": (_WIDTH, _WIDTH),
            "head": (_WIDTH, 2),
        },
        _noisy_wave,
        _rnn,
        _gaussian_nll,
        optax.scale_by_adam(),
        0.002,
    ),
}
