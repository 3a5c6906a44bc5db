"""Safetensors folders: Hugging Face's tensor names, and reading each rank's part of the weights."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tiercel.megatron.shards import Placement
from tiercel.model.griffin import Griffin
from tiercel.model.parameters import placements
from tiercel.spec.errors import InputError
from tiercel.spec.model import ModelSpec
from tiercel.spec.pretrained import read_pretrained, weight_files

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


def _own_part(stored: Any, placement: Placement) -> torch.Tensor:
    rows = slice(placement.offset[0], placement.offset[0] + placement.rows)
    part = stored[rows]  # only these are read from the disk
    return part.reshape(-1, *placement.whole_shape[1:])[(slice(None), *placement.slices[1:])]


@torch.no_grad()
def read_weights(folder: Path, griffin: Griffin) -> None:
    """On any layout."""
    model, is_huggingface = griffin.blueprint.model, read_pretrained(folder).is_huggingface
    with ExitStack() as stack:
        stored = {}
        for file in weight_files(folder):
            try:
                tensors = stack.enter_context(safe_open(file, "pt"))
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {file} ({error}); Tiercel needs whole safetensors files") from None
            stored.update({name: (file, tensors.get_slice(name)) for name in tensors.keys()})  # noqa: SIM118
        for parameter, placement in placements(griffin, griffin.blueprint.groups):
            name = tensor_name(placement.name, model) if is_huggingface else placement.name
            if name not in stored:
                raise InputError(f"{folder} lacks tensors that its model needs, such as {name}")
            file, tensor = stored.pop(name)
            if [n for n in tensor.get_shape() if n != 1] != [n for n in placement.whole_shape if n != 1]:
                raise InputError(f"{file}: {name} of shape {tensor.get_shape()} does not fit the model's description")
            parameter[placement.rows :] = 0
            parameter[: placement.rows] = _own_part(tensor, placement)
    stored.pop("lm_head.weight", None)  # a copy of the tied embedding
    if stored and griffin.blueprint.groups.pipeline.size() == 1:
        raise InputError(f"{folder}: {min(stored)} does not fit the model's description")
