"""What a plan says about a job that would waste its workers."""

import math
from collections.abc import Iterator
from itertools import islice

from tiercel.ray_cluster.capacity import Capacity, Demand
from tiercel.spec.costs import flops_per_token
from tiercel.spec.job import JobSpec
from tiercel.spec.phase_schedule import Phase

_IDLE_PIPELINE = 0.3  # of its time
_ROOMY_VOCABULARY = 1.25  # times the tokenizer's


def _micro_batches(spec: JobSpec) -> Iterator[tuple[int, int, int]]:
    """A number of steps, how many each of them has, and the workers that share one."""
    for phase in spec.phase_schedule.phases:
        for first, last, size in phase.batch_stages:
            yield last - first + 1, size // phase.spec.batch.micro_batch_size, phase.spec.parallel.replica_size


def efficient_worker_counts(spec: JobSpec) -> list[int]:
    """Those with which no step needs a filler."""
    common, group = math.gcd(*(count * size for _, count, size in _micro_batches(spec))), Demand.of(spec).group
    divisors = {d for low in range(1, math.isqrt(common) + 1) if common % low == 0 for d in (low, common // low)}
    return [count for count in sorted(divisors) if count % group == 0]


def idle_share(spec: JobSpec, workers: int) -> float:
    """Of the whole job's micro-batches, those that are fillers."""
    found = [(steps * size, count, max(1, workers // size)) for steps, count, size in _micro_batches(spec)]
    run = sum(weight * -(-count // replicas) * replicas for weight, count, replicas in found)
    return 1 - sum(weight * count for weight, count, _ in found) / run


def _idle_pipeline(phase: Phase, workers: int) -> Iterator[str]:
    batch, parallel, stages = phase.spec.batch, phase.spec.parallel, phase.spec.pipeline_stages(workers)
    replicas = max(1, workers // parallel.replica_size)
    steps = [
        (last - first + 1, -(-size // batch.micro_batch_size // replicas)) for first, last, size in phase.batch_stages
    ]
    turns, used = sum(n * stages.turns(rounds) for n, rounds in steps), sum(n * rounds for n, rounds in steps)
    if (idle := 1 - used * sum(stages.work) / (turns * max(stages.work) * stages.stages)) > _IDLE_PIPELINE:
        is_starved = used * stages.interleave < (1 - idle / 2) * turns
        cause = f"a replica has at most {steps[-1][1]} micro-batches in a step" if is_starved else "they differ in work"
        cure = "Lower parallel.pipeline" + " or batch.micro_batch_size" * (is_starved and batch.micro_batch_size > 1)
        yield f"The pipeline's {stages.stages} stages idle {idle:.0%} of the time: {cause}. {cure}."


def _across_nodes(phase: Phase, workers: int, per_node: int) -> Iterator[str]:
    parallel = phase.spec.parallel
    for key, size in (("tensor", parallel.tensor), ("expert", parallel.expert), ("context", parallel.context)):
        span = size * (1 if key == "tensor" else parallel.tensor)
        if size > 1 and workers > per_node and per_node % span:
            keys = "parallel.tensor" if span == size and key == "tensor" else f"parallel.tensor x parallel.{key}"
            yield (
                f"The {key} groups reach across nodes of {per_node} GPUs, so every layer waits for the network. "
                f"Make {keys}, which is {span}, a divisor of {per_node}."
            )


def layout_warnings(spec: JobSpec, per_node: int) -> list[str]:
    """Of each kind, the first phase's."""
    workers, phases, on_gpus = spec.workers.most, spec.phase_schedule.phases, spec.workers.accelerator == "gpu"
    idle = (found for phase in phases if spec.parallel.pipeline > 1 for found in _idle_pipeline(phase, workers))
    across = (found for phase in phases if on_gpus for found in _across_nodes(phase, workers, per_node))
    return [*islice(idle, 1), *dict.fromkeys(across)]


def vocabulary_warning(spec: JobSpec, tokens: int) -> Iterator[str]:
    """`tokens` is the number of the tokenizer's."""
    model = spec.model
    if model.vocabulary > _ROOMY_VOCABULARY * tokens + 1024 and not model.init_from:
        share = (
            6
            * (model.vocabulary - tokens)
            * model.hidden_size
            / flops_per_token(model, spec.moe, spec.batch.seq_length)
        )
        yield (
            f"model.vocab_size is {model.vocabulary:,}, and the tokenizer has {tokens:,} tokens: {share:.0%} of the "
            "work is for tokens that never occur. Use --set model.vocab_size=null."
        )


def save_buffer_warning(spec: JobSpec, save_buffer: int, capacity: Capacity | None) -> Iterator[str]:
    """Warn if a node's host memory cannot hold the copies that its GPU workers pin for saving."""
    if not capacity or spec.workers.accelerator != "gpu":
        return
    for node in capacity.at_most:
        workers = min(Demand.of(spec).fitting(node), spec.workers.fewest)
        if workers * save_buffer > node.get("memory", math.inf):
            yield (
                f"To save, {workers} workers on a node pin {workers * save_buffer / 2**30:.0f} GiB of its host memory, "
                f"and it has {node['memory'] / 2**30:.0f}. Give the nodes more memory, or use more workers."
            )
            return
