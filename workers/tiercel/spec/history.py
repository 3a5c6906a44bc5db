"""How a spec that is to go on from a step comes to tell the history that it inherits."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from tiercel.errors import Problem, SpecError, problem
from tiercel.spec import changes
from tiercel.spec.changes import row_of
from tiercel.spec.data import Skips
from tiercel.spec.extension import with_continued_rate
from tiercel.spec.job import JobSpec
from tiercel.spec.moe import shape_of
from tiercel.spec.phase_schedule import Phase, PhaseSchedule
from tiercel.spec.phases import SECTIONS, WARMUP_KEYS, Keys, difference

_RAMP_KEYS = ("batch.rampup_batch_size", "batch.schedule")


class Difference(NamedTuple):
    key: str
    before: Any
    after: Any
    from_step: int


def _value(spec: JobSpec, key: str) -> Any:
    section, _, name = key.rpartition(".")
    return getattr(getattr(spec, section) if section else spec, name)


def phase_keys(spec: JobSpec) -> dict[str, Keys]:
    """By section, the values of all keys that a phase may set."""
    dumped = spec.model_dump(mode="json", include=set(SECTIONS))
    return {
        section: {name: value for name, value in keys.items() if row_of(f"{section}.{name}").in_phases}
        for section, keys in dumped.items()
        if keys
    }


def as_it_was(phase_schedule: PhaseSchedule, phase: Phase) -> dict[str, Keys]:
    """With a rate that no later change of the run's length or batches can move."""
    optimizer = phase.spec.optimizer.pinned(phase_schedule.end.step, phase_schedule.token_counter(phase))
    keys = phase_keys(phase.spec.model_copy(update={"optimizer": optimizer}))
    keys.get("moe", {}).pop("tp_extend_ep", None)  # it goes with today's layout
    keys["parallel"]["context"] = 1  # which suits any length, and any workers
    return keys


def overlay(top: JobSpec, keys: dict[str, Keys]) -> dict[str, Keys]:
    """The sections of a phase that has those values."""
    below = phase_keys(top)
    found = {name: difference({key: below[name][key] for key in own}, own) for name, own in keys.items()}
    if found["optimizer"].keys() & set(WARMUP_KEYS):  # or the warm-up would count from the phase's start
        found["optimizer"] |= {key: keys["optimizer"][key] for key in (*WARMUP_KEYS, "warmup_from_step")}
    if found["batch"]:
        found["batch"] |= {key: value for key in ("rampup_batch_size", "schedule") if (value := keys["batch"][key])}
    return found


def _settings(keys: dict[str, Keys], phase: Phase, first: int, last: int) -> dict[str, Any]:
    """By dotted key. A ramp is known by the sizes that it gives in those steps."""
    flat = {f"{section}.{name}": value for section, own in keys.items() for name, value in own.items()}
    flat = {key: value for key, value in flat.items() if row_of(key) is not changes.UNRECORDED}
    for key in ("data.sources", "data.validation"):
        flat[key] = flat[key] and [{k: v for k, v in each.items() if v and k != "name"} for each in flat[key]]
    batch_stages = (each for each in phase.batch_stages if each.last_step >= first and each.first_step <= last)
    sizes = [(max(first, each.first_step), each.size) for each in batch_stages]
    return {key: value for key, value in flat.items() if key not in _RAMP_KEYS} | {"sizes": sizes}


def _history(phase_schedule: PhaseSchedule, step: int) -> list[tuple[object, dict[str, Any]]]:
    return [
        (phase.label, _settings(as_it_was(phase_schedule, phase), phase, phase.first_step, min(step, phase.last_step)))
        for phase in phase_schedule.phases
        if phase.start.step < step
    ]


def _what_cannot_change(stored: JobSpec, wanted: JobSpec, step: int) -> Iterator[Problem]:
    before, after = (shape_of(spec.model, spec.moe) for spec in (stored, wanted))
    if key := next((key for key in before if before[key] != after.get(key)), None):  # the others often just follow
        yield problem(key, changes.needs_a_new_run(changes.SHAPE))
    for row in (changes.BEGINNING, changes.TEXT):
        changed = (key for key in row.keys.split() if _value(stored, key) != _value(wanted, key))
        yield from (problem(key, changes.needs_a_new_run(row)) for key in changed)
    consumed = stored.phase_schedule.after(step).samples
    if Skips(stored.data.skip_samples).within(consumed) != Skips(wanted.data.skip_samples).within(consumed):
        yield problem("data.skip_samples", f"only what is skipped after step {step} may change; restore the rest")


