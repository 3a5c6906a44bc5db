"""Parameters and FLOPs, counted from the spec alone."""

from typing import NamedTuple

from tiercel.spec.model import CONVOLUTION_TAPS, ModelSpec
from tiercel.spec.moe import MoESpec


class _Count(NamedTuple):
    matrices: int  # weights that take part in a matrix product
    others: int


def _mixer(model: ModelSpec, index: int) -> _Count:
    hidden, lru = model.hidden_size, model.lru_width
    if model.block_pattern[index % len(model.block_pattern)] == "attention":
        return _Count(2 * hidden * hidden + 2 * hidden * model.num_query_groups * model.head_size, hidden)
    # Five biases (x, y, convolution, two gates), the decay and the taps; then the output's bias.
    return _Count(3 * hidden * lru + 2 * lru * lru // model.gate_blocks, (6 + CONVOLUTION_TAPS) * lru + hidden)


def _mlp(model: ModelSpec, moe: MoESpec | None, index: int, active: bool) -> _Count:
    hidden, inputs = model.hidden_size, 2 if model.gated_linear_unit else 1
    if not moe or index not in moe.layers(model):
        return _Count((inputs + 1) * hidden * model.mlp_width, inputs * model.mlp_width + hidden)
    experts = moe.router_topk if active else moe.num_experts
    return _Count(hidden * (experts * (inputs + 1) * moe.expert_width(model) + moe.num_experts), 0)


def _whole(model: ModelSpec, moe: MoESpec | None, active: bool) -> _Count:
    # The tied embedding is a matrix, as the head. The others here are the norms.
    parts = [_Count(model.vocabulary * model.hidden_size, (2 * model.num_layers + 1) * model.hidden_size)]
    for index in range(model.num_layers):
        parts += [_mixer(model, index), _mlp(model, moe, index, active)]
    return _Count(*map(sum, zip(*parts, strict=True)))


def count_parameters(model: ModelSpec, moe: MoESpec | None = None, *, active: bool = False) -> int:
    """All of them, or with `active` those that one token meets."""
    return sum(_whole(model, moe, active))


def flops_per_token(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> float:
    """Matrix-product FLOPs of a forward and backward pass. Recomputation, masked keys and padding do not count."""
    reach = min(model.window_size + 1, seq_length)
    mean_keys = reach - reach * (reach - 1) / (2 * seq_length)
    attention = 2 * mean_keys * model.hidden_size * model.blocks.count("attention")
    return 6 * (_whole(model, moe, active=True).matrices + attention)
