"""The rules between a job's phases, its budget and its schedules."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tiercel.errors import Problem, SpecError, problem
from tiercel.spec.changes import SHAPE
from tiercel.spec.phase_schedule import Phase, PhaseSchedule
from tiercel.spec.phases import SECTIONS

if TYPE_CHECKING:
    from tiercel.spec.job import JobSpec


def _check_ends(spec: "JobSpec") -> Iterator[Problem]:
    for place, entry in enumerate(spec.phases):
        if place == len(spec.phases) - 1 and entry.end_key:
            cure = "remove this key, or add a phase after it, which may be {}"
            yield Problem(("phases", place, entry.end_key), f"the last phase runs to the job's end; {cure}")
        elif place < len(spec.phases) - 1 and not entry.end_key:
            yield Problem(
                ("phases", place), "only the last phase runs to the job's end; set until_step or until_tokens"
            )


def _check_steps(spec: "JobSpec", phase_schedule: PhaseSchedule) -> Iterator[Problem]:
    for phase in phase_schedule.phases:
        if phase.last_step > phase.start.step:
            continue
        size = f"{phase.schedule.size_at(0)} samples of {phase.spec.batch.seq_length} tokens"
        begun = f"the phase begins after step {phase.start.step} and token {phase.start.tokens}, with {size}"
        if key := phase.entry.end_key:
            yield Problem(("phases", phase.place, key), f"leaves no step: {begun}; raise it")
        elif phase.place:
            cure = "raise it, or end the other phases earlier"
            yield problem(f"train.{spec.train.budgets[0]}", f"leaves no step for the last phase: {begun}; {cure}")
        else:
            yield problem(f"train.{spec.train.budgets[0]}", f"the first step alone takes {size}; raise it")
        return


def _check_sections(top: "JobSpec", phase: Phase) -> Iterator[Problem]:
    for name in SECTIONS:
        if not (own := getattr(phase.entry, name)):
            continue
        if not (section := getattr(phase.spec, name)):
            yield Problem(("phases", phase.place, name), "the model has no experts; remove this, or set moe too")
            continue
        try:
            section.parse(section.model_dump(), "phases", phase.place, name)
        except SpecError as error:
            for found in error.problems:
                is_inherited = found.path[3] not in own and getattr(section, str(found.path[3]), None) is not None
                hint = " (it comes from the top level, and null in the phase removes it)" * is_inherited
                yield found._replace(message=found.message + hint)
    if top.moe and phase.spec.moe and top.moe.has_bias != phase.spec.moe.has_bias:
        yield Problem(phase.path("moe", "load_balancing"), f"{SHAPE.reason}; use bias in every phase, or in none")


def _check_continuity(phase_schedule: PhaseSchedule, phase: Phase) -> Iterator[Problem]:
    optimizer, data = phase.spec.optimizer, phase.spec.data
    if optimizer.warmup_from_step > phase.start.step:
        message = f"leaves the steps from {phase.first_step} without a rate; use at most {phase.start.step}, or a phase"
        yield problem("optimizer.warmup_from_step", message)
    else:
        yield from optimizer.check_length(phase_schedule.end.step, phase_schedule.token_counter(phase))
    if phase.place and not data.validation and data.held_out_fraction != (first := phase_schedule.held_out_fraction):
        cure = f"set it to {first:g}" if first or not phase.spec.train.val_every else "name data.validation"
        yield problem("data.validation_fraction", f"a run holds out what it held out at first, {first:g}; {cure}")


def check_phases(spec: "JobSpec") -> Iterator[Problem]:
    """A later check would only repeat an earlier one's problems."""
    if problems := list(_check_ends(spec)):
        yield from problems
        return
    phase_schedule = spec.phase_schedule
    problems = [found for phase in phase_schedule.phases for found in _check_sections(spec, phase)]
    if problems := problems or list(_check_steps(spec, phase_schedule)):
        yield from problems
        return
    for phase in phase_schedule.phases:
        yield from (found._replace(path=phase.path(*found.path)) for found in _check_continuity(phase_schedule, phase))
