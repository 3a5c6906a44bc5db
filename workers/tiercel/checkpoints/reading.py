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

from tiercel.checkpoints.shards import WEIGHTS, Shard, Slices, overlap, whole_shard
from tiercel.checkpoints.state import decode, from_bytes
from tiercel.runs.checkpoints import Box, Checkpoint
from tiercel.runs.events import Record
from tiercel.runs.failures import Damaged
from tiercel.spec.errors import InputError


class Stored:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._index = checkpoint, checkpoint.read_index()

    def state(self, *, may_unpickle: bool = False) -> Record:
        return decode(self._index["state"], may_unpickle=may_unpickle)

    @property
    def step(self) -> int:
        return self._index["state"]["global_step"]

    def weight_outlines(self) -> dict[str, torch.Tensor]:
        """The weights' shapes and types, on the `meta` device. Floats are fp32."""

        def outline(shape: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty(tuple(shape), dtype=torch.float32 if dtype.is_floating_point else dtype, device="meta")

        return {
            name.removeprefix(f"{WEIGHTS}."): outline(tensor["shape"], getattr(torch, tensor["dtype"]))
            for name, tensor in sorted(self._index["tensors"].items())
            if name.startswith(f"{WEIGHTS}.")
        }

    def holds(self, name: str) -> bool:
        return name in self._index["tensors"]

    def fill_weights(self, weights: Mapping[str, torch.Tensor]) -> None:
        """Unsharded ones. No optimizer state is read."""
        self.fill(whole_shard(f"{WEIGHTS}.{name}", weight) for name, weight in weights.items())

    @torch.no_grad()
    def fill(self, shards: Iterable[Shard]) -> None:
        uses: dict[Box, list[tuple[Shard, Slices, Slices]]] = defaultdict(list)
        for shard in shards:
            tensor, filled = self._index["tensors"].get(shard.name), 0
            for stored in tensor["boxes"] if tensor and tuple(tensor["shape"]) == shard.whole_shape else ():
                box = Box(*stored)
                if found := overlap(box.offset, box.shape, shard.offset, tuple(shard.data.shape)):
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


class _Fields:
    """Stands in for whatever a pickle names: it keeps the object's attributes, and does nothing."""

    def __init__(self, *_arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _InertUnpickler(pickle.Unpickler):
    """Reads a pickle as plain data. It imports nothing, so a crafted file can run nothing."""

    def find_class(self, module: str, name: str) -> type:
        return tuple if (module, name) == ("torch", "Size") else type(name, (_Fields,), {})


class _StoredInFormat1(Stored):
    """torch's distributed format: a pickled list of boxes, and each box as `torch.save` writes it."""

    def __init__(self, checkpoint: Checkpoint, rank: int, ranks: int) -> None:
        checkpoint.verify(rank, ranks)  # its checksums are of whole files
        listing = _InertUnpickler(io.BytesIO(checkpoint.old_pickles[0].read_bytes())).load()
        places = {
            (key.fqn, tuple(key.offset)): at for key, at in listing.storage_data.items() if key.offset is not None
        }

        def box(name: str, chunk: Any) -> Box:
            at = places[name, tuple(chunk.offsets)]
            return Box(at.relative_path, at.offset, at.offset + at.length, "", chunk.offsets, chunk.sizes)

        tensors = {
            name: {"dtype": "float32", "shape": tensor.size, "boxes": [box(name, chunk) for chunk in tensor.chunks]}
            for name, tensor in listing.state_dict_metadata.items()
        }
        self._checkpoint, self._index = checkpoint, {"tensors": tensors}

    def state(self, *, may_unpickle: bool = False) -> Record:
        file = self._checkpoint.old_pickles[1]
        try:
            return torch.load(io.BytesIO(file.read_bytes()), "cpu", weights_only=not may_unpickle)
        except pickle.UnpicklingError:
            raise InputError(
                f"{file} holds pickled objects; only a Trainer of your own without weights_only reads it"
            ) from None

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
