"""The architecture."""

from tiercel.nemo.conversion import Conversion
from tiercel.nemo.reasons import reason_for
from tiercel.spec.model import NORM_EPSILON

_SAME_NAME = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "vocab_size"),
    *("rotary_percentage", "rotary_base", "logits_soft_cap", "gated_linear_unit"),
    *("layernorm_zero_centered_gamma", "activations_checkpoint_recurrent"),
)
_RENAMED = {"name": "name", "model.seed": "seed", **{f"model.{key}": f"model.{key}" for key in _SAME_NAME}}
_OFF_WHEN_NULL = {
    "model.logits_soft_cap": None,
    "model.gated_linear_unit": False,
    "model.layernorm_zero_centered_gamma": False,
}
_IMPLIED = {
    "model.normalization": ("RMSNorm", "rmsnorm"),
    "model.layernorm_epsilon": (NORM_EPSILON,),
    "model.activation": ("gelu", "geglu", "fast-geglu"),
    "model.transformer_block_type": ("pre_ln",),
    **{f"model.{key}": (0,) for key in ("attention_dropout", "hidden_dropout", "ffn_dropout")},
    **{f"model.{key}": (False,) for key in ("rotary_interleaved", "qkv_bias", "qk_layernorm", "megatron_legacy")},
    **{f"model.{key}": (False,) for key in ("fp32_residual_connection", "apply_query_key_layer_scaling")},
    **{f"model.{key}": (True,) for key in ("bias", "share_embeddings_and_output_weights", "mcore_gpt")},
    **{f"model.{key}": (True,) for key in ("pre_process", "post_process")},
}
_DEFAULTS_WITHOUT_A_KEY = {
    "model.normalization": "LayerNorm",
    "model.layernorm_epsilon": 1e-5,
    "model.hidden_dropout": 0.1,
    "model.attention_dropout": 0.1,
    "model.init_method_std": 0.02,
}


def convert_model(nemo: Conversion) -> None:
    width, heads = nemo.number("model.hidden_size"), nemo.number("model.num_attention_heads")
    defaults = {"model.ffn_hidden_size": 4 * width, "model.num_query_groups": heads, "model.vocab_size": 256_000}
    nemo.carry(_RENAMED, defaults)
    nemo.keys.update({key: value for key, value in _OFF_WHEN_NULL.items() if nemo.is_null(key)})
    nemo.imply({**_IMPLIED, "model.kv_channels": (width // (heads or 1),)})
    for key, value in _DEFAULTS_WITHOUT_A_KEY.items():
        if nemo.is_unset(key):
            nemo.differs(key, f"unset, so {value} in NeMo; {reason_for(key, value)}")
    # NeMo's Griffin builds no position embedding of any other type.
    if nemo.take("model.position_embedding_type") not in (None, "rope") or nemo.is_null(
        "model.position_embedding_type"
    ):
        nemo.keys["model.position_embedding_type"] = "none"
    if nemo.take_if("model.activations_checkpoint_granularity", "full"):
        nemo.keys.update({"model.recompute_granularity": "full", "model.activations_checkpoint_recurrent": False})
        if nemo.take_if("model.activations_checkpoint_method", "uniform"):
            nemo.take_if("model.activations_checkpoint_num_layers", 1)
    _convert_window(nemo)


def _convert_window(nemo: Conversion) -> None:
    if (window := nemo.peek("model.window_size", (-1, 0))) is None:
        return
    earlier, later = window
    if earlier == -1:
        nemo.keys["model.block_pattern"] = ["recurrent", "recurrent", "global_attention"]
    else:
        nemo.keys["model.window_size"] = earlier
    if not later:
        nemo.take("model.window_size")
