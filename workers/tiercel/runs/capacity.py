"""The capacity advisor: what other capacity factors would have cost, from a run's own routing counts."""

from collections import defaultdict
from dataclasses import dataclass

from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.moe import MoESpec

_FACTORS = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0)


@dataclass(frozen=True)
class Cost:
    drop_rate: float  # of the assignments
    padding_waste: float  # the share of the padded slots that stay empty


@dataclass(frozen=True)
class FactorAdvice(Cost):
    """The cost over all layers, and in each."""

    factor: float
    capacity: int
    by_layer: list[Cost]


@dataclass(frozen=True)
class CapacityAdvice:
    from_step: int
    to_step: int
    capacity_factor: float | None  # the run's own
    layers: list[int]
    factors: list[FactorAdvice]


def advised_factors(moe: MoESpec) -> list[float]:
    return sorted({*_FACTORS, moe.drop_factor or 1.0})


def _cost(dropped: int, assignments: int, slots: int) -> Cost:
    return Cost(dropped / assignments, 1 - (assignments - dropped) / slots)


def advise(folder: RunFolder, from_step: int = 1, to_step: int | None = None) -> CapacityAdvice:
    """Over the steps of the true curve in that range, both ends included."""
    spec = folder.read_manifest().spec
    if not (moe := spec.moe):
        raise InputError("this run's model is dense; only a model with a `moe` section has a capacity")
    steps = [r for r in folder.events.standing("routing") if from_step <= r["step"] <= (to_step or r["step"])]
    if not steps:
        raise InputError(f"the run has no step from {from_step} to {to_step or 'its end'}; wait, or widen the range")

    layers = list(moe.layers(spec.model))
    overflow: dict[float, list[list[int]]] = defaultdict(list)  # by factor: [steps][layers]
    for record in steps:
        for factor, by_layer in zip(record["factors"], record["overflow"], strict=True):
            overflow[factor].append(by_layer)
    tokens = spec.batch.micro_batch_size * spec.batch.seq_length
    micro_batches = sum(record["micro_batches"] for record in steps)

    def advice(factor: float) -> FactorAdvice:
        capacity, dropped = moe.capacity(tokens, factor), list(map(sum, zip(*overflow[factor], strict=True)))
        assignments, slots = micro_batches * tokens * moe.router_topk, micro_batches * capacity * moe.num_experts
        overall = _cost(sum(dropped), assignments * len(layers), slots * len(layers))
        by_layer = [_cost(count, assignments, slots) for count in dropped]
        return FactorAdvice(overall.drop_rate, overall.padding_waste, factor, capacity, by_layer)

    factors = [advice(factor) for factor in sorted(overflow) if len(overflow[factor]) == len(steps)]
    return CapacityAdvice(steps[0]["step"], steps[-1]["step"], moe.drop_factor, layers, factors)
