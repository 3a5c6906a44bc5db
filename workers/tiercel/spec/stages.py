"""Divides the layers among pipeline stages by their work. The last stage's work includes the output head."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tiercel.spec.costs import LayerType, layer_types, multiplications_by_type
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec

_TRIED_INTERLEAVINGS = (2, 3, 4)
_WORTH_INTERLEAVING = 0.95  # the share of a step's time to beat, as interleaving costs memory and messages


class PipelineStages(NamedTuple):
    """A division of the layers into model chunks, and what it means for the 1F1B schedule."""

    stages: int
    chunks: list[range]  # each model chunk's layers, in order; chunk i is on stage i mod `stages`
    work: list[float]  # each chunk's multiplications for one token

    @property
    def interleave(self) -> int:
        """Give the number of model chunks on each stage: Megatron's virtual pipeline size."""
        return len(self.chunks) // self.stages

    def of(self, stage: int) -> list[range]:
        """Give a stage's model chunks."""
        return self.chunks[stage :: self.stages]

    def scheduled_micro_batches(self, micro_batches: int) -> int:
        """Give the micro-batches to schedule. Megatron's interleaved schedule needs at least one for each stage."""
        return max(micro_batches, self.stages if self.interleave > 1 else 0)

    def microbatch_group_size(self, micro_batches: int) -> int:
        """Give the micro-batches that pass through one model chunk before a stage moves to its next.

        This is Megatron's `microbatch_group_size_per_vp_stage`. No group, not even the last, may be smaller than the
        number of stages, unless the whole step is.
        """
        rounds = self.scheduled_micro_batches(micro_batches)
        return next(n for n in range(min(self.stages, rounds), rounds + 1) if not 0 < rounds % n < self.stages)

    def time_slots(self, micro_batches: int) -> int:
        """Count a step's time slots, bubble included. In a slot, a stage takes one micro-batch through one chunk."""
        return self.scheduled_micro_batches(micro_batches) * self.interleave + self.stages - 1

    def busy_share(self, micro_batches: int) -> float:
        """Give the share of a step that the stages work, if each time slot lasts as long as the slowest chunk."""
        return micro_batches * sum(self.work) / (self.time_slots(micro_batches) * max(self.work) * self.stages)

    def in_flight(self, stage: int, micro_batches: int) -> float:
        """Give the most micro-batches for which a stage holds all its layers' activations at once."""
        if self.interleave == 1:
            return min(micro_batches, self.stages - stage)
        warm_up = 2 * (self.stages - stage - 1) + (self.interleave - 1) * self.microbatch_group_size(micro_batches)
        return min(self.scheduled_micro_batches(micro_batches), (warm_up + 1) / self.interleave)


def _even_edges(layers: int, parts: int) -> list[int]:
    each, extra = divmod(layers, parts)
    return [part * each + min(part, extra) for part in range(parts + 1)]


def _edges_within(limit: int, before: list[int], parts: int) -> list[int]:
    """Cut chunks greedily from the end, each with as much work as the limit allows.

    Only the last, which has the head, may have no layer.
    """
    edges = [len(before) - 1]
    for part in reversed(range(parts)):
        stop = edges[-1]
        earliest = bisect_left(before, before[stop] - limit)
        edges.append(min(stop - 1, max(part, earliest)))  # each earlier chunk needs a layer too
    edges[-1] = 0  # the first chunk takes whatever is left
    return edges[::-1]


def divide_layers(
    model: ModelSpec, moe: MoESpec | None, seq_length: int, stages: int, interleave: int = 1
) -> PipelineStages:
    """Divide the layers so that the slowest model chunk is as fast as it can be.

    Equal numbers of layers are kept where they do as well.
    """
    each = tuple((layer, round(cost)) for layer, cost in multiplications_by_type(model, moe, seq_length).items())
    experts = moe.layers(model) if moe else range(0)
    head = model.vocabulary * model.hidden_size
    return _divided(model.block_pattern, model.num_layers, experts, each, head, stages, interleave)


@lru_cache(maxsize=512)
def _divided(
    pattern: tuple[str, ...],
    layers: int,
    experts: range,
    each: tuple[tuple[LayerType, int], ...],
    head: int,
    stages: int,
    interleave: int,
) -> PipelineStages:
    cost_of = dict(each)
    costs = [*(cost_of[layer] for layer in layer_types(pattern, layers, experts)), head]
    before = [0, *accumulate(costs)]  # the work before each edge
    parts = stages * interleave

    def work(edges: list[int]) -> list[float]:
        return [before[stop] - before[start] for start, stop in pairwise(edges)]

    edges = [*_even_edges(layers, parts)[:-1], len(costs)]
    if parts > 1:
        # Find the lowest limit on a chunk's work that can be met, among those that beat the even division.
        limits = range(int(max(work(edges))))
        lowest = bisect_right(limits, False, key=lambda limit: max(work(_edges_within(limit, before, parts))) <= limit)
        if lowest in limits:
            edges = _edges_within(lowest, before, parts)
    return PipelineStages(stages, [range(start, min(stop, layers)) for start, stop in pairwise(edges)], work(edges))


def best_stages(
    model: ModelSpec, moe: MoESpec | None, seq_length: int, stages: int, micro_batches: int
) -> PipelineStages:
    """Divide the layers, and interleave them where that shortens a step by enough."""
    best = divide_layers(model, moe, seq_length, stages)
    for interleave in _TRIED_INTERLEAVINGS:
        if not 1 < stages <= model.num_layers // interleave:
            continue
        other = divide_layers(model, moe, seq_length, stages, interleave)
        if best.busy_share(micro_batches) < _WORTH_INTERLEAVING * other.busy_share(micro_batches):
            best = other
    return best
