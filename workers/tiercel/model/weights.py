"""Safetensors folders: Hugging Face's tensor names, and reading each rank's part of the weights."""

import json
import math
from typing import NamedTuple

import torch

from tiercel.checkpoints.shards import Placement, Shape
from tiercel.checkpoints.state import from_bytes
from tiercel.model.griffin import Griffin
from tiercel.model.parameters import placements
from tiercel.resolving.pretrained import read_pretrained, weight_files
from tiercel.spec.errors import InputError
from tiercel.spec.model import ModelSpec
from tiercel.stores import Place
from tiercel.stores.parallel import in_order
from tiercel.stores.patience import may_pass

_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LONGEST_HEADER = 10**8  # bytes, as the format has it
_BYTES_AT_ONCE = 2**26

# Applied in order to a Tiercel parameter's name.
_RENAMES = {
    "embedding.": "embed_tokens.",
    "mixer_norm.": "temporal_pre_norm.",
    "mlp_norm.": "channel_pre_norm.",
    "mlp.gate.": "mlp_block.gate_proj.",
    "mlp.up.": "mlp_block.up_proj.",
    "mlp.down.": "mlp_block.down_proj.",
    "mixer.": "temporal_block.",
    ".query.": ".q_proj.",
    ".key.": ".k_proj.",
    ".value.": ".v_proj.",
    ".convolution.": ".conv_1d.",
    ".recurrence_gate.": ".rg_lru.recurrent_gate_",
    ".input_gate.": ".rg_lru.input_gate_",
    ".recurrent_param": ".rg_lru.recurrent_param",
}


def tensor_name(name: str, model: ModelSpec) -> str:
    """What Hugging Face calls one of Tiercel's parameters."""
    if ".mixer.output." in name:
        is_recurrent = model.block_at(int(name.split(".")[1])) == "recurrent"
        name = name.replace(".output.", ".linear_out." if is_recurrent else ".o_proj.")
    for ours, theirs in _RENAMES.items():
        name = name.replace(ours, theirs)
    return f"model.{name}"


class _Stored(NamedTuple):
    file: Place
    dtype: str
    shape: list[int]
    start: int  # byte

    def rows(self, first: int, count: int, shape: Shape) -> torch.Tensor:
        """Only these are read. The library needs a local file for that."""
        size = math.prod(shape[1:]) * getattr(torch, self.dtype).itemsize
        start, stop = self.start + first * size, self.start + (first + count) * size
        spans = ((at, min(at + _BYTES_AT_ONCE, stop)) for at in range(start, stop, _BYTES_AT_ONCE))
        return from_bytes(b"".join(self.file.read_range(*span)[0] for span in spans), self.dtype, (count, *shape[1:]))


def _contents(file: Place) -> dict[str, _Stored]:
    try:
        with (whole := file.stat()).open() as content:
            if (length := int.from_bytes(content.read(8), "little")) > min(whole.size, _LONGEST_HEADER):
                raise ValueError("it has no header")
            header = json.loads(content.read(length))
        header.pop("__metadata__", None)
        if 8 + length + max(tensor["data_offsets"][1] for tensor in header.values()) != whole.size:
            raise ValueError("its size is not what its header says")
        return {
            name: _Stored(file, _TYPES[tensor["dtype"]], tensor["shape"], 8 + length + tensor["data_offsets"][0])
            for name, tensor in header.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        if may_pass(error):
            raise
        raise InputError(f"cannot read {file} ({error}); Tiercel needs whole safetensors files of floats") from None


@torch.no_grad()
def read_weights(folder: Place, griffin: Griffin) -> None:
    """On any layout."""
    model, is_huggingface = griffin.blueprint.model, read_pretrained(folder).is_huggingface
    stored = {name: tensor for file in weight_files(folder) for name, tensor in _contents(file).items()}

    def own_part(placement: Placement) -> torch.Tensor:
        name = tensor_name(placement.name, model) if is_huggingface else placement.name
        if not (tensor := stored.pop(name, None)):
            raise InputError(f"{folder} lacks tensors that its model needs, such as {name}")
        if [n for n in tensor.shape if n != 1] != [n for n in placement.whole_shape if n != 1]:
            raise InputError(f"{tensor.file}: {name} of shape {tensor.shape} does not fit the model's description")
        rows = tensor.rows(placement.offset[0], placement.rows, placement.whole_shape)
        return rows[(slice(None), *placement.slices[1:])]

    wanted = dict(placements(griffin, griffin.blueprint.groups))
    for parameter, part in zip(wanted, in_order(own_part, wanted.values(), 4), strict=True):
        parameter[len(part) :] = 0
        parameter[: len(part)] = part
    stored.pop("lm_head.weight", None)  # a copy of the tied embedding
    if stored and griffin.blueprint.groups.pipeline.size() == 1:
        raise InputError(f"{folder}: {min(stored)} does not fit the model's description")
