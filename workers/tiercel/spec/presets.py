"""Named model shapes: the Griffin paper's (arXiv 2402.19427), its Hawks, RecurrentGemma, and hybrids of its sizes."""

import math
from collections.abc import Mapping
from typing import Any

PRESET_VOCABULARY = 256_000  # where there is no tokenizer to take it from
_SHAPE_KEYS = ("hidden_size", "recurrent_width", "num_layers", "num_attention_heads")

_PAPER_SHAPES = {
    "100m": (768, 1024, 12, 6),
    "200m": (1024, 1536, 12, 8),
    "400m": (1536, 2048, 12, 12),
    "1.3b": (2048, 2560, 24, 16),
    "3b": (3072, 4096, 24, 24),
    "7b": (4096, 5632, 32, 32),
    "14b": (5120, 8192, 40, 40),
}
_PAPER = {"num_gate_blocks": 16, "window_size": 1024, "logits_soft_cap": None, "scale_embeddings": False}
# transformers' qwen3_5 form.
_HYBRID = {
    "block_pattern": ("gated_delta", "gated_delta", "gated_delta", "global_attention"),
    "recurrent_width": None,
    "rotary_percentage": 0.25,
    "rotary_base": 1e6,
    "qk_norm": True,
    "attention_gate": True,
    "activation": "silu",
    "linear_bias": False,
    "tie_embeddings": False,
    "logits_soft_cap": None,
    "scale_embeddings": False,
}


def _preset(shape: tuple[int, int, int, int], **keys: Any) -> dict[str, Any]:
    return {**dict(zip(_SHAPE_KEYS, shape, strict=True)), **keys}


PRESETS: dict[str, dict[str, Any]] = {
    **{f"griffin-{size}": _preset(shape, **_PAPER) for size, shape in _PAPER_SHAPES.items()},
    **{f"hawk-{size}": _preset(shape, **_PAPER, block_pattern=("recurrent",)) for size, shape in _PAPER_SHAPES.items()},
    **{f"hybrid-{size}": _preset(shape, **_HYBRID) for size, shape in _PAPER_SHAPES.items()},
    "recurrentgemma-2b": _preset((2560, 2560, 26, 10), num_gate_blocks=10, window_size=2048),
    "recurrentgemma-9b": _preset((4096, 4096, 38, 16), num_gate_blocks=16, window_size=2048),
}


def with_preset(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what a `model` section leaves to its preset."""
    filled = {**PRESETS.get(keys["preset"], {}), **keys}
    heads = filled.get("num_attention_heads")
    if keys["preset"].startswith("hybrid-") and type(heads) is int and heads > 0:
        # A KV head for every four query heads or more, and a power of two, so that tensor ranks divide them.
        filled.setdefault("num_query_groups", math.gcd(heads, 2 ** max(0, heads.bit_length() - 3)))
    return filled
