"""Previews what a branch or an amendment would do, before it takes effect."""

from dataclasses import dataclass
from typing import Any

from tiercel.data.tokenizer import Tokenizer
from tiercel.plan.phases import PhasePlan, lr_jump_warnings, plan_steps, planned_mixes
from tiercel.plan.sizes import look_up_data
from tiercel.runs.manifest import Manifest
from tiercel.spec.history import differences
from tiercel.spec.job import JobSpec


@dataclass(frozen=True)
class ChangedKey:
    """A key of the spec whose value changes from a step on."""

    key: str
    before: Any
    after: Any
    from_step: int


@dataclass(frozen=True)
class Preview:
    """What a branch or an amendment would change, and the phases before and after it."""

    step: int  # after which the change holds
    keys: list[ChangedKey]
    before: PhasePlan | None  # the phase so far
    after: list[PhasePlan]
    estimated: bool  # a source has not been tokenized yet
    warnings: list[str]


def preview(earlier: JobSpec, spec: JobSpec, step: int, known: Manifest | None, tokenizer: Tokenizer | None) -> Preview:
    """Preview a change from `earlier` to `spec` after `step`.

    `spec` has been joined to `earlier`. Sources that the manifest `known` describes are not looked up again.
    """
    data = look_up_data(spec, known, tokenizer, step)
    sizes = data.sizes
    phase_schedule = spec.phase_schedule
    mixes = planned_mixes(phase_schedule, sizes)
    current = phase_schedule.at(step)
    return Preview(
        step=step,
        keys=[ChangedKey(*change) for change in differences(earlier, spec, step)],
        before=plan_steps(phase_schedule, mixes[current.place], sizes, current.first_step, step) if step else None,
        after=[
            plan_steps(phase_schedule, mix, sizes, max(phase.first_step, step + 1), phase.last_step)
            for phase, mix in zip(phase_schedule.phases, mixes, strict=True)
            if phase.last_step > step
        ],
        estimated=any(size.is_estimate for size in sizes.values()),
        warnings=[*lr_jump_warnings(phase_schedule, step), *data.notes],
    )
