"""The `moe` section, and an expert's capacity."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field

from tiercel.errors import Problem, problem
from tiercel.spec.model import ModelSpec
from tiercel.spec.section import Flag, Number, Positive, Section, Size, rule

_BALANCED_BY_LOSS = ("aux_loss", "seq_aux_loss")


class MoESpec(Section):
    num_experts: Annotated[Size, Field(le=4096)]
    """In each layer that has any. Elsewhere: `--num-experts`."""
    router_topk: Size = 2
    """Experts for each token."""
    layer_freq: Size = 1
    """Layer i, from 0, has experts where i mod this is 0."""
    ffn_hidden_size: Size | None = None
    """An expert's inner width. Null: the model's."""
    shared_expert_size: Size | None = None
    """The inner width of an expert that every token passes. Elsewhere: `--moe-shared-expert-intermediate-size`."""
    load_balancing: Literal["aux_loss", "seq_aux_loss", "bias", "sinkhorn", "none"] = "aux_loss"
    """Or `seq_aux_loss`, `bias`, `sinkhorn`, `none`. Elsewhere: `--moe-router-load-balancing-type`."""
    aux_loss_coeff: Number | None = None
    """Null: 0.01, but 0 under `bias`, `sinkhorn` and `none`."""
    z_loss_coeff: Number = 0.0
    """Weighs the router's z-loss."""
    capacity_factor: Annotated[float, Field(strict=True, allow_inf_nan=False)] | None = None
    """Null or negative: dropless. Not with `sinkhorn` or `allgather`. Elsewhere: `--moe-expert-capacity-factor`."""
    pad_to_capacity: Flag | None = None
    """Null: true where there is a capacity. Elsewhere: `--moe-pad-expert-input-to-capacity`."""
    drop_policy: Literal["probs", "position"] = "probs"
    """Or `position`. Elsewhere: `--moe-token-drop-policy`."""
    pre_softmax: Flag | None = None
    """Softmax before the choice. Null: only for top-1, which needs it. Elsewhere: `--moe-router-pre-softmax`."""
    topk_scaling_factor: Positive | None = None
    """Multiplies the weights. Elsewhere: `--moe-router-topk-scaling-factor`."""
    dispatcher: Literal["alltoall", "allgather"] = "alltoall"
    """Or `allgather`. Elsewhere: `--moe-token-dispatcher-type`."""
    tp_extend_ep: Flag = False
    """Tensor ranks hold whole experts. Elsewhere: `--expert-tensor-parallel-size 1`, MindSpeed `--moe-tp-extend-ep`."""

    @property
    def aux_weight(self) -> float:
        if self.aux_loss_coeff is None:
            return 0.01 if self.load_balancing in _BALANCED_BY_LOSS else 0.0
        return self.aux_loss_coeff

    @property
    def has_bias(self) -> bool:
        return self.load_balancing == "bias"

    @property
    def softmax_first(self) -> bool:
        return self.router_topk == 1 if self.pre_softmax is None else self.pre_softmax

    @property
    def drop_factor(self) -> float | None:
        """The capacity factor, or None when dropless."""
        return self.capacity_factor if self.capacity_factor and self.capacity_factor > 0 else None

    @property
    def pads(self) -> bool:
        return self.drop_factor is not None and self.pad_to_capacity is not False

    @property
    def _may_drop(self) -> bool:
        return self.load_balancing != "sinkhorn" and self.dispatcher == "alltoall"

    def capacity(self, tokens: int, factor: float) -> int:
        """How many of a micro-batch's tokens one expert takes. No expert gets a token twice."""
        return min(tokens, math.ceil(Fraction(tokens * self.router_topk, self.num_experts) * Fraction(str(factor))))

    def expert_width(self, model: ModelSpec) -> int:
        return self.ffn_hidden_size or model.mlp_width

    def layers(self, model: ModelSpec) -> range:
        return range(0, model.num_layers, self.layer_freq)

    @rule
    def _enough_experts_to_choose(self) -> Iterator[Problem]:
        if self.router_topk > self.num_experts:
            yield problem("router_topk", f"{self.router_topk} must be at most num_experts {self.num_experts}")

    @rule
    def _the_router_can_learn(self) -> Iterator[Problem]:
        if self.router_topk == 1 and not self.softmax_first:
            yield problem("pre_softmax", "with router_topk 1, a softmax after the choice is always 1; set it to true")

    @rule
    def _the_coefficient_has_a_loss(self) -> Iterator[Problem]:
        if self.aux_weight and self.load_balancing not in _BALANCED_BY_LOSS:
            yield problem("aux_loss_coeff", f"has no effect under load_balancing: {self.load_balancing}; remove it")

    @rule
    def _the_capacity_holds_something(self) -> Iterator[Problem]:
        if self.capacity_factor == 0:
            dropless = "null for dropless" + " and remove pad_to_capacity" * bool(self.pad_to_capacity)
            cure = f"a positive factor, or {dropless}" if self._may_drop else dropless
            yield problem("capacity_factor", f"0 would drop every token; use {cure}")
        elif self.pad_to_capacity and not self.drop_factor:
            cure = "set one, or remove this key" if self._may_drop else "remove this key"
            yield problem("pad_to_capacity", f"needs a positive capacity_factor; {cure}")

    @rule
    def _a_capacity_excludes_sinkhorn(self) -> Iterator[Problem]:
        if self.drop_factor and self.load_balancing == "sinkhorn":
            yield problem("capacity_factor", "needs load_balancing aux_loss, seq_aux_loss, bias or none, not sinkhorn")

    @rule
    def _a_capacity_needs_alltoall(self) -> Iterator[Problem]:
        if self.drop_factor and self.dispatcher != "alltoall":
            yield problem("capacity_factor", f"needs dispatcher alltoall, not {self.dispatcher}")


def shape_of(model: ModelSpec, moe: MoESpec | None) -> dict[str, Any]:
    """What decides the weights' shapes and meaning, under the key that sets it."""
    plain = ("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "vocab_size", "gated_linear_unit")
    return {
        **{f"model.{key}": getattr(model, key) for key in (*plain, "layernorm_zero_centered_gamma")},
        "model.ffn_hidden_size": model.mlp_width,
        "model.recurrent_width": model.lru_width,
        "model.num_gate_blocks": model.gate_blocks,
        "model.block_pattern": model.blocks,
        **{key: value for kind in model.kinds for key, value in kind.shape().items()},
        "moe.num_experts": moe and moe.num_experts,
        "moe.layer_freq": moe and moe.layers(model),
        "moe.ffn_hidden_size": moe and moe.expert_width(model),
        "moe.shared_expert_size": moe and moe.shared_expert_size,
        "moe.load_balancing": moe and moe.has_bias,
    }
