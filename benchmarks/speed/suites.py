"""What is raced against what."""

import dataclasses
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.sparse import BCOO
from optax import GradientTransformation as Transformation

import optax_clip as oc
from benchmarks.speed.harness import Rival, race
from benchmarks.speed.workloads import MODELS, TREES, random_tree, small_leaves

CLIPPERS = {
    "no clip": optax.identity(),
    "global, Optax": optax.clip_by_global_norm(1.0),
    "global, ours": oc.clip_by_global_norm(1.0),
    "AGC, Optax": optax.adaptive_grad_clip(0.01),
    "AGC, ours": oc.adaptive_grad_clip(0.01),
}
OPTIMIZERS = {
    "Nesterov": optax.sgd(1e-5, momentum=0.9, nesterov=True),
    "AdamW": optax.adamw(1e-5),
}
WEIGHT_STD = 0.05
GRADIENT_STDS = {"clips": 1e-2, "under": 1e-6}


@dataclasses.dataclass(frozen=True)
class Settings:
    trees: Sequence[str]
    dtypes: Sequence[str]
    repeats: int

    def each_tree(self) -> Iterator[tuple[str, Any, dict[str, Any]]]:
        """A title, weights, and gradients over and under the limits."""
        for tree in self.trees:
            shapes = TREES[tree]()
            for dtype in self.dtypes:
                grads = {
                    k: random_tree(shapes, s, dtype) for k, s in GRADIENT_STDS.items()
                }
                yield f"{tree} {dtype}", random_tree(shapes, WEIGHT_STD, dtype), grads


def _stepper(
    clipper: Transformation,
    optimizer: Transformation,
    params: Any,
    gradient: Callable[[Any, Any], Any] = lambda params, grads: grads,
) -> Rival:
    def step(carried: Any, own: Any, given: Any) -> tuple[Any, Any]:
        params, state = carried
        updates, own = clipper.update(gradient(params, given), own, params)
        updates, state = optimizer.update(updates, state, params)
        return (optax.apply_updates(params, updates), state), own

    return Rival(step, clipper.init(params))


def _protected(clipper: Transformation, params: Any) -> Rival:
    """`protect`, with the optimizer's state among what is carried."""
    tx = oc.protect(OPTIMIZERS["Nesterov"], clipper)

    def with_momentum(own: Any, momentum: Any) -> Any:
        watcher, guard = own
        return watcher, guard._replace(inner_state=(guard.inner_state[0], momentum))

    def step(carried: Any, own: Any, grads: Any) -> tuple[Any, Any]:
        params, momentum = carried
        updates, own = tx.update(grads, with_momentum(own, momentum), params)
        carried = optax.apply_updates(params, updates), own[1].inner_state[1]
        return carried, with_momentum(own, None)

    return Rival(step, with_momentum(tx.init(params), None))


def _read(grads: Any) -> jax.Array:
    return jnp.stack([jnp.sum(x, dtype=jnp.float32) for x in jax.tree.leaves(grads)])


def step(settings: Settings) -> None:
    """Clip, optimizer and apply."""
    for title, params, gradients in settings.each_tree():
        for label, optimizer in OPTIMIZERS.items():
            if label == "AdamW" and title.startswith("1000"):
                continue  # Minutes of compiling, for what Nesterov shows already.
            rivals = {k: _stepper(c, optimizer, params) for k, c in CLIPPERS.items()}
            start = params, optimizer.init(params)
            for regime, grads in gradients.items():
                race(
                    f"{label} {title} {regime}", rivals, start, grads, settings.repeats
                )


def _alone(clipper: Transformation, params: Any) -> Rival:
    return Rival(clipper.update, clipper.init(params))


def _torch_clip(grads: Any, own: Any, params: Any) -> tuple[Any, Any]:
    import torch

    tensors = [torch.from_dlpack(leaf) for leaf in jax.tree.leaves(grads)]
    for tensor in tensors:
        tensor.grad = tensor.detach()
    # It clips the shared memory in place. Reading the norm waits for an accelerator.
    torch.nn.utils.clip_grad_norm_(tensors, 1.0).item()
    return grads, own


def alone(settings: Settings) -> None:
    """The clipper alone, in place, beside a bare read of the tree."""
    for title, params, gradients in settings.each_tree():
        rivals = {k: _alone(c, params) for k, c in CLIPPERS.items() if k != "no clip"}
        rivals["read"] = Rival(lambda g, own, _: (g, _read(g)), jnp.zeros(len(params)))
        if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
            rivals["global, PyTorch"] = Rival(_torch_clip, is_jax=False)
        for regime, grads in gradients.items():
            case = f"alone {title} {regime}"
            race(case, rivals, grads, params, settings.repeats, restart=True)


