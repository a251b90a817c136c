"""Things that go wrong in long runs, made to order."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Fault(NamedTuple):
    """What strikes one step."""

    corrupt: bool
    loss_scale: float
    nan: bool

    def names(self) -> str:
        struck = {
            "corrupt": self.corrupt,
            "spike": self.loss_scale > 1,
            "nan": self.nan,
        }
        return " ".join(name for name, strikes in struck.items() if strikes)

    def spoil(self, loss: jax.Array, grads: Any) -> tuple[jax.Array, Any]:
        """A spike scales the loss and its gradient. NaN leaves the loss finite."""
        scale = jnp.where(self.nan, jnp.nan, self.loss_scale)
        return self.loss_scale * loss, jax.tree.map(lambda x: scale * x, grads)


@dataclasses.dataclass(frozen=True)
class Faults:
    """The chance of each fault in each step."""

    corrupt: float = 0.0
    """The batch is replaced by random bytes."""
    spike: float = 0.0
    """The loss is multiplied by spike_scale."""
    nan: float = 0.0
    """The gradient is NaN."""
    spike_scale: float = 100.0

    def __post_init__(self) -> None:
        for name in ("corrupt", "spike", "nan"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"{name}={getattr(self, name)} must be in [0, 1].")
        if not 1 <= self.spike_scale < math.inf:
            raise ValueError(
                f"spike_scale={self.spike_scale} must be finite and at least 1."
            )


def batches(
    data: np.ndarray, batch_size: int, faults: Faults, seed: int
) -> Iterator[tuple[np.ndarray, Fault]]:
    """Random rows of uint8 `data` for ever. Faults do not change which rows come."""
    order, chance, noise = np.random.default_rng(seed).spawn(3)
    while True:
        batch = data[order.integers(len(data), size=batch_size)]
        corrupt, spike, nan = chance.random(3) < (
            faults.corrupt,
            faults.spike,
            faults.nan,
        )
        if corrupt:
            batch = noise.integers(256, size=batch.shape, dtype=np.uint8)
        yield batch, Fault(corrupt, faults.spike_scale if spike else 1.0, nan)
