"""Parameters and FLOPs, counted from the spec alone."""

from typing import NamedTuple

from tiercel.spec.model import CONVOLUTION_TAPS, ModelSpec
from tiercel.spec.moe import MoESpec


class LayerWeights(NamedTuple):
    matrices: int  # that take part in a matrix product, and that tensor ranks divide
    others: int  # that tensor ranks divide
    whole: int  # that every tensor rank holds: norms, output biases and the router
    experts: int


def layer_weights(model: ModelSpec, moe: MoESpec | None, index: int) -> LayerWeights:
    hidden, lru, inputs = model.hidden_size, model.lru_width, 2 if model.gated_linear_unit else 1
    if model.block_at(index) == "attention":
        matrices, others = 2 * hidden * hidden + 2 * hidden * model.num_query_groups * model.head_size, 0
    else:  # five biases (x, y, convolution, two gates), the decay and the taps
        matrices, others = 3 * hidden * lru + 2 * lru * lru // model.gate_blocks, (6 + CONVOLUTION_TAPS) * lru
    if moe and index in moe.layers(model):
        experts = moe.num_experts * (inputs + 1) * hidden * moe.expert_width(model)
        return LayerWeights(matrices, others, (3 + moe.num_experts) * hidden, experts)
    width = model.mlp_width
    return LayerWeights(matrices + (inputs + 1) * hidden * width, others + inputs * width, 4 * hidden, 0)


def _all_layers(model: ModelSpec, moe: MoESpec | None, *, active: bool) -> LayerWeights:
    layers = (layer_weights(model, moe, index) for index in range(model.num_layers))
    total = LayerWeights(*map(sum, zip(*layers, strict=True)))
    return total._replace(experts=total.experts * moe.router_topk // moe.num_experts) if moe and active else total


def count_parameters(model: ModelSpec, moe: MoESpec | None = None, *, active: bool = False) -> int:
    """All of them, or with `active` those that one token meets."""
    return sum(_all_layers(model, moe, active=active)) + (model.vocabulary + 1) * model.hidden_size


def flops_per_token(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> float:
    """Matrix-product FLOPs of a forward and backward pass. Recomputation, masked keys and padding do not count."""
    reach = min(model.window_size + 1, seq_length)
    mean_keys = reach - reach * (reach - 1) / (2 * seq_length)
    attention = 2 * mean_keys * model.hidden_size * model.blocks.count("attention")
    layers, routers = _all_layers(model, moe, active=True), len(moe.layers(model)) * moe.num_experts if moe else 0
    return 6 * (layers.matrices + layers.experts + (model.vocabulary + routers) * model.hidden_size + attention)
