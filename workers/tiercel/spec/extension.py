"""How the learning rate goes on when a run is made longer or shorter."""

from tiercel.errors import SpecError, problem
from tiercel.spec.job import JobSpec
from tiercel.spec.optimizer import OptimizerSpec
from tiercel.spec.phase_schedule import Phase, PhaseSchedule

RATE_KEYS = ("lr", "decay", "warmup_steps", "warmup_tokens", "warmup_from_step")
_LARGEST_FALL = 1.2  # times, from one step to the next

DecayFrom = tuple[int, float] | None


def _has_same_rate(optimizer: OptimizerSpec, other: OptimizerSpec) -> bool:
    return all(getattr(optimizer, key) == getattr(other, key) for key in RATE_KEYS)


def _scheduled_rate(phase_schedule: PhaseSchedule, phase: Phase, step: int, decay_from: DecayFrom) -> float:
    optimizer = phase.spec.optimizer.model_copy(update={"lr_batch_scaling": "none", "decay_from": decay_from})
    return optimizer.learning_rate(step, phase_schedule.end.step, phase_schedule.token_counter(phase))


def _decay_from(old: PhaseSchedule, new: PhaseSchedule, step: int) -> DecayFrom:
    was, now = old.at(step + 1), new.at(step + 1)
    before, after = was.spec.optimizer, now.spec.optimizer
    if after.decay_from not in (None, before.decay_from):  # the change itself says so
        return after.decay_from
    if not _has_same_rate(before, after):
        return None
    last, planned = (_scheduled_rate(old, was, at, before.decay_from) for at in (step, step + 1))
    rate = _scheduled_rate(new, now, step + 1, before.decay_from)
    if after.floor > max(last, before.floor):
        return None
    if not last and not planned and new.end.step > old.end.step == step:
        cure = f"set optimizer.lr, with optimizer.warmup_from_step: {step} and optimizer.warmup_steps"
        raise SpecError(
            [problem("optimizer.lr", f"the rate has decayed to 0, so more steps would learn nothing; {cure}")]
        )
    has_same_end = new.end == old.end
    if has_same_end or not last or planned / _LARGEST_FALL <= rate <= max(last, planned):
        return before.decay_from
    return step, last


def with_continued_rate(stored: JobSpec, wanted: JobSpec, step: int) -> JobSpec:
    """Keep a new length from making the rate jump after that step, unless `wanted` sets a rate or a warm-up.

    The rate then decays from where it was to its floor, in all later phases that share the schedule.
    """
    old, new = stored.phase_schedule, wanted.phase_schedule
    if not 0 < step < new.end.step:
        return wanted
    current, decay_from = new.at(step + 1), _decay_from(old, new, step)
    if decay_from == current.spec.optimizer.decay_from:
        return wanted
    raw = wanted.model_dump(mode="json")
    raw["optimizer"]["decay_from"] = decay_from
    for phase, entry in zip(new.phases, raw["phases"], strict=False):
        shares_it = phase.place >= current.place and _has_same_rate(phase.spec.optimizer, current.spec.optimizer)
        own = phase.spec.optimizer.decay_from if phase.place < current.place else None
        keys = {key: value for key, value in entry.get("optimizer", {}).items() if key != "decay_from"}
        entry["optimizer"] = keys if shares_it or own == decay_from else keys | {"decay_from": own}
    return JobSpec.parse(raw)
