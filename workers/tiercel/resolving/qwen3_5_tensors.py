"""Maps a hybrid's tensors to those of transformers' `qwen3_5`, folding in the settings that it lacks."""

import math
from dataclasses import dataclass

from tiercel.resolving.modelling_config import embedding_scale
from tiercel.resolving.qwen3_5_config import delta_sizes, shared_expert_width
from tiercel.resolving.tensor_parts import Fold, Part, Shape, StoredAs, interleaved, renamed
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec

_OUTSIDE_LAYERS = {
    "embedding.weight": "model.embed_tokens.weight",
    "final_norm.weight": "model.norm.weight",
    "head.weight": "lm_head.weight",
}
# Modules of a layer whose tensors are only renamed.
_LAYER = {
    "mixer_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.router": "mlp.gate",
    "mlp.shared_expert_gate": "mlp.shared_expert_gate",
    **{
        f"{mlp}.{each}": f"{mlp}.{each}_proj" for mlp in ("mlp", "mlp.shared_expert") for each in ("gate", "up", "down")
    },
}
_ATTENTION = {"key": "k_proj", "value": "v_proj", "output": "o_proj", "query_norm": "q_norm", "key_norm": "k_norm"}
_DELTA = {"gate": "in_proj_z", "beta": "in_proj_b", "decay": "in_proj_a", "output": "out_proj", "norm": "norm"}
_QKV = ("query", "key", "value")
_ZERO_GATE = Fold(scale=2.0)  # makes up for a sigmoid gate whose weights are zero


def text_model_name(stored_name: str) -> str | None:
    """Give a stored tensor's name in the text model, or None for the vision tower and multi-token prediction."""
    if stored_name.startswith(("model.visual.", "mtp.")):
        return None
    return stored_name.replace("model.language_model.", "model.", 1)


@dataclass(frozen=True)
class Qwen35Tensors:
    """The tensors of one model in `qwen3_5` form. A stored element that no part covers is zero."""

    model: ModelSpec
    moe: MoESpec | None
    fuses_experts: bool = False  # into `gate_up_proj` and `down_proj`; otherwise each expert has its own tensors

    def stored_as(self, name: str, shape: Shape) -> StoredAs:
        """Say how one of Tiercel's tensors is stored."""
        return StoredAs(self._parts(name, shape), self._fold(name))

    def fillers(self) -> dict[str, Shape]:
        """Give the tensors of zeros that stand for a shared expert, or its gate, which the model lacks."""
        if not self.moe:
            return {}
        hidden, width = self.model.hidden_size, shared_expert_width(self.model, self.moe)
        shapes: dict[str, Shape] = {} if self.moe.shared_expert_gate else {"shared_expert_gate": (1, hidden)}
        if not self.moe.shared_expert_size:
            shapes["shared_expert.gate_proj"] = shapes["shared_expert.up_proj"] = (width, hidden)
            shapes["shared_expert.down_proj"] = (hidden, width)
        layers = range(self.model.num_layers)
        return {f"model.layers.{at}.mlp.{name}.weight": shape for at in layers for name, shape in shapes.items()}

    def _parts(self, name: str, shape: Shape) -> list[Part]:
        if name in _OUTSIDE_LAYERS:
            return renamed(_OUTSIDE_LAYERS[name], shape)
        _, index, module = name.removesuffix(".weight").split(".", 2)
        layer, last = f"model.layers.{index}", module.rpartition(".")[2]
        if module in _LAYER:
            return renamed(f"{layer}.{_LAYER[module]}.weight", shape)
        if module.startswith("mlp.experts."):
            return self._of_experts(f"{layer}.mlp.experts", last, shape)
        if self._attends(name):
            return self._of_attention(f"{layer}.self_attn", last, shape)
        return self._of_gated_delta(f"{layer}.linear_attn", last, shape)

    def _attends(self, name: str) -> bool:
        return self.model.block_at(int(name.split(".")[1])) == "global_attention"

    def _of_experts(self, prefix: str, projection: str, shape: Shape) -> list[Part]:
        experts, outputs, inputs = shape
        if not self.fuses_experts:
            return [Part(f"{prefix}.{n}.{projection}_proj.weight", shape[1:], range(n, n + 1)) for n in range(experts)]
        if projection == "down":
            return renamed(f"{prefix}.down_proj", shape)
        place = ("gate", "up").index(projection)
        return interleaved(f"{prefix}.gate_up_proj", (experts, 2 * outputs, inputs), shape, experts, place)

    def _of_attention(self, prefix: str, module: str, shape: Shape) -> list[Part]:
        if module in _ATTENTION:
            return renamed(f"{prefix}.{_ATTENTION[module]}.weight", shape)
        heads, place = self.model.num_attention_heads, ("query", "gate").index(module)
        return interleaved(f"{prefix}.q_proj.weight", (2 * shape[0], shape[1]), shape, heads, place)

    def _of_gated_delta(self, prefix: str, module: str, shape: Shape) -> list[Part]:
        if module in _DELTA:
            return renamed(f"{prefix}.{_DELTA[module]}.weight", shape)
        if module in ("A_log", "dt_bias"):
            return renamed(f"{prefix}.{module}", shape)
        sizes = delta_sizes(self.model)
        width = 2 * sizes.key_width + sizes.value_width
        start = _QKV.index(module.removesuffix("_convolution")) * sizes.key_width * math.prod(shape[1:])
        if module in _QKV:
            return [Part(f"{prefix}.in_proj_qkv.weight", (width, shape[1]), range(shape[0]), start)]
        return [Part(f"{prefix}.conv1d.weight", (width, 1, shape[1]), range(shape[0]), start)]

    def _fold(self, name: str) -> Fold:
        model, moe = self.model, self.moe
        if name == "embedding.weight":
            return Fold(scale=embedding_scale(model))
        # This leaves out Gated DeltaNet's `norm`, whose gain is its weight in both models.
        if name.endswith("_norm.weight") and not model.layernorm_zero_centered_gamma:
            return Fold(shift=-1.0)
        if name.endswith(".mixer.output.weight") and self._attends(name) and not model.attention_gate:
            return _ZERO_GATE
        if moe and name.endswith(".shared_expert.down.weight") and not moe.shared_expert_gate:
            return _ZERO_GATE
        if moe and name.endswith(".experts.down.weight"):
            return Fold(scale=moe.topk_scaling_factor or 1.0)
        return Fold()