def options(settings: Settings) -> None:
    """Limits from history, `protect` and `stats=False`, on the first float32 tree."""
    first = dataclasses.replace(settings, dtypes=["float32"])
    title, params, gradients = next(first.each_tree())
    optimizer = OPTIMIZERS["Nesterov"]
    clippers = {
        **CLIPPERS,
        "global, without stats": oc.clip_by_global_norm(1.0, stats=False),
        "AGC, without stats": oc.adaptive_grad_clip(0.01, stats=False),
        "auto_clip": oc.auto_clip(),
        "zclip": oc.zclip(),
        "adagc": oc.adagc(),
    }
    rivals = {k: _stepper(c, optimizer, params) for k, c in clippers.items()}
    rivals["global, protected"] = _protected(CLIPPERS["global, ours"], params)
    rivals["AGC, protected"] = _protected(CLIPPERS["AGC, ours"], params)
    start = params, optimizer.init(params)
    race(
        f"Nesterov {title} options",
        rivals,
        start,
        gradients["clips"],
        3 * settings.repeats,
    )


def _whole(tx: Any, params: Any, calls: int = 1) -> Rival:
    """An optimizer that holds its own clipper, and whose state is not shared."""

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params, value=1.0)
        return optax.apply_updates(params, updates), state

    return Rival(step, tx.init(params), calls=calls)


def protect(settings: Settings) -> None:
    """`protect` around AdamW, and a whole update of four micro-batches."""
    adamw = OPTIMIZERS["AdamW"]
    theirs = optax.chain(CLIPPERS["global, Optax"], adamw)
    cases = {
        1: {
            "global, Optax": theirs,
            "global, ours": optax.chain(CLIPPERS["global, ours"], adamw),
            "global, protected": oc.protect(adamw),
        },
        4: {
            "accumulated, Optax": optax.MultiSteps(theirs, 4),
            "accumulated, protected": oc.protect(adamw, accumulate=4),
        },
    }
    for title, params, gradients in settings.each_tree():
        if title.startswith("1000"):
            continue
        rivals = {
            name: _whole(tx, params, calls)
            for calls, case in cases.items()
            for name, tx in case.items()
        }
        race(f"AdamW {title}", rivals, params, gradients["clips"], 3 * settings.repeats)


def backward(settings: Settings) -> None:
    """A whole training step, with its backward pass."""
    optimizer = OPTIMIZERS["Nesterov"]
    # To be compared with Optax's AGC, ours must make the same guess.
    warnings.filterwarnings("ignore", "The units of these leaves are a guess")
    for name, build in MODELS.items():
        params, loss, batch = build()
        rivals = {
            k: _stepper(c, optimizer, params, jax.grad(loss))
            for k, c in CLIPPERS.items()
        }
        start = params, optimizer.init(params)
        race(f"backward {name}", rivals, start, batch, settings.repeats)


def leaves(settings: Settings) -> None:
    """How compile time grows with the number of leaves, patterns included."""
    clipper = oc.clip_by_global_norm(
        1.0, mask=oc.select("layer*", exclude="layer00000")
    )
    for count in (1000, 10_000):
        grads = random_tree(small_leaves(count), GRADIENT_STDS["clips"], "float32")
        rivals = {"global": _alone(clipper, grads)}
        race(
            f"alone {count} leaves", rivals, grads, None, settings.repeats, restart=True
        )


def sparse(settings: Settings) -> None:
    """`clip_grad_norm` on the gradient of an embedding of a million rows."""
    rng, shape = np.random.default_rng(0), (1_000_000, 64)
    grads: dict[str, Any] = {
        f"{count} rows stored": BCOO(
            (
                jnp.ones((count, shape[1])),
                jnp.asarray(rng.integers(0, shape[0], (count, 1))),
            ),
            shape=shape,
        )
        for count in (1000, 10_000, 100_000)
    }
    grads["dense"] = grads["1000 rows stored"].todense()

    def clip(carried: Any, own: Any, given: Any) -> tuple[Any, Any]:
        return carried, oc.clip_grad_norm(own, 1.0)[0]

    rivals = {name: Rival(clip, own) for name, own in grads.items()}
    race("embedding", rivals, (), None, settings.repeats)


SUITES = {
    f.__name__: f for f in (step, alone, options, protect, backward, leaves, sparse)
}
