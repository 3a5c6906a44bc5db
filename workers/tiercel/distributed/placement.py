"""Where a rank's tensors lie in the whole model. Initialization, gradient norms and checkpoints all use this.

A box is a rectangular chunk of a tensor, given by an offset and a shape. A checkpoint stores whole-model tensors as
boxes, so it can be resharded onto any layout.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

Shape = tuple[int, ...]

WEIGHTS = "weights"  # the prefix of the fp32 master weights' names


class Shard(NamedTuple):
    """A box of a whole tensor, as a view to save or to fill."""

    name: str
    data: torch.Tensor
    whole_shape: Shape
    offset: Shape
    is_copy: bool = False  # another rank saves it


Slices = tuple[slice, ...]


def overlap(
    offset: Sequence[int], shape: Sequence[int], other_offset: Sequence[int], other_shape: Sequence[int]
) -> tuple[Slices, Slices] | None:
    """Give the intersection of two boxes as slices of each, or None if they are disjoint."""
    in_first, in_other = [], []
    for start, length, other, size in zip(offset, shape, other_offset, other_shape, strict=True):
        first = max(start, other)
        end = min(start + length, other + size)
        if first >= end:
            return None
        in_first.append(slice(first - start, end - start))
        in_other.append(slice(first - other, end - other))
    return tuple(in_first), tuple(in_other)


def whole_shard(name: str, tensor: torch.Tensor) -> Shard:
    """Describe an unsharded tensor as one box. A scalar gets one dimension."""
    data = torch.atleast_1d(tensor.detach())
    return Shard(name, data, tuple(data.shape), (0,) * data.ndim)


@dataclass(frozen=True)
class Placement:
    """A parameter's place in the whole tensor `name`. Rows beyond `whole_shape` are padding."""

    name: str
    whole_shape: Shape
    offset: Shape
    shape: Shape
    is_copy: bool  # another rank of the same model replica holds this part too, and is the one that saves it
    replica: int = 0  # among the data-parallel ranks that hold this part

    @property
    def rows(self) -> int:
        """Count the leading rows that are not padding."""
        return max(0, min(self.shape[0], self.whole_shape[0] - self.offset[0]))

    @property
    def slices(self) -> tuple[slice, ...]:
        """Give the slices that select this part from the whole tensor, padding included."""
        return tuple(slice(start, start + n) for start, n in zip(self.offset, self.shape, strict=True))


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """Cover elements [start, stop) of a row-major tensor, in order, with (offset, shape) boxes."""
    if start >= stop:
        return
    if len(shape) == 1:
        yield (start,), (stop - start,)
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        whole_rows = 0 if within else (stop - start) // row_size
        if whole_rows:
            yield (row, *(0 for _ in shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            end = min(row_size, within + stop - start)
            yield from (((row, *at), (1, *size)) for at, size in boxes(shape[1:], within, end))
            start += end - within


def _views(
    flat: torch.Tensor, shape: Shape, offset: Shape, start: int, stop: int
) -> Iterator[tuple[Shape, torch.Tensor]]:
    """View elements [start, stop) of a box as smaller boxes, with their offsets. `flat` begins at element `start`."""
    position = 0
    for inner, size in boxes(shape, start, stop):
        end = position + math.prod(size)
        view = flat.detach()[position:end].view(size)
        position = end
        yield tuple(map(sum, zip(offset, inner, strict=True))), view


def shards_of(
    prefix: str, placement: Placement, flat: torch.Tensor, start: int = 0, *, is_copy: bool
) -> Iterator[Shard]:
    """Split `flat`, which holds a parameter's elements from `start` on, into boxes. Padding is left out."""
    stop = min(start + flat.numel(), placement.rows * math.prod(placement.shape[1:]))
    for offset, view in _views(flat, placement.shape, placement.offset, start, stop):
        yield Shard(f"{prefix}.{placement.name}", view, placement.whole_shape, offset, is_copy)


def cut(shard: Shard, elements: int) -> Iterator[Shard]:
    """Split a shard into boxes of at most that many elements."""
    flat = shard.data.view(-1)
    for start in range(0, len(flat), elements):
        stop = min(start + elements, len(flat))
        for offset, view in _views(flat[start:], tuple(shard.data.shape), shard.offset, start, stop):
            yield shard._replace(data=view, offset=offset)
