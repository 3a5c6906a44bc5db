"""An export's config.json: for transformers' own RecurrentGemma, or for the modelling file that comes with it."""

from typing import Any

from tiercel.model.griffin import embedding_scale
from tiercel.resolving.pretrained import FIXED_CONFIG
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec

MODELLING_MODULE = "modeling_griffin"


def obstacles(model: ModelSpec, moe: MoESpec | None) -> list[str]:
    """What RecurrentGemma cannot express."""
    lacks = {
        "experts": moe,
        **{what: True for kind in model.kinds for what in kind.export_obstacles()},
        "logits without a soft cap": not model.logits_soft_cap,
        "unscaled embeddings": not model.scale_embeddings,
        "an MLP without a gate": not model.gated_linear_unit,
        "norms that are not zero-centred": not model.layernorm_zero_centered_gamma,
        "a model without attention": not model.attends,
    }
    return [what for what, is_needed in lacks.items() if is_needed]


def _sizes(model: ModelSpec) -> dict[str, Any]:
    return {
        "num_hidden_layers": model.num_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_key_value_heads": model.num_query_groups,
        "vocab_size": model.vocabulary,
        "logits_soft_cap": model.logits_soft_cap,
    }


def recurrent_gemma_config(model: ModelSpec) -> dict[str, Any]:
    return {
        **FIXED_CONFIG,
        "architectures": ["RecurrentGemmaForCausalLM"],
        **_sizes(model),
        "intermediate_size": 2 * model.mlp_width,
        "lru_width": model.lru_width,
        "attention_window_size": model.window_size + 1,
        "block_types": model.blocks if model.num_layers > 100 else model.block_pattern,  # it repeats them 100 times
        "partial_rotary_factor": 0.5,
        "rope_theta": model.rotary_base,
        "pad_token_id": None,  # its default would freeze token 0's row
    }


def own_config(model: ModelSpec, moe: MoESpec | None) -> dict[str, Any] | None:
    """None if the modelling file lacks one of the blocks."""
    if None in (mixers := [model.kind_at(index).exported_mixer() for index in range(model.num_layers)]):
        return None
    classes = {"AutoConfig": "GriffinConfig", "AutoModelForCausalLM": "GriffinForCausalLM"}
    return {
        "model_type": "tiercel_griffin",
        "architectures": ["GriffinForCausalLM"],
        "auto_map": {auto: f"{MODELLING_MODULE}.{name}" for auto, name in classes.items()},
        **_sizes(model),
        "mixers": mixers,
        "intermediate_size": model.mlp_width,
        "recurrent_width": model.lru_width,
        "num_gate_blocks": model.gate_blocks,
        "rotary_size": model.rotary_size,
        "rotary_base": model.rotary_base,
        "embedding_scale": embedding_scale(model),
        "gated_linear_unit": model.gated_linear_unit,
        "zero_centered_norms": model.layernorm_zero_centered_gamma,
        "moe": moe and _experts(model, moe),
    }


def _experts(model: ModelSpec, moe: MoESpec) -> dict[str, Any]:
    return {
        "layers": list(moe.layers(model)),
        "num_experts": moe.num_experts,
        "width": moe.expert_width(model),
        "shared_width": moe.shared_expert_size,
        "top_k": moe.router_topk,
        "has_bias": moe.has_bias,
        "normalizes": not moe.softmax_first,
        "scale": moe.topk_scaling_factor or 1.0,
    }
