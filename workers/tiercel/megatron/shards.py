"""Where a rank's tensors lie in the whole model. Initial weights, gradient norms and checkpoints all use this.

A checkpoint stores whole-model tensors as boxes, so it does not remember the layout that wrote it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from megatron.core.dist_checkpointing import ShardedTensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """A parameter's place in the whole tensor `name`. Rows beyond `whole_shape` are padding."""

    name: str
    whole_shape: Shape
    offset: Shape
    shape: Shape
    is_copy: bool  # another rank of the same model replica holds this part too, and speaks for it
    replica: int = 0  # among the data-parallel ranks that hold this part

    @property
    def rows(self) -> int:
        """Leading rows that are not padding."""
        return max(0, min(self.shape[0], self.whole_shape[0] - self.offset[0]))

    @property
    def slices(self) -> tuple[slice, ...]:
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


def sharded_tensors(
    prefix: str, placement: Placement, flat: torch.Tensor, start: int = 0, *, is_copy: bool
) -> Iterator[ShardedTensor]:
    """Views of `flat`, which holds a parameter's elements from `start` on, for megatron-core to save or fill."""
    stop = min(start + flat.numel(), placement.rows * math.prod(placement.shape[1:]))
    position = 0
    for offset, shape in boxes(placement.shape, start, stop):
        size = math.prod(shape)
        yield ShardedTensor(
            key=f"{prefix}.{placement.name}",
            data=flat.detach()[position : position + size].view(shape),
            dtype=flat.dtype,
            local_shape=shape,
            global_shape=placement.whole_shape,
            global_offset=tuple(map(sum, zip(placement.offset, offset, strict=True))),
            axis_fragmentations=None,
            replica_id=int(is_copy),
        )
        position += size
