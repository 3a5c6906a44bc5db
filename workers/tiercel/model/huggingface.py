"""Hugging Face RecurrentGemma folders: their config and tensor names in Tiercel's terms."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tiercel.model.layers import NORM_EPSILON
from tiercel.spec.errors import InputError, SpecError
from tiercel.spec.model import CONVOLUTION_TAPS, ModelSpec
from tiercel.spec.text import read_text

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

# Settings that Griffin does not vary.
_FIXED = {
    "model_type": "recurrent_gemma",
    "attention_bias": False,
    "conv1d_width": CONVOLUTION_TAPS,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": NORM_EPSILON,
    "tie_word_embeddings": True,
    "rope_scaling": None,
    "rope_type": "default",
}

# What transformers assumes for a key that config.json leaves out.
_DEFAULTS = {
    "num_hidden_layers": 26,
    "hidden_size": 2560,
    "intermediate_size": 7680,
    "num_attention_heads": 10,
    "attention_window_size": 2048,
    "vocab_size": 256_000,
    "logits_soft_cap": 30.0,
    "partial_rotary_factor": 0.5,
    "rope_theta": 10000.0,
    "_block_types": ["recurrent", "recurrent", "attention"],
}


def tensor_name(name: str, model: ModelSpec) -> str:
    """What Hugging Face calls one of Tiercel's parameters."""
    if ".mixer.output." in name:
        is_recurrent = model.blocks[int(name.split(".")[1])] == "recurrent"
        name = name.replace(".output.", ".linear_out." if is_recurrent else ".o_proj.")
    for ours, theirs in _RENAMES.items():
        name = name.replace(ours, theirs)
    return f"model.{name}"


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON; download it again") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object; download it again")
    return content


def read_model_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    stored = _read_json(path)
    config = {**_DEFAULTS, **stored, **(stored.get("rope_parameters") or {})}
    for key, expected in _FIXED.items():
        if config.get(key, expected) != expected:
            raise InputError(f"{path}: {key} is {config[key]!r}; Tiercel reads only models with {expected!r}")
    try:
        keys = {
            "num_layers": config["num_hidden_layers"],
            "hidden_size": config["hidden_size"],
            "num_attention_heads": config["num_attention_heads"],
            "num_query_groups": config.get("num_key_value_heads") or config["num_attention_heads"],
            "ffn_hidden_size": config["intermediate_size"] // 2,
            "recurrent_width": config.get("lru_width"),
            "window_size": config["attention_window_size"] - 1,
            "block_pattern": config.get("block_types") or config["_block_types"],
            "vocab_size": config["vocab_size"],
            "rotary_percentage": config["partial_rotary_factor"],
            "rotary_base": config["rope_theta"],
            "logits_soft_cap": config["logits_soft_cap"],
        }
        return ModelSpec.parse(keys, "model")
    except (SpecError, TypeError) as error:
        raise InputError(f"{path} does not describe a valid model: {error}") from None


def _stored_tensors(folder: Path) -> Iterator[tuple[Path, str, torch.Tensor]]:
    index = folder / "model.safetensors.index.json"
    names = set(_read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    for file in sorted(folder / name for name in names):
        try:
            with safe_open(file, "pt") as tensors:
                yield from ((file, name, tensors.get_tensor(name)) for name in tensors.keys())  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {file} ({error}); Tiercel needs whole safetensors files") from None


@torch.no_grad()
def read_weights(folder: Path, model: ModelSpec, weights: dict[str, torch.Tensor]) -> None:
    """Fill whole tensors, named as Tiercel names them, in place."""
    unfilled = {tensor_name(name, model): tensor for name, tensor in weights.items()}
    for file, name, stored in _stored_tensors(folder):
        if name == "lm_head.weight":  # a copy of the tied embedding
            continue
        target = unfilled.pop(name, None)
        if target is None or target.squeeze().shape != stored.squeeze().shape:
            raise InputError(f"{file}: {name} of shape {list(stored.shape)} does not fit config.json")
        target.copy_(stored.view_as(target))
    if unfilled:
        raise InputError(f"{folder} lacks {len(unfilled)} tensors that config.json needs, such as {min(unfilled)}")
