"""What each phase does to the rate, the batch, the mix and the sources' epochs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tiercel.data.mixing import Mix, Sized, mixes
from tiercel.plan.sizes import SourceSize
from tiercel.spec.data import Skips
from tiercel.spec.listed import SourceKey, key_of
from tiercel.spec.phase_schedule import Phase, PhaseSchedule

_JUMP = 1.2  # times, from one step to the next


@dataclass(frozen=True)
class Share:
    name: str | None
    path: str
    share: float
    epochs: float | None  # by the last step, at this `seq_length`; None: it has no sample, or does not exist yet
    counted: float  # the share of its samples' positions that count in the loss
    padding: float  # and of those that hold no token
    too_long: int  # records that are left out


@dataclass(frozen=True)
class PhasePlan:
    phase: str | int
    from_step: int
    to_step: int
    tokens: int
    seq_length: int
    micro_batch_size: int
    global_batch_size: tuple[int, int]  # in the first step and in the last
    lr: tuple[float, float]
    sources: list[Share]
    counted: float  # of all its positions


def planned_mixes(phase_schedule: PhaseSchedule, sizes: Mapping[SourceKey, SourceSize]) -> list[Mix]:
    def of(phase: Phase) -> list[Sized]:
        data, length = phase.spec.data, phase.spec.batch.seq_length
        return [sizes[key_of(source, data)].at(length) for source in data.sources]

    return mixes(phase_schedule.phases, of, phase_schedule.held_out_fraction)


def _use_of_positions(size: SourceSize, seq_length: int) -> tuple[float, float, int]:
    if not size.packings:
        return 1.0, 0.0, 0
    packing = size.packings[seq_length]
    samples = max(1, packing.samples + packing.held_out)
    return packing.counted / (samples * seq_length), 1 - packing.tokens / (samples * (seq_length + 1)), packing.too_long


def plan_steps(
    phase_schedule: PhaseSchedule, mix: Mix, sizes: Mapping[SourceKey, SourceSize], first: int, last: int
) -> PhasePlan:
    """Of one phase."""
    phase = phase_schedule.at(first)
    batch, data = phase.spec.batch, phase.spec.data
    reach = Skips(data.skip_samples).position(phase_schedule.after(last).samples - 1) + 1
    sources = [
        Share(
            source.name,
            source.path,
            float(share),
            mix.drawn_from(index, reach) / lane.size
            if lane.size and not sizes[key_of(source, data)].is_missing
            else None,
            *_use_of_positions(sizes[key_of(source, data)], batch.seq_length),
        )
        for index, (source, share, lane) in enumerate(zip(data.sources, mix.shares, mix.lanes, strict=True))
    ]
    return PhasePlan(
        phase.label,
        first,
        last,
        phase_schedule.after(last).tokens - phase_schedule.after(first - 1).tokens,
        batch.seq_length,
        batch.micro_batch_size,
        (len(phase_schedule.samples_of(first)), len(phase_schedule.samples_of(last))),
        (phase_schedule.learning_rate(first), phase_schedule.learning_rate(last)),
        sources,
        1 - sum(source.share * (1 - source.counted) for source in sources),
    )


def _is_near(rate: float, other: float) -> bool:
    return rate <= _JUMP * other and other <= _JUMP * rate


def rate_jumps(phase_schedule: PhaseSchedule, after_step: int = 0) -> Iterator[str]:
    """Warnings, for the phases that begin after that step."""
    for earlier, phase in zip(phase_schedule.phases, phase_schedule.phases[1:], strict=False):
        step, optimizer = phase.start.step, phase.spec.optimizer
        before, after = phase_schedule.learning_rate(step), phase_schedule.learning_rate(step + 1)
        unchanged = earlier.spec.optimizer.learning_rate(
            step + 1, phase_schedule.end.step, phase_schedule.token_counter(earlier)
        )
        warms_up = optimizer.warmup_from_step == step and phase_schedule.breakpoint_steps(phase)[0] > step + 1
        if step < after_step or warms_up or _is_near(before, after) or _is_near(unchanged, after):
            continue
        floor = " min_lr: null," * (optimizer.min_lr is not None and optimizer.min_lr > before)
        cures = [f"to go on from where it was, set lr: {before:.3g},{floor} warmup_steps: 0"] * (before > 0)
        cures += ["to rise to lr gradually, set warmup_steps to the length of the rise"] * (after > before)
        yield (
            f"The rate jumps from {before:.3g} to {after:.3g} at step {step + 1}. In that phase's optimizer, set "
            f"warmup_from_step: {step}; and {', or '.join(cures)}."
        )
