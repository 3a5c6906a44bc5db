"""Where the rows of one of Tiercel's tensors lie in another format's tensors. Exports and loading share this."""

import math
from typing import NamedTuple

Shape = tuple[int, ...]


class Part(NamedTuple):
    """Consecutive rows of one of Tiercel's tensors, which are consecutive elements of a stored one."""

    stored_name: str
    stored_shape: Shape
    rows: range  # along the first dimension of Tiercel's tensor
    start: int = 0  # the index of its first element in the flattened stored tensor


class Fold(NamedTuple):
    """A constant that a format has no setting for, folded into a tensor: it stores `scale * value + shift`."""

    scale: float = 1.0
    shift: float = 0.0


class StoredAs(NamedTuple):
    """How a format stores one of Tiercel's tensors. The parts cover its rows, in order."""

    parts: list[Part]
    fold: Fold = Fold()


def renamed(stored_name: str, shape: Shape, stored_shape: Shape | None = None) -> list[Part]:
    """Store a tensor whole, perhaps with other dimensions of size 1."""
    return [Part(stored_name, shape if stored_shape is None else stored_shape, range(shape[0] if shape else 1))]


def interleaved(stored_name: str, stored_shape: Shape, shape: Shape, groups: int, place: int) -> list[Part]:
    """Store a tensor with another of its shape: the two take turns, a group of rows at a time. `place` is 0 or 1."""
    rows, elements = shape[0] // groups, math.prod(shape) // groups
    return [
        Part(stored_name, stored_shape, range(group * rows, (group + 1) * rows), (2 * group + place) * elements)
        for group in range(groups)
    ]
