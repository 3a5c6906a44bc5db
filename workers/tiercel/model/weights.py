"""Safetensors folders: Hugging Face's tensor names, and reading each rank's shard of the weights."""

import json
import math
from typing import NamedTuple

import torch

from tiercel.checkpoints.format import Checkpoint
from tiercel.checkpoints.manager import open_checkpoint
from tiercel.checkpoints.state import from_bytes
from tiercel.distributed.placement import WEIGHTS, Placement, Shape, Shard, shards_of
from tiercel.errors import InputError, is_transient
from tiercel.kinds.block import BlockKind
from tiercel.model.griffin import Griffin
from tiercel.model.parameters import placements
from tiercel.resolving.pretrained import read_pretrained, weight_files
from tiercel.spec.model import ModelSpec
from tiercel.storage import Place
from tiercel.storage.parallel import in_order

_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# An installed block's buffers may have these too.
_BUFFER_TYPES = {"BOOL": "bool", "U8": "uint8", "C64": "complex64", **{f"I{n}": f"int{n}" for n in (8, 16, 32, 64)}}
_LONGEST_HEADER = 10**8  # bytes, as the format has it
_BYTES_AT_ONCE = 2**26
_PARALLEL_READS = 4

# Applied in order to a Tiercel parameter's name.
_RENAMES = {
    "embedding.": "embed_tokens.",
    "mixer_norm.": "temporal_pre_norm.",
    "mlp_norm.": "channel_pre_norm.",
    "mlp.gate.": "mlp_block.gate_proj.",
    "mlp.up.": "mlp_block.up_proj.",
    "mlp.down.": "mlp_block.down_proj.",
    "mixer.": "temporal_block.",
}


def kind_of_tensor(name: str, model: ModelSpec) -> BlockKind | None:
    """Give the kind of the temporal mixing block that holds a tensor, or None if no block does."""
    return model.kind_at(int(name.split(".")[1])) if ".mixer." in name else None


def tensor_name(name: str, model: ModelSpec) -> str:
    """Translate a Tiercel parameter's name to Hugging Face's."""
    kind = kind_of_tensor(name, model)
    own = kind.exported_names if kind else {}
    for ours, theirs in {**own, **_RENAMES}.items():
        name = name.replace(ours, theirs)
    return f"model.{name}"


class _Stored(NamedTuple):
    file: Place
    dtype: str
    shape: list[int]
    start: int  # the offset in the file, in bytes

    def rows(self, first: int, count: int, shape: Shape) -> torch.Tensor:
        """Read only these rows, by byte ranges. The safetensors library needs a local file for that."""
        size = math.prod(shape[1:]) * getattr(torch, self.dtype).itemsize
        start, stop = self.start + first * size, self.start + (first + count) * size
        spans = ((at, min(at + _BYTES_AT_ONCE, stop)) for at in range(start, stop, _BYTES_AT_ONCE))
        return from_bytes(b"".join(self.file.read_range(*span)[0] for span in spans), self.dtype, (count, *shape[1:]))


def _contents(file: Place) -> dict[str, _Stored]:
    """Parse a safetensors file's header, and check it against the file's size."""
    try:
        whole = file.stat()
        with whole.open() as content:
            length = int.from_bytes(content.read(8), "little")
            if length > min(whole.size, _LONGEST_HEADER):
                raise ValueError("it has no header")
            header = json.loads(content.read(length))
        header.pop("__metadata__", None)
        if 8 + length + max(tensor["data_offsets"][1] for tensor in header.values()) != whole.size:
            raise ValueError("its size is not what its header says")
        types = _TYPES | _BUFFER_TYPES
        return {
            name: _Stored(file, types[tensor["dtype"]], tensor["shape"], 8 + length + tensor["data_offsets"][0])
            for name, tensor in header.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if is_transient(error):
            raise
        raise InputError(f"cannot read {file} ({error}); Tiercel needs whole safetensors files of floats") from None


def _read_checkpoint(folder: Place, griffin: Griffin) -> None:
    shards: list[Shard] = []
    for tensor, at in placements(griffin, griffin.blueprint.groups):
        torch.atleast_1d(tensor)[at.rows :] = 0
        shards += shards_of(WEIGHTS, at, tensor.view(-1), is_copy=False)
    open_checkpoint(Checkpoint.at(folder)).fill(shards)


@torch.no_grad()
def read_weights(folder: Place, griffin: Griffin) -> None:
    """Fill this rank's shard of a model from a folder of pretrained weights, on any parallel layout."""
    model = griffin.blueprint.model
    weights = read_pretrained(folder).weights
    if weights == "checkpoint":
        _read_checkpoint(folder, griffin)
        return
    stored = {name: tensor for file in weight_files(folder) for name, tensor in _contents(file).items()}

    def own_part(wanted: tuple[torch.Tensor, Placement]) -> torch.Tensor:
        target, placement = wanted
        name = tensor_name(placement.name, model) if weights == "recurrent_gemma" else placement.name
        tensor = stored.pop(name, None)
        if not tensor:
            raise InputError(f"{folder} lacks tensors that its model needs, such as {name}")
        if [n for n in tensor.shape if n != 1] != [n for n in placement.whole_shape if n != 1]:
            raise InputError(f"{tensor.file}: {name} of shape {tensor.shape} does not fit the model's description")
        if target.is_floating_point() and tensor.dtype not in _TYPES.values():
            raise InputError(f"{tensor.file}: {name} is {tensor.dtype}; Tiercel needs safetensors files of floats")
        rows = tensor.rows(placement.offset[0], placement.rows, placement.whole_shape)
        return rows[(slice(None), *placement.slices[1:])]

    wanted = dict(placements(griffin, griffin.blueprint.groups))
    parts = in_order(own_part, wanted.items(), _PARALLEL_READS)
    for parameter, part in zip(map(torch.atleast_1d, wanted), parts, strict=True):
        parameter[len(part) :] = 0
        parameter[: len(part)] = part
    stored.pop("lm_head.weight", None)  # a copy of the tied embedding
    if stored and griffin.blueprint.groups.pipeline.size() == 1:
        raise InputError(f"{folder}: {min(stored)} does not fit the model's description")
