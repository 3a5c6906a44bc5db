"""The plan. It calls the same schedules as the workers, so its counts are the run's."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tiercel.data.mixing import Mix, positions_of
from tiercel.data.preparation import too_long_note, with_tokenizer
from tiercel.errors import InputError
from tiercel.kinds.block import FP32
from tiercel.plan.advice import (
    efficient_worker_counts,
    idle_share,
    layout_warnings,
    save_buffer_warning,
    vocabulary_warning,
)
from tiercel.plan.forecast import Forecast, Forecaster, PlanOptions, gpus_per_node
from tiercel.plan.hardware import GPUS
from tiercel.plan.layouts import Layout, LayoutSearch, Overrides, as_arguments, changed
from tiercel.plan.memory import USABLE_SHARE, Memory, worker_memory
from tiercel.plan.phases import PhasePlan, plan_steps, planned_mixes, rate_jumps
from tiercel.plan.sizes import PlanData, SourceSize, look_up_data
from tiercel.ray_cluster.capacity import Capacity, Demand
from tiercel.spec.costs import count_parameters, flops_per_token, layer_weights
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import Listed, key_of, listed_sources
from tiercel.spec.phase_schedule import Phase, PhaseSchedule
from tiercel.spec.precision import engine_is_installed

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
    samples: int  # for training, in the first phase that has it
    share: float  # of all samples
    epochs: float | None
    estimated: bool  # until it has been tokenized
    left_out: dict[str, str]  # files beside the data, each with what it is
    missing: bool  # it does not exist yet, and has no tokens here


@dataclass(frozen=True)
class Milestone:
    step: int
    reason: str


@dataclass(frozen=True)
class Fit:
    fits: bool | None  # None where the cluster is not known, or only its autoscaler could tell
    reason: str | None
    memory_per_worker: int | None
    overrides: Overrides | None  # with which the job would fit that memory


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
    counted: float  # the share of all tokens that count in the loss
    memory: Memory  # of the fullest worker, at the job's fewest workers
    phases: list[PhasePlan]
    checkpoint_bytes: int
    milestones: list[Milestone]  # besides those of `keep_every`
    most_checkpoints: int  # at one time, without pins and those before spikes
    storage_bytes: int  # that they take
    efficient_worker_counts: list[int]
    idle_share: float
    cluster: Fit
    forecast: Forecast | None  # None where neither the GPU nor a measured speed is known
    assumptions: list[str]
    layouts: list[Layout]  # for a named GPU: those that fit, fastest first
    warnings: list[str]


def _as_asked(spec: JobSpec, options: PlanOptions) -> tuple[JobSpec, Overrides, list[str]]:
    """On the GPUs that the options names, with the overrides that put it there and a warning where none do."""
    if options.gpus and not options.gpu:
        raise InputError("gpus: name their kind too, as with --gpu h100; or set workers.count")
    given: Overrides = {"workers.accelerator": "gpu"} if options.gpu and spec.workers.accelerator == "cpu" else {}
    spec = (
        spec.model_copy(update={"workers": spec.workers.model_copy(update={"accelerator": "gpu"})}) if given else spec
    )
    if options.gpus in (None, spec.workers.count):
        return spec, given, []
    if resized := changed(spec, {"workers.count": options.gpus}):
        return resized, given | {"workers.count": options.gpus}, []
    return spec, given, [f"The spec's layout cannot use {options.gpus} GPUs, so only the other layouts are for those."]


def make_plan(
    spec: JobSpec,
    capacity: Capacity | None,
    memory_per_worker: int | None = None,
    options: PlanOptions = PlanOptions(),  # noqa: B008 - immutable
    *,
    data: PlanData | None = None,
    step: int = 0,
) -> Plan:
    """`memory_per_worker`, or else the options's GPU, overrides what `capacity` says, and makes `auto` mean a GPU.

    `data` spares looking the sources up. The warnings leave out what lies before `step`.
    """
    spec, given, unasked = _as_asked(spec, options)
    memory_per_worker = memory_per_worker or (int(GPUS[options.gpu].memory_gib * 2**30) if options.gpu else None)
    has_engine = (lambda: True) if memory_per_worker else engine_is_installed  # named GPUs are another machine's
    tokenizer, by_key, notes = data or look_up_data(spec, step=step)
    has_gpus = bool(memory_per_worker or (capacity and capacity.has_gpus))
    is_a_guess = spec.workers.accelerator == "auto" and not has_gpus and capacity and capacity.has_gpus is None
    spec = with_tokenizer(spec, tokenizer).resolve(gpus_available=has_gpus, has_engine=has_engine)
    phase_schedule, listed = spec.phase_schedule, listed_sources(spec, "sources")
    sizes, mixes = [by_key[each.key] for each in listed], planned_mixes(phase_schedule, by_key)
    phases = [
        plan_steps(phase_schedule, mixes[each.place], by_key, each.first_step, each.last_step)
        for each in phase_schedule.phases
    ]
    sources = _sources(listed, sizes, phase_schedule, mixes)
    memory, parameters = worker_memory(spec, spec.workers.fewest), count_parameters(spec.model, spec.moe)
    search = LayoutSearch(spec, partial(_room, capacity, memory_per_worker))
    fit, forecaster = (
        _fit(spec, memory, capacity, memory_per_worker, search, given),
        Forecaster.of(spec, options, capacity),
    )
    if options.price is not None and not forecaster:
        raise InputError("price: there is no time to put it on; name a GPU, or an earlier job as measured")
    lacks_fp8 = bool(spec.precision.fp8 and options.gpu and not GPUS[options.gpu].has_fp8)
    return Plan(
        parameters=parameters,
        active_parameters=count_parameters(spec.model, spec.moe, active=True),
        total_steps=spec.total_steps,
        total_samples=spec.total_samples,
        total_tokens=phase_schedule.end.tokens,
        flops=sum(map(_flops, phase_schedule.phases)),
        accelerator=spec.workers.accelerator,
        precision=spec.precision.describe(on_gpus=spec.workers.accelerator == "gpu"),
        batch_stages=[BatchStage(*stretch) for phase in phase_schedule.phases for stretch in phase.batch_stages],
        learning_rate=_rates(phase_schedule),
        sources=sources,
        counted=1 - sum((1 - phase.counted) * phase.tokens for phase in phases) / phase_schedule.end.tokens,
        memory=memory,
        phases=phases,
        checkpoint_bytes=(checkpoint_bytes := _checkpoint_bytes(spec, parameters)),
        milestones=[Milestone(*milestone) for milestone in phase_schedule.milestones()],
        most_checkpoints=(most_checkpoints := _most_checkpoints(spec)),
        storage_bytes=most_checkpoints * checkpoint_bytes,
        efficient_worker_counts=efficient_worker_counts(spec),
        idle_share=idle_share(spec, spec.workers.most),
        cluster=fit,
        forecast=forecaster.forecast(spec) if forecaster else None,
        assumptions=list(forecaster.assumptions(spec)) if forecaster else [],
        layouts=search.fastest(options.gpus or spec.workers.most, forecaster, given)
        if forecaster and options.gpu
        else [],
        warnings=[
            *unasked,
            *[f"The {options.gpu} has no FP8, so the job would be refused; set precision.fp8=null."] * lacks_fp8,
            *_warnings(spec, sources, phases, fit, step),
            *save_buffer_warning(spec, memory.save_buffer, capacity),
            *notes,
            *layout_warnings(spec, gpus_per_node(options, capacity)),
            *(vocabulary_warning(spec, tokenizer.vocabulary) if tokenizer else ()),
            *_too_long(listed, sizes),
            *[_GPUS_UNKNOWN] * bool(is_a_guess),
        ],
    )


def _checkpoint_bytes(spec: JobSpec, parameters: int) -> int:
    projections = layer_weights(spec.model, spec.moe).projections
    state = spec.optimizer.kind.state_size(parameters, projections)
    return int(FP32 * parameters + state.elementwise + state.owned)


def _most_checkpoints(spec: JobSpec) -> int:
    train, total = spec.train, spec.total_steps
    milestones = {
        step for step, _ in spec.phase_schedule.milestones() if not train.keep_every or step % train.keep_every
    }
    for_good = len(milestones) + (total // train.keep_every if train.keep_every else 0)
    being_written, last_healthy, best = 1, 1, bool(train.val_every)
    rotating = train.keep_checkpoints + bool(train.checkpoint_every_s) + being_written + last_healthy + best
    return min(total, for_good + rotating)


def _flops(phase: Phase) -> float:
    spec = phase.spec
    return flops_per_token(spec.model, spec.moe, spec.batch.seq_length) * (phase.end.tokens - phase.start.tokens)


def _rates(phase_schedule: PhaseSchedule) -> list[Rate]:
    last = phase_schedule.end.step
    steps = {last * n // _CURVE_POINTS for n in range(_CURVE_POINTS + 1)}
    for phase in phase_schedule.phases:
        steps.update((phase.first_step, phase.last_step, *phase_schedule.breakpoint_steps(phase)))
        if phase.spec.optimizer.lr_batch_scaling != "none":  # it jumps with the size
            steps.update(step + after for step in phase.ramp_steps[:_CURVE_POINTS] for after in (0, 1))
    return [Rate(step, phase_schedule.learning_rate(step)) for step in sorted(steps) if 1 <= step <= last]


def _sources(
    listed: list[Listed], sizes: list[SourceSize], phase_schedule: PhaseSchedule, mixes: list[Mix]
) -> list[SourcePlan]:
    """Over all phases. A source that the first phase lists twice has two entries."""
    places = {each.key: place for place, each in reversed(list(enumerate(listed)))}
    taken: list[list[tuple[int, int]]] = [[] for _ in listed]  # in each phase: samples drawn, and samples that it has
    for phase, mix in zip(phase_schedule.phases, mixes, strict=True):
        positions, data = positions_of(phase), phase.spec.data
        for index, (source, lane) in enumerate(zip(data.sources, mix.lanes, strict=True)):
            drawn = mix.drawn_from(index, positions.stop) - mix.drawn_from(index, positions.start)
            taken[places[key_of(source, data)] if phase.place else index].append((drawn, lane.size))
    return [
        SourcePlan(
            each.source.path,
            0 if size.is_missing else size.tokens,
            0 if size.is_missing else own[0][1],
            sum(drawn for drawn, _ in own) / positions.stop,
            sum(drawn / samples for drawn, samples in own)
            if all(samples for _, samples in own) and not size.is_missing
            else None,
            size.is_estimate,
            size.left_out or {},
            size.is_missing,
        )
        for each, size, own in zip(listed, sizes, taken, strict=True)
    ]


def _room(capacity: Capacity | None, given: int | None, spec: JobSpec) -> float:
    """More workers may find no place, or share a machine's memory."""
    if given or not capacity:
        return given or 0
    has_place = capacity.growth == "autoscaler" or not capacity.why_too_small(Demand.of(spec))
    return has_place * (capacity.memory_per_worker(Demand.of(spec)) or 0)


