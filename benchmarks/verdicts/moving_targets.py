"""Q-learning, a policy gradient and a GAN, whose losses do not measure progress.

Each gives its log, and a cost before and after training that is 0 at best.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_clip as oc
from benchmarks.verdicts.models import STEPS, Params

Log = dict[str, jax.Array]
_BATCH, _CELLS, _ARMS = 32, 12, 8


def _init(key: jax.Array, inputs: int, outputs: int) -> Params:
    first, second = jax.random.split(key)
    return {
        "hidden": jax.random.normal(first, (inputs, 32)) / np.sqrt(inputs),
        "bias": jnp.zeros(32),
        "head": jax.random.normal(second, (32, outputs)) / np.sqrt(32),
    }


def _network(params: Params, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["head"]


def _descend(
    adam: optax.GradientTransformation, loss_fn: Callable[[Params], Any], carry: Any
) -> tuple[Any, Log]:
    params, state = carry
    loss, grads = jax.value_and_grad(loss_fn)(params)
    updates, state = adam.update(grads, state)
    row = {"norms": oc.global_norm(grads), "losses": loss}
    return (optax.apply_updates(params, updates), state), row


@jax.jit
def q_learning(seed: int) -> Log:
    """Agents walk a corridor with a reward at its far end, and a target network."""
    for_params, for_task, for_steps = jax.random.split(jax.random.key(seed), 3)
    reward = 10 ** jax.random.uniform(for_task, maxval=1.5)
    adam, first = optax.adam(3e-3), _init(for_params, _CELLS, 2)

    def values(params: Params, cells: jax.Array) -> jax.Array:
        return _network(params, jax.nn.one_hot(cells, _CELLS))

    def step(carry: Any, inputs: Any) -> Any:
        (learner, target, cells), (index, key) = carry, inputs
        target = optax.tree.where(index % (10 << seed % 3) == 0, learner[0], target)
        explores, coin = jax.random.uniform(key, (2, _BATCH))
        greedy = values(learner[0], cells).argmax(-1)
        actions = jnp.where(explores < 1.1 - index / STEPS, coin < 0.5, greedy)
        after = jnp.maximum(cells + 2 * actions - 1, 0)
        is_done = after == _CELLS
        goals = jnp.where(is_done, reward, 0.95 * values(target, after).max(-1))

        def loss(params: Params) -> jax.Array:
            taken = values(params, cells)[np.arange(_BATCH), actions]
            return jnp.mean((taken - goals) ** 2)

        learner, row = _descend(adam, loss, learner)
        return (learner, target, jnp.where(is_done, 0, after)), row

    start = (first, adam.init(first)), first, jnp.zeros(_BATCH, int)
    inputs = np.arange(STEPS), jax.random.split(for_steps, STEPS)
    ((last, _), *_), log = jax.lax.scan(step, start, inputs)
    wrong_turns = values(last, jnp.arange(_CELLS)).argmax(-1) == 0
    return log | {"untrained": jnp.float32(0.5), "trained": wrong_turns.mean()}


@jax.jit
def policy_gradient(seed: int) -> Log:
    """REINFORCE with the batch's mean as its baseline, on a contextual bandit."""
    for_params, for_task, for_steps = jax.random.split(jax.random.key(seed), 3)
    payoffs = jax.random.normal(for_task, (_ARMS, _ARMS))
    adam, first = optax.adam(3e-3), _init(for_params, _ARMS, _ARMS)

    def step(learner: Any, key: jax.Array) -> Any:
        for_x, for_actions = jax.random.split(key)
        x = jax.random.normal(for_x, (_BATCH, _ARMS))
        actions = jax.random.categorical(for_actions, _network(learner[0], x))
        rewards = jnp.float32(actions == (x @ payoffs).argmax(-1))

        def loss(params: Params) -> jax.Array:
            logits = _network(params, x)
            surprise = optax.softmax_cross_entropy_with_integer_labels(logits, actions)
            return jnp.mean((rewards - rewards.mean()) * surprise)

        return _descend(adam, loss, learner)

    def errors(params: Params) -> jax.Array:
        x = jax.random.normal(for_task, (1024, _ARMS))
        return jnp.mean(_network(params, x).argmax(-1) != (x @ payoffs).argmax(-1))

    keys = jax.random.split(for_steps, STEPS)
    (last, _), log = jax.lax.scan(step, (first, adam.init(first)), keys)
    return log | {"untrained": errors(first), "trained": errors(last)}


@jax.jit
def gan(seed: int) -> Log:
    """It learns a Gaussian. Odd seeds log the critic, and even ones the generator."""
    *for_params, for_task, for_steps = jax.random.split(jax.random.key(seed), 4)
    mean = 3 + jax.random.normal(for_task, [2])
    adam = optax.adam(1e-3, b1=0.5)
    first = _init(for_params[0], 2, 2), _init(for_params[1], 2, 1)

    def step(learners: Any, key: jax.Array) -> Any:
        generator, critic = learners
        noise, codes = jax.random.normal(key, (2, _BATCH, 2))

        def critic_loss(params: Params) -> jax.Array:
            real = _network(params, mean + noise)
            fake = _network(params, _network(generator[0], codes))
            return jnp.mean(jax.nn.softplus(-real) + jax.nn.softplus(fake))

        def generator_loss(params: Params) -> jax.Array:
            return jax.nn.softplus(-_network(critic[0], _network(params, codes))).mean()

        critic, of_critic = _descend(adam, critic_loss, critic)
        generator, row = _descend(adam, generator_loss, generator)
        return (generator, critic), optax.tree.where(seed % 2, of_critic, row)

    def distance(params: Params) -> jax.Array:
        samples = _network(params, jax.random.normal(for_task, (1024, 2)))
        return jnp.linalg.norm(jnp.r_[samples.mean(0) - mean, samples.std(0) - 1])

    start = tuple((params, adam.init(params)) for params in first)
    ((last, _), _), log = jax.lax.scan(step, start, jax.random.split(for_steps, STEPS))
    return log | {"untrained": distance(first[0]), "trained": distance(last)}


TASKS = {"Q-learning": q_learning, "policy gradient": policy_gradient, "GAN": gan}
