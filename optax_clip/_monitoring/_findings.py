"""An incident and its layers, as a report holds them."""

import math
import sys
from typing import NamedTuple


class Layer(NamedTuple):
    """One layer in the first step of an incident.

    Attributes:
        path: The leaf's path, with the layer's index if the leaf is a stack.
        norm: Its norm in that step.
        usual: The geometric mean of its recent norms, or 0 if it had none.
    """

    path: str
    norm: float
    usual: float


class Incident(NamedTuple):
    """Unusual steps in a row, with the norms of the first.

    Attributes:
        step: The number of earlier updates.
        length: How many steps it lasted.
        norm: The global norm in its first step.
        usual: The geometric mean of the recent global norms, or 0 if there were none.
        layers: Those that are not finite first, then by `norm / usual`.
    """

    step: int
    length: int
    norm: float
    usual: float
    layers: tuple[Layer, ...]


def prominence(layer: Layer, usual: float) -> float:
    """A layer without a usual norm of its own is held to the whole tree's, `usual`."""
    if not math.isfinite(layer.norm):
        return math.inf
    return min(layer.norm / (layer.usual or usual or 1), sys.float_info.max)