def _with_phases(wanted: JobSpec, past: list[Keys], future: list[Keys], skipped: int) -> JobSpec:
    """`future` is the phases of `wanted` without the first `skipped`. Problems name the places that they have there."""
    try:
        return JobSpec.parse({**wanted.model_dump(), "phases": [*past, *future] if past or future != [{}] else []})
    except SpecError as error:
        problems = []
        for found in error.problems:
            match found.path:
                case ("phases", int(place), *rest) if place >= len(past):
                    own = ("phases", place - len(past) + skipped) if wanted.phases else ()
                    found = found._replace(path=(*own, *rest))
                case ("phases", int(place), *rest):
                    found = Problem(tuple(rest), f"up to step {past[place]['until_step']}, {found.message}")
            problems.append(found)
        raise SpecError(problems) from None


def join(stored: JobSpec, wanted: JobSpec, step: int) -> JobSpec:
    """`stored` up to that step, and `wanted` from there on: `wanted` itself if it already tells that history."""
    if problems := list(_what_cannot_change(stored, wanted, step)):
        raise SpecError(problems)
    wanted = with_continued_rate(stored, wanted, step)
    old, new = stored.phase_schedule, wanted.phase_schedule
    history, current, start = _history(old, step), new.at(step + 1), old.after(step)
    # Under a budget of samples or tokens, the length follows from the history.
    resumed = current._replace(start=start, schedule=current.spec.batch.batch_schedule().starting_at(start.samples))
    train = wanted.train
    if (train.max_steps or resumed.last_within(samples=train.max_samples, tokens=train.max_tokens)) <= step:
        message = f"the job would end at step {min(step, new.end.step)}, and starts at {step}; raise it"
        raise SpecError([problem(f"train.{train.budgets[0]}", message)])
    has_boundary = old.at(step + 1).start.step == step
    is_as_planned = has_boundary and wanted.phases[: current.place] == stored.phases[: current.place]
    if _history(new, step) == history and (current.start.step < step or is_as_planned):
        return wanted

    past: list[Keys] = [
        {"name": phase.entry.name, "until_step": min(step, phase.last_step), **overlay(wanted, as_it_was(old, phase))}
        for phase in old.phases[: len(history)]
    ]
    future = [entry.model_dump() for entry in wanted.phases[current.place :]] or [{}]
    if current.entry.has_own_warmup:
        future[0]["optimizer"]["warmup_from_step"] = min(step, current.start.step)
    if not has_boundary:  # where nothing changes, no phase begins
        with suppress(SpecError):
            merged = _with_phases(wanted, past[:-1], future, current.place)
            if _history(merged.phase_schedule, step) == history:
                return merged
    joined = _with_phases(wanted, past, future, current.place)
    return wanted if joined == wanted else joined


def differences(stored: JobSpec, joined: JobSpec, step: int) -> list[Difference]:
    """Of what the two do after that step. Each key is given once, where it first differs."""
    old, new = stored.phase_schedule, joined.phase_schedule
    found: dict[str, Difference] = {}
    ends = {phase.last_step for phase_schedule in (old, new) for phase in phase_schedule.phases}
    first, last_shared = step + 1, max(step + 1, min(old.end.step, new.end.step))
    for last in sorted({last_shared, *(end for end in ends if step < end < last_shared)}):
        phases = old.at(first), new.at(first)
        before, after = (_settings(phase_keys(phase.spec), phase, first, last) for phase in phases)
        sizes = before.pop("sizes"), after.pop("sizes")
        changed = {key: (before[key], after[key]) for key in before if before[key] != after[key]}
        if sizes[0] and sizes[0] != sizes[1] and "batch.global_batch_size" not in changed:
            ramps = {key: tuple(_value(phase.spec, key) for phase in phases) for key in _RAMP_KEYS}
            changed |= {key: both for key, both in ramps.items() if both[0] != both[1]}
        found = found | {key: Difference(key, *both, first) for key, both in changed.items() if key not in found}
        first = last + 1
    of_the_run = (
        Difference(k, _value(stored, k), _value(joined, k), step + 1) for k in changes.OF_THE_RUN.keys.split()
    )
    return [*found.values(), *(each for each in of_the_run if each.before != each.after)]


def needs_amendment(change: Difference, spec: JobSpec) -> bool:
    moe = spec.at(change.from_step).moe
    if change.key == "batch.micro_batch_size" and moe:
        balances_there = moe.load_balancing == "sinkhorn" or (moe.load_balancing == "aux_loss" and moe.aux_weight)
        return bool(moe.drop_factor or balances_there)
    return row_of(change.key).needs != "nothing"
