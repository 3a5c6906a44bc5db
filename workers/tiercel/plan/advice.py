"""What a plan says about a job that would not fit, or would waste its workers."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from tiercel.plan.memory import worker_memory
from tiercel.spec.errors import SpecError
from tiercel.spec.job import JobSpec
from tiercel.spec.overrides import with_overrides

USABLE_SHARE = 0.85  # the rest goes to temporaries, fragmentation and the runtime
_MOST_DOUBLINGS = 6


def _micro_batches(spec: JobSpec) -> Iterator[tuple[int, int, int]]:
    """A number of steps, how many each of them has, and the workers that share one."""
    for phase in spec.course.phases:
        for first, last, size in phase.stretches:
            yield last - first + 1, size // phase.spec.batch.micro_batch_size, phase.spec.parallel.replica_size


def efficient_worker_counts(spec: JobSpec) -> list[int]:
    """Those with which no step needs a filler."""
    common, group = math.gcd(*(count * size for _, count, size in _micro_batches(spec))), spec.demand.group
    divisors = {d for low in range(1, math.isqrt(common) + 1) if common % low == 0 for d in (low, common // low)}
    return [count for count in sorted(divisors) if count % group == 0]


def idle_share(spec: JobSpec, workers: int) -> float:
    """Of the whole job's micro-batches, those that are fillers."""
    found = [(steps * size, count, max(1, workers // size)) for steps, count, size in _micro_batches(spec)]
    run = sum(weight * -(-count // replicas) * replicas for weight, count, replicas in found)
    return 1 - sum(weight * count for weight, count, _ in found) / run


def _layouts(spec: JobSpec) -> Iterator[dict[str, Any]]:
    """The mildest first: the same workers before more, and less communication before more."""
    parallel = spec.parallel
    experts = {parallel.expert, *((2, 4, 8, spec.moe.num_experts) if spec.moe else ())}
    sizes = product({parallel.tensor, 2, 4, 8}, {parallel.pipeline, 2, 4, 8}, experts)
    by_cost = sorted(sizes, key=lambda layout: (layout[0] * layout[1], layout[1], layout[2]))
    for workers in (spec.workers.fewest << doublings for doublings in range(_MOST_DOUBLINGS + 1)):
        for tensor, pipeline, expert in (layout for layout in by_cost if workers % math.prod(layout) == 0):
            layout = {"parallel.tensor": tensor, "parallel.pipeline": pipeline, "parallel.expert": expert}
            yield {"workers.count": workers, **layout, "parallel.distributed_optimizer": True}
        for context in (2**doublings for doublings in range(1, workers.bit_length()) if workers % 2**doublings == 0):
            yield {"workers.count": workers, "parallel.context": context, "parallel.distributed_optimizer": True}


def overrides_that_fit(spec: JobSpec, memory_bytes: int) -> dict[str, Any] | None:
    document, micro = spec.model_dump(), spec.batch.micro_batch_size
    sizes = [micro, *(size for size in (16, 8, 4, 2, 1) if size < micro and micro % size == 0)]
    recompute = {"model.recompute_granularity": "full", "model.activations_checkpoint_recurrent": False}
    savings = [{"batch.micro_batch_size": size, **extra} for extra in ({}, recompute) for size in sizes]

    def fits(overrides: dict[str, Any]) -> bool:
        """As `--set` on a file would, they leave each phase its own keys."""
        try:
            changed = JobSpec.parse(
                with_overrides(document | {"phases": []}, overrides) | {"phases": document["phases"]}
            )
        except SpecError:
            return False
        return worker_memory(changed, changed.workers.fewest).total <= USABLE_SHARE * memory_bytes

    for layout in _layouts(spec):
        if fits(layout | savings[-1]):  # the leanest
            found = next(layout | saving for saving in savings if fits(layout | saving))
            return {key: value for key, value in found.items() if _at(document, key) != value}
    return None


def _at(document: dict[str, Any], key: str) -> Any:
    section, name = key.split(".")
    return document[section][name]
