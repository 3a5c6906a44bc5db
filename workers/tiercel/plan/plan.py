"""The plan. It calls the same schedules as the workers, so its counts are the run's."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tiercel.data.corpus import held_out_samples
from tiercel.data.order import Blend
from tiercel.data.preparation import find_tokenizer, source_warnings, with_tokenizer
from tiercel.data.tokenizer import Tokenizer
from tiercel.kinds.block import FP32
from tiercel.plan.advice import USABLE_SHARE, efficient_worker_counts, idle_share, overrides_that_fit
from tiercel.plan.memory import Memory, worker_memory
from tiercel.plan.sizes import source_size
from tiercel.spec.capacity import Capacity
from tiercel.spec.costs import count_parameters, flops_per_token, layer_weights
from tiercel.spec.data import Skips
from tiercel.spec.errors import InputError, Problem, SpecError
from tiercel.spec.job import JobSpec

_CURVE_POINTS = 100
_MANY_EPOCHS = 4  # beyond this, repeated text is worth little (Muennighoff et al., arXiv 2305.16264)
_GPUS_UNKNOWN = "This plan is for CPUs, but the job will use GPUs if the autoscaler has any; set workers.accelerator."


@dataclass(frozen=True)
class BatchStage:
    from_step: int
    to_step: int
    global_batch_size: int


@dataclass(frozen=True)
class Rate:
    step: int
    lr: float


@dataclass(frozen=True)
class SourcePlan:
    path: str
    tokens: int
    samples: int  # for training
    share: float
    epochs: float | None
    estimated: bool  # until it has been tokenized
    left_out: dict[str, str]  # files beside the data, each with what it is


@dataclass(frozen=True)
class Fit:
    fits: bool | None  # None where the cluster is not known, or only its autoscaler could tell
    reason: str | None
    memory_per_worker: int | None
    overrides: dict[str, Any] | None  # with which the job would fit that memory


@dataclass(frozen=True)
class Plan:
    parameters: int
    active_parameters: int
    total_steps: int
    total_samples: int
    total_tokens: int
    flops: float
    accelerator: str
    precision: str
    batch_stages: list[BatchStage]
    learning_rate: list[Rate]
    sources: list[SourcePlan]
    memory: Memory  # of the fullest worker, at the job's fewest workers
    checkpoint_bytes: int
    efficient_worker_counts: list[int]
    idle_share: float
    cluster: Fit
    warnings: list[str]


def make_plan(spec: JobSpec, capacity: Capacity | None, memory_per_worker: int | None = None) -> Plan:
    """`memory_per_worker` overrides what `capacity` says, and makes `auto` mean a GPU."""
    tokenizer = find_tokenizer(spec)
    has_gpus = bool(memory_per_worker or (capacity and capacity.has_gpus))
    is_a_guess = spec.workers.accelerator == "auto" and not has_gpus and capacity and capacity.has_gpus is None
    spec = with_tokenizer(spec, tokenizer).resolve(gpus_available=has_gpus)
    tokens, stages = spec.total_samples * spec.batch.seq_length, spec.stages
    sources, memory = _sources(spec, tokenizer), worker_memory(spec, spec.workers.fewest)
    ends = [*(stage.steps_before for stage in stages[1:]), spec.total_steps]
    fit = _fit(spec, memory, capacity, memory_per_worker)
    return Plan(
        parameters=(parameters := count_parameters(spec.model, spec.moe)),
        active_parameters=count_parameters(spec.model, spec.moe, active=True),
        total_steps=spec.total_steps,
        total_samples=spec.total_samples,
        total_tokens=tokens,
        flops=flops_per_token(spec.model, spec.moe, spec.batch.seq_length) * tokens,
        accelerator=spec.workers.accelerator,
        precision=spec.precision.describe(on_gpus=spec.workers.accelerator == "gpu"),
        batch_stages=[BatchStage(s.steps_before + 1, end, s.size) for s, end in zip(stages, ends, strict=True)],
        learning_rate=_rates(spec),
        sources=sources,
        memory=memory,
        checkpoint_bytes=_checkpoint_bytes(spec, parameters),
        efficient_worker_counts=efficient_worker_counts(spec),
        idle_share=idle_share(spec, spec.workers.most),
        cluster=fit,
        warnings=[*_warnings(spec, sources, fit), *([_GPUS_UNKNOWN] if is_a_guess else [])],
    )


def _checkpoint_bytes(spec: JobSpec, parameters: int) -> int:
    projections = layer_weights(spec.model, spec.moe, range(spec.model.num_layers)).projections
    state = spec.optimizer.kind.state_size(parameters, projections)
    return int(FP32 * parameters + state.elementwise + state.owned)


def _rates(spec: JobSpec) -> list[Rate]:
    last, optimizer, pace = spec.total_steps, spec.optimizer, spec.pace
    steps = {1, *optimizer.corner_steps(last, pace), *(last * n // _CURVE_POINTS for n in range(_CURVE_POINTS + 1))}
    if optimizer.lr_batch_scaling != "none":  # it jumps with the size
        steps.update(stage.steps_before + after for stage in spec.stages[:_CURVE_POINTS] for after in (0, 1))
    return [Rate(step, optimizer.learning_rate(step, last, pace)) for step in sorted(steps) if 1 <= step <= last]


def _sources(spec: JobSpec, tokenizer: Tokenizer | None) -> list[SourcePlan]:
    sizes, problems = [], []
    for index, source in enumerate(spec.data.sources):
        try:
            sizes.append(source_size(source, spec, tokenizer))
        except InputError as error:
            problems.append(Problem(("data", "sources", index), str(error)))
    if problems:
        raise SpecError(problems)
    totals = [max(0, size.tokens - 1) // spec.batch.seq_length for size in sizes]
    trained = [total - held_out_samples(total, spec) for total in totals]
    weights = [source.weight or max(1, samples) for source, samples in zip(spec.data.sources, trained, strict=True)]
    blend, reach = Blend(weights), Skips(spec.data.skip_samples).position(spec.total_samples - 1) + 1
    drawn = [blend.drawn_from(index, reach) for index in range(len(sizes))]
    return [
        SourcePlan(
            source.path,
            size.tokens,
            samples,
            count / reach,
            count / samples if samples else None,
            size.is_estimate,
            size.left_out,
        )
        for source, size, samples, count in zip(spec.data.sources, sizes, trained, drawn, strict=True)
    ]


def _fit(spec: JobSpec, memory: Memory, capacity: Capacity | None, given: int | None) -> Fit:
    available = given or (capacity.memory_per_worker(spec.demand) if capacity else None)
    if available and memory.total > USABLE_SHARE * available:
        overrides = overrides_that_fit(spec, available)
        cure = " ".join(f"--set {key}={json.dumps(value)}" for key, value in (overrides or {}).items())
        reason = (
            f"a worker needs {memory.total / 2**30:.1f} GiB for tensors, and can use {USABLE_SHARE:.0%} of its "
            f"{available / 2**30:.1f}; " + (f"it would fit with {cure}" if cure else "no usual layout would fit")
        )
        return Fit(False, reason, available, overrides)
    too_small = capacity.why_too_small(spec.demand) if capacity and not given else None
    if too_small and capacity and capacity.growth == "autoscaler":
        return Fit(None, None, available, None)
    return Fit(not too_small if capacity or given else None, too_small, available, None)


def _warnings(spec: JobSpec, sources: list[SourcePlan], fit: Fit) -> Iterator[str]:
    if fit.reason:
        yield f"The job does not fit: {fit.reason}."
    if (idle := idle_share(spec, spec.workers.most)) > 0.005:
        counts = ", ".join(map(str, efficient_worker_counts(spec)[-6:])) or "no count"
        yield f"{spec.workers.most} workers idle in {idle:.0%} of their micro-batches; {counts} would waste nothing."
    yield from source_warnings(spec.data)
    for source in sources:
        about = "about " * source.estimated
        if source.epochs is None:
            yield f"{source.path} has {about}{source.tokens} tokens, too few for one training sample."
        elif source.epochs > 1 and spec.batch.dataloader_type == "single":
            yield f"{source.path} would be read {about}{source.epochs:.2f} times, which dataloader_type single refuses."
        elif source.epochs > _MANY_EPOCHS:
            yield f"{source.path} is read {about}{source.epochs:.1f} times."
    if (reached := spec.stages[-1].size) < spec.batch.global_batch_size:
        yield f"The job ends at batch size {reached}, before the ramp reaches {spec.batch.global_batch_size}."
    if (warm := spec.optimizer.corner_steps(spec.total_steps, spec.pace)[0]) >= spec.total_steps:
        yield f"The job ends at step {spec.total_steps}, within its {warm} warm-up steps."
    for kind in spec.model.kinds:
        yield from kind.warnings()
    yield from spec.optimizer.kind.warnings()
    if spec.precision.fp8 and spec.workers.accelerator == "cpu":
        yield "FP8 is emulated on CPUs: it has FP8's rounding, and is slower than fp32."
    if spec.train.keep_checkpoints == 1:
        yield "With one checkpoint kept, a damaged one ends the run."
