"""Parameters and FLOPs, counted from the spec alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec

LayerType = tuple[str, bool]  # its block, and whether it has experts


class LayerWeights(NamedTuple):
    split: int  # that tensor ranks divide
    whole: int  # that every tensor rank holds, such as norms, output biases and the router
    experts: int
    projections: int  # those of all three that are a dense projection's


def _feed_forward(model: ModelSpec, moe: MoESpec | None) -> LayerWeights:
    """With the layer's two norms."""
    hidden, inputs = model.hidden_size, 2 if model.gated_linear_unit else 1
    per_unit = (inputs + 1) * hidden  # of an MLP's inner width
    if moe:
        shared, experts = per_unit * (moe.shared_expert_size or 0), per_unit * moe.num_experts * moe.expert_width(model)
        return LayerWeights(shared, (2 + moe.num_experts) * hidden, experts, shared + experts)
    return LayerWeights((per_unit + inputs) * model.mlp_width, 3 * hidden, 0, per_unit * model.mlp_width)


@lru_cache(maxsize=16)
def layer_types(pattern: tuple[str, ...], layers: int, with_experts: range) -> list[LayerType]:
    """Whatever is counted, is counted once for each type."""
    return [(pattern[index % len(pattern)], index in with_experts) for index in range(layers)]


@lru_cache(maxsize=4096)
def _count_types(
    pattern: tuple[str, ...], layers: int, with_experts: range, runs: tuple[range, ...]
) -> Counter[LayerType]:
    types = layer_types(pattern, layers, with_experts)
    return Counter(chain.from_iterable(types[run.start : run.stop] for run in runs))


def count_types(model: ModelSpec, moe: MoESpec | None, runs: Sequence[range] | None = None) -> Mapping[LayerType, int]:
    """In those runs of layers, or in all."""
    runs = [range(model.num_layers)] if runs is None else runs
    return _count_types(model.block_pattern, model.num_layers, moe.layers(model) if moe else range(0), tuple(runs))


def layer_weights(model: ModelSpec, moe: MoESpec | None, runs: Sequence[range] | None = None) -> LayerWeights:
    """Summed over those runs of layers, or over all."""
    blocks, parts = {kind.name: kind.weights() for kind in model.kinds}, [[0, 0, 0, 0]]
    for (name, has_experts), count in count_types(model, moe, runs).items():
        mixer = LayerWeights(blocks[name].split, blocks[name].whole, 0, blocks[name].projections)
        parts += (
            [count * size for size in part] for part in (mixer, _feed_forward(model, moe if has_experts else None))
        )
    return LayerWeights(*map(sum, zip(*parts, strict=True)))


def _idle(experts: int, moe: MoESpec | None) -> int:
    """Of the experts' weights, those that a token does not meet."""
    return experts - experts * moe.router_topk // moe.num_experts if moe else 0


def count_parameters(model: ModelSpec, moe: MoESpec | None = None, *, active: bool = False) -> int:
    """All of them, or with `active` those that one token meets."""
    split, whole, experts, _ = layer_weights(model, moe)
    return split + whole + experts - active * _idle(experts, moe) + (model.vocabulary + 1) * model.hidden_size


def multiplications_by_type(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> dict[LayerType, float]:
    """In a layer's forward pass, for a token."""
    mixers, found = {kind.name: kind.multiplications(seq_length) for kind in model.kinds}, {}
    for name, has_experts in count_types(model, moe):
        mlp = _feed_forward(model, own := moe if has_experts else None)
        router = own.num_experts * model.hidden_size if own else 0
        found[name, has_experts] = mixers[name] + mlp.projections - _idle(mlp.experts, moe) + router
    return found


def multiplications(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> float:
    """In all layers."""
    each = multiplications_by_type(model, moe, seq_length)
    return sum(count * each[layer] for layer, count in count_types(model, moe).items())


def flops_per_token(model: ModelSpec, moe: MoESpec | None, seq_length: int) -> float:
    """Matrix-product FLOPs of a forward and backward pass. Recomputation, masked keys and padding do not count."""
    return 6 * (multiplications(model, moe, seq_length) + model.vocabulary * model.hidden_size)
