"""Fills tensors from a checkpoint, whichever layout saved it. A rank reads and checks only what it needs."""

import io
import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from tiercel.checkpoints.shards import WEIGHTS, Shape, Shard
from tiercel.checkpoints.state import decode, from_bytes
from tiercel.runs.checkpoints import Box, Checkpoint
from tiercel.runs.events import Record
from tiercel.runs.failures import Damaged
from tiercel.spec.errors import InputError

_Slices = tuple[slice, ...]


def _overlap(box: Box, shard: Shard) -> tuple[_Slices, _Slices] | None:
    """As it lies in each of the two."""
    in_box, in_shard = [], []
    for theirs, length, ours, size in zip(box.offset, box.shape, shard.offset, shard.data.shape, strict=True):
        if (first := max(theirs, ours)) >= (end := min(theirs + length, ours + size)):
            return None
        in_box.append(slice(first - theirs, end - theirs))
        in_shard.append(slice(first - ours, end - ours))
    return tuple(in_box), tuple(in_shard)


class Stored:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._index = checkpoint, checkpoint.read_index()

    def state(self, *, may_unpickle: bool = False) -> Record:
        return decode(self._index["state"], may_unpickle=may_unpickle)

    def weight_shapes(self) -> dict[str, Shape]:
        tensors, prefix = sorted(self._index["tensors"].items()), f"{WEIGHTS}."
        return {name.removeprefix(prefix): tuple(t["shape"]) for name, t in tensors if name.startswith(prefix)}

    def fill_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Unsharded ones. No optimizer state is read."""
        self.fill(Shard(f"{WEIGHTS}.{name}", w, tuple(w.shape), (0,) * w.ndim) for name, w in weights.items())

    @torch.no_grad()
    def fill(self, shards: Iterable[Shard]) -> None:
        uses: dict[Box, list[tuple[Shard, _Slices, _Slices]]] = defaultdict(list)
        for shard in shards:
            tensor, filled = self._index["tensors"].get(shard.name), 0
            for stored in tensor["boxes"] if tensor and tuple(tensor["shape"]) == shard.whole_shape else ():
                if found := _overlap(box := Box(*stored), shard):
                    uses[box._replace(offset=tuple(box.offset), shape=tuple(box.shape))].append((shard, *found))
                    filled += math.prod(span.stop - span.start for span in found[0])
            if filled != shard.data.numel():
                raise InputError(
                    f"{self._checkpoint.folder} has no {shard.name} of shape {list(shard.whole_shape)}; "
                    "build the model that it was saved from"
                )
        for box, content in self._checkpoint.read_boxes(uses):
            values = self._tensor(box, content, self._index["tensors"][uses[box][0][0].name]["dtype"])
            for shard, in_box, in_shard in uses[box]:
                shard.data[in_shard] = values[in_box]

    def _tensor(self, box: Box, content: memoryview, dtype: str) -> torch.Tensor:
        return from_bytes(content, dtype, box.shape)


class _StoredInFormat1(Stored):
    """torch's distributed format: a pickled list of boxes, and each box as `torch.save` writes it."""

    def __init__(self, checkpoint: Checkpoint, rank: int, ranks: int) -> None:
        checkpoint.verify(rank, ranks)  # its checksums are of whole files
        listing = pickle.loads(checkpoint.old_pickles[0].read_bytes())
        places = {
            (key.fqn, tuple(key.offset)): at for key, at in listing.storage_data.items() if key.offset is not None
        }

        def box(name: str, chunk: Any) -> Box:
            at = places[name, tuple(chunk.offsets)]
            return Box(at.relative_path, at.offset, at.offset + at.length, "", chunk.offsets, chunk.sizes)

        tensors = {
            name: {"dtype": "", "shape": tensor.size, "boxes": [box(name, chunk) for chunk in tensor.chunks]}
            for name, tensor in listing.state_dict_metadata.items()
        }
        self._checkpoint, self._index = checkpoint, {"tensors": tensors}

    def state(self, *, may_unpickle: bool = False) -> Record:
        return torch.load(io.BytesIO(self._checkpoint.old_pickles[1].read_bytes()), "cpu", weights_only=False)

    def _tensor(self, box: Box, content: memoryview, dtype: str) -> torch.Tensor:
        return torch.load(io.BytesIO(content), "cpu", weights_only=True).view(tuple(box.shape))


def open_checkpoint(checkpoint: Checkpoint, rank: int = 0, ranks: int = 1) -> Stored:
    return _StoredInFormat1(checkpoint, rank, ranks) if checkpoint.attempt is None else Stored(checkpoint)


@contextmanager
def damage_shared() -> Iterator[None]:
    """Entered by every rank. Damage that one finds is raised on all."""
    found: list[Damaged | None] = [None] * dist.get_world_size()
    own = None
    try:
        yield
    except Damaged as error:
        own = error
    dist.all_gather_object(found, own)
    if damage := next(filter(None, found), None):
        raise damage
