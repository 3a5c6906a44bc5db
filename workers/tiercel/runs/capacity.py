"""The capacity advisor: what other capacity factors would have cost, from a run's own routing counts."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from tiercel.errors import InputError
from tiercel.runs.folder import RunFolder
from tiercel.runs.log import EventLog
from tiercel.runs.routing import RoutingWindow, routing_windows
from tiercel.spec.job import JobSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.phase_schedule import PhaseSchedule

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


def _counts(log: EventLog, from_step: int, to_step: float) -> Iterator[RoutingWindow]:
    """A sealed pack is read only if the range or a rewind divides one of its stretches."""
    summary, cursor = log.summary(), 0

    def counts(attempt: int, step: int) -> bool:
        return from_step <= step <= to_step and summary.stands(attempt, step)

    def is_divided(stretch: RoutingWindow) -> bool:
        is_whole = counts(stretch.attempt, stretch.first) and counts(stretch.attempt, stretch.last)
        first_wanted = max(stretch.first, from_step)
        return not is_whole and first_wanted <= stretch.last and counts(stretch.attempt, first_wanted)

    def step_by_step(start: int, end: int) -> Iterator[RoutingWindow]:
        events = takewhile(lambda event: event.cursor <= end, log.read(start))
        records = (data for kind, data, _ in events if kind == "routing" and counts(data["attempt"], data["step"]))
        while some := list(islice(records, 1000)):
            yield from routing_windows(some)

    sealed = [pack for pack in log.sealed() if pack.end <= summary.cursor]
    for pack, (_, summed) in zip(sealed, log.run.each(log.digest, sealed), strict=True):
        if pack.start != cursor or any(map(is_divided, summed)):
            yield from step_by_step(cursor, pack.end)
        else:
            yield from (stretch for stretch in summed if counts(stretch.attempt, stretch.first))
        cursor = pack.end
    yield from step_by_step(cursor, summary.cursor)


def _alike(phase_schedule: PhaseSchedule, first: int, last: float, folder: RunFolder) -> tuple[JobSpec, int]:
    def routed(spec: JobSpec) -> tuple[object, ...]:
        return spec.batch.micro_batch_size * spec.batch.seq_length, spec.moe and spec.moe.router_topk

    newest = phase_schedule.at(int(min(last, folder.events.summary().reached)))
    others = (phase for phase in phase_schedule.phases[: newest.place] if routed(phase.spec) != routed(newest.spec))
    return newest.spec, max([first, *(phase.last_step + 1 for phase in others)])


def advise(folder: RunFolder, from_step: int = 1, to_step: int | None = None) -> CapacityAdvice:
    """Over the steps of the true curve in that range, both ends included, as far back as micro-batches are alike."""
    spec, from_step = _alike(folder.read_manifest().spec.phase_schedule, from_step, to_step or math.inf, folder)
    if not (moe := spec.moe):
        raise InputError("this run's model is dense; only a model with a `moe` section has a capacity")
    layers, tokens = list(moe.layers(spec.model)), spec.batch.micro_batch_size * spec.batch.seq_length
    overflow: dict[float, list[int]] = {}  # by factor: [layers]
    steps_at: Counter[float] = Counter()
    first = last = micro_batches = 0
    for stretch in _counts(folder.events, from_step, to_step or float("inf")):
        first, last, micro_batches = first or stretch.first, stretch.last, micro_batches + stretch.micro_batches
        for factor, by_layer in zip(stretch.factors, stretch.overflow, strict=True):
            overflow[factor] = list(map(sum, zip(overflow.get(factor, [0] * len(layers)), by_layer, strict=True)))
            steps_at[factor] += stretch.last - stretch.first + 1
    if not first:
        raise InputError(f"the run has no step from {from_step} to {to_step or 'its end'}; wait, or widen the range")

    def advice(factor: float) -> FactorAdvice:
        capacity, dropped = moe.capacity(tokens, factor), overflow[factor]
        assignments, slots = micro_batches * tokens * moe.router_topk, micro_batches * capacity * moe.num_experts
        overall = _cost(sum(dropped), assignments * len(layers), slots * len(layers))
        by_layer = [_cost(count, assignments, slots) for count in dropped]
        return FactorAdvice(overall.drop_rate, overall.padding_waste, factor, capacity, by_layer)

    factors = [advice(factor) for factor in sorted(overflow) if steps_at[factor] == max(steps_at.values())]
    return CapacityAdvice(first, last, moe.drop_factor, layers, factors)
