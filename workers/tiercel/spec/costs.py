"""Parameters and FLOPs, counted from the spec alone."""

from collections.abc import Sequence
from typing import NamedTuple

from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec


class LayerWeights(NamedTuple):
    split: int  # that tensor ranks divide
    whole: int  # that every tensor rank holds, such as norms, output biases and the router
    experts: int
    projections: int  # those of all three that are a dense projection's


def _feed_forward(model: ModelSpec, moe: MoESpec | None, index: int) -> LayerWeights:
    """With the layer's two norms."""
    hidden, inputs = model.hidden_size, 2 if model.gated_linear_unit else 1
    per_unit = (inputs + 1) * hidden  # of an MLP's inner width
    if moe and index in moe.layers(model):
        shared, experts = per_unit * (moe.shared_expert_size or 0), per_unit * moe.num_experts * moe.expert_width(model)
        return LayerWeights(shared, (2 + moe.num_experts) * hidden, experts, shared + experts)
    return LayerWeights((per_unit + inputs) * model.mlp_width, 3 * hidden, 0, per_unit * model.mlp_width)


def layer_weights(model: ModelSpec, moe: MoESpec | None, layers: Sequence[int]) -> LayerWeights:
    """Summed over those layers."""
    blocks, kinds = {kind.name: kind.weights() for kind in model.kinds}, map(model.block_at, layers)
    mixers = (LayerWeights(block.split, block.whole, 0, block.projections) for block in map(blocks.__getitem__, kinds))
    mlps = (_feed_forward(model, moe, index) for index in layers)
    return LayerWeights(*map(sum, zip(LayerWeights(0, 0, 0, 0), *mixers, *mlps, strict=True)))


def _idle(experts: int, moe: MoESpec | None) -> int:
    """Of the experts' weights, those that a token does not meet."""
    return experts - experts * moe.router_topk // moe.num_experts if moe else 0


def count_parameters(model: ModelSpec, moe: MoESpec | None = None, *, active: bool = False) -> int:
    """All of them, or with `active` those that one token meets."""
    split, whole, experts, _ = layer_weights(model, moe, range(model.num_layers))
    return split + whole + experts - active * _idle(experts, moe) + (model.vocabulary + 1) * model.hidden_size


def layer_multiplications(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> list[float]:
    """In each layer's forward pass, for a token."""
    mixers = {kind.name: kind.multiplications(seq_length) for kind in model.kinds}
    mlps = (_feed_forward(model, moe, index) for index in range(model.num_layers))
    router = moe.num_experts * model.hidden_size if moe else 0
    return [
        mixers[block] + mlp.projections - _idle(mlp.experts, moe) + router * bool(mlp.experts)
        for block, mlp in zip(model.blocks, mlps, strict=True)
    ]


def flops_per_token(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> float:
    """Matrix-product FLOPs of a forward and backward pass. Recomputation, masked keys and padding do not count."""
    return 6 * (sum(layer_multiplications(model, moe, seq_length)) + model.vocabulary * model.hidden_size)