def _fit(
    spec: JobSpec, memory: Memory, capacity: Capacity | None, given: int | None, search: LayoutSearch, asked: Overrides
) -> Fit:
    available = given or (capacity.memory_per_worker(Demand.of(spec)) if capacity else None)
    if available and memory.total > USABLE_SHARE * available:
        overrides = (found := search.mildest()) and asked | found
        cure = as_arguments(overrides or {})
        reason = (
            f"a worker needs {memory.total / 2**30:.1f} GiB for tensors, and can use {USABLE_SHARE:.0%} of its "
            f"{available / 2**30:.1f}; " + (f"it would fit with {cure}" if cure else "no usual layout would fit")
        )
        return Fit(False, reason, available, overrides)
    too_small = capacity.why_too_small(Demand.of(spec)) if capacity and not given else None
    if too_small and capacity and capacity.growth == "autoscaler":
        return Fit(None, None, available, None)
    return Fit(not too_small if capacity or given else None, too_small, available, None)


def _too_long(listed: list[Listed], sizes: list[SourceSize]) -> Iterator[str]:
    for each, size in zip(listed, sizes, strict=True):
        for length, packing in (size.packings or {}).items():
            if packing.too_long:
                yield too_long_note(each.source.path, length, packing, is_estimate=size.is_estimate)


