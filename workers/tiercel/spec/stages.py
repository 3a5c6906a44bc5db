"""Which layers each pipeline stage has. They are divided by their work, and the last stage's includes the head."""

from bisect import bisect_left, bisect_right
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tiercel.spec.costs import LayerType, layer_types, multiplications_by_type
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec

_TRIED_INTERLEAVINGS = (2, 3, 4)
_WORTH_INTERLEAVING = 0.95  # of a step's time; it costs memory and messages


class PipelineStages(NamedTuple):
    stages: int
    runs: list[range]  # of layers, in the model's order; run i is on stage i mod `stages`
    work: list[float]  # of each run

    @property
    def interleave(self) -> int:
        return len(self.runs) // self.stages

    def of(self, stage: int) -> list[range]:
        return self.runs[stage :: self.stages]

    def rounds(self, micro_batches: int) -> int:
        """Megatron's interleaved schedule needs one for each stage."""
        return max(micro_batches, self.stages if self.interleave > 1 else 0)

    def turn(self, micro_batches: int) -> int:
        """The micro-batches that go through one run before a stage turns to its next. No turn may be shorter."""
        rounds = self.rounds(micro_batches)
        return next(n for n in range(min(self.stages, rounds), rounds + 1) if not 0 < rounds % n < self.stages)

    def turns(self, micro_batches: int) -> int:
        """Through a run of layers, one after another, in a step."""
        return self.rounds(micro_batches) * self.interleave + self.stages - 1

    def busy_share(self, micro_batches: int) -> float:
        """Of the stages' time in a step, if each turn lasts as long as the longest run."""
        return micro_batches * sum(self.work) / (self.turns(micro_batches) * max(self.work) * self.stages)

    def in_flight(self, stage: int, micro_batches: int) -> float:
        """How many times a stage holds its layers' activations."""
        if self.interleave == 1:
            return min(micro_batches, self.stages - stage)
        warm_up = 2 * (self.stages - stage - 1) + (self.interleave - 1) * self.turn(micro_batches)
        return min(self.rounds(micro_batches), (warm_up + 1) / self.interleave)


def _evenly(layers: int, parts: int) -> list[int]:
    each, extra = divmod(layers, parts)
    return [part * each + min(part, extra) for part in range(parts + 1)]


def _within(limit: int, before: list[int], parts: int) -> list[int]:
    """The last part takes all that it can, and so on. Only that one, which has the head, may have no layer."""
    edges = [len(before) - 1]
    for part in reversed(range(parts)):
        edges.append(min(edges[-1] - 1, max(part, bisect_left(before, before[edges[-1]] - limit))))
    return [0, *edges[-2::-1]]


def divide_layers(
    model: ModelSpec, moe: MoESpec | None, seq_length: int, stages: int, interleave: int = 1
) -> PipelineStages:
    """So that the longest run is as short as it can be. Equal numbers of layers are kept where they do as well."""
    each = tuple((layer, round(cost)) for layer, cost in multiplications_by_type(model, moe, seq_length).items())
    experts, head = moe.layers(model) if moe else range(0), model.vocabulary * model.hidden_size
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
    costs = [*map(dict(each).__getitem__, layer_types(pattern, layers, experts)), head]
    before, parts = [0, *accumulate(costs)], stages * interleave

    def work(edges: list[int]) -> list[float]:
        return [before[stop] - before[start] for start, stop in pairwise(edges)]

    edges = [*_evenly(layers, parts)[:-1], len(costs)]
    if parts > 1:
        limits = range(int(max(work(edges))))
        too_low = bisect_right(limits, False, key=lambda limit: max(work(_within(limit, before, parts))) <= limit)
        edges = _within(too_low, before, parts) if too_low in limits else edges
    return PipelineStages(stages, [range(start, min(stop, layers)) for start, stop in pairwise(edges)], work(edges))


def best_stages(
    model: ModelSpec, moe: MoESpec | None, seq_length: int, stages: int, micro_batches: int
) -> PipelineStages:
    """Interleaved where that shortens a step."""
    best = divide_layers(model, moe, seq_length, stages)
    for interleave in (each for each in _TRIED_INTERLEAVINGS if 1 < stages <= model.num_layers // each):
        other = divide_layers(model, moe, seq_length, stages, interleave)
        if best.busy_share(micro_batches) < _WORTH_INTERLEAVING * other.busy_share(micro_batches):
            best = other
    return best
