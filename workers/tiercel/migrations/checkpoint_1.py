"""Checkpoints of format 1, which megatron-core wrote through `torch.distributed.checkpoint`."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import torch

from tiercel.checkpoints.format import Checkpoint, Chunk, Record
from tiercel.checkpoints.tensors import CheckpointReader
from tiercel.distributed.placement import Shard
from tiercel.errors import InputError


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


class Format1Reader(CheckpointReader):
    """Reads torch's distributed format: a pickled list of chunks, and each chunk as `torch.save` writes it."""

    def __init__(self, checkpoint: Checkpoint, rank: int, ranks: int) -> None:
        checkpoint.verify(rank, ranks)  # its checksums are of whole files
        listing = _InertUnpickler(io.BytesIO(checkpoint.old_pickles[0].read_bytes())).load()
        places = {
            (key.fqn, tuple(key.offset)): at for key, at in listing.storage_data.items() if key.offset is not None
        }

        def located(name: str, chunk: Any) -> Chunk:
            at = places[name, tuple(chunk.offsets)]
            return Chunk(at.relative_path, at.offset, at.offset + at.length, "", chunk.offsets, chunk.sizes)

        tensors = {
            name: {"dtype": "float32", "shape": tensor.size, "boxes": [located(name, chunk) for chunk in tensor.chunks]}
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

    def fill(self, shards: Iterable[Shard], untrained: Iterable[Shard] = ()) -> None:
        """Fill the shards. This format has no frozen parameters, so those stay as they are."""
        super().fill(shards, [shard for shard in untrained if shard.name in self._index["tensors"]])

    def _tensor(self, chunk: Chunk, content: memoryview, dtype: str) -> torch.Tensor:
        return torch.load(io.BytesIO(content), "cpu", weights_only=True).view(tuple(chunk.shape))