def _warnings(spec: JobSpec, sources: list[SourcePlan], phases: list[PhasePlan], fit: Fit, step: int) -> Iterator[str]:
    if fit.reason:
        yield f"The job does not fit: {fit.reason}."
    if (idle := idle_share(spec, spec.workers.most)) > 0.005:
        counts = ", ".join(map(str, efficient_worker_counts(spec)[-6:])) or "no count"
        yield f"{spec.workers.most} workers idle in {idle:.0%} of their micro-batches; {counts} would waste nothing."
    phase_schedule = spec.phase_schedule
    yield from rate_jumps(phase_schedule, step)
    once = (
        plan
        for plan, phase in zip(phases, phase_schedule.phases, strict=True)
        if phase.spec.batch.dataloader_type == "single"
    )
    wrapped = {share.path for plan in once for share in plan.sources if (share.epochs or 0) > 1}
    for source in sources:
        about = "about " * source.estimated
        if source.missing:
            yield f"{source.path} does not exist yet. The plan takes it to be large enough; a job needs it."
        elif source.epochs is None:
            yield f"{source.path} has {about}{source.tokens} tokens, too few for one training sample."
        elif source.path in wrapped:
            yield f"{source.path} would be read {about}{source.epochs:.2f} times, which dataloader_type single refuses."
        elif source.epochs > _MANY_EPOCHS:
            yield f"{source.path} is read {about}{source.epochs:.1f} times."
    last = phase_schedule.phases[-1]
    if (reached := last.batch_stages[-1].size) < (full := last.spec.batch.global_batch_size):
        yield f"The job ends at batch size {reached}, before the ramp reaches {full}."
    if (warm := phase_schedule.breakpoint_steps(last)[0]) >= spec.total_steps:
        yield f"The job ends at step {spec.total_steps}, within its {warm} warm-up steps."
    for kind in spec.model.kinds:
        yield from kind.warnings()
    yield from spec.optimizer.kind.warnings()
    if spec.precision.fp8 and spec.workers.accelerator == "cpu":
        yield "FP8 is emulated on CPUs: it has FP8's rounding, and is slower than fp32."
    if spec.train.keep_checkpoints == 1:
        yield "With one checkpoint kept, a damaged one may end the run."
