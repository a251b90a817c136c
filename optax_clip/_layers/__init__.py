"""Reads units from the layers of Flax and Equinox models."""

from optax_clip._groups import Axes
from optax_clip._tree import FlatTree


class UnitAxes:
    """The axes reduced within a unit, for each parameter of a model."""

    def locate(self, tree: FlatTree) -> dict[int, Axes]:
        raise NotImplementedError


def carried_axes(tree: FlatTree) -> dict[int, Axes]:
    return {}
