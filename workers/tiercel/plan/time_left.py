"""A running job's time left: the plan's shape for its ramps and phases, at the pace of its recent steps."""

from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from tiercel.errors import InputError
from tiercel.plan.hardware import GPUS, cpu
from tiercel.plan.timing import StepTime
from tiercel.runs.events import Record
from tiercel.spec.job import JobSpec
from tiercel.spec.phase_schedule import Phase

_MEMORY_STEPS = 300  # enough to hold several validations


def _step_costs(phase: Phase, workers: int) -> list[float]:
    """For each of its stretches. Without the vocabulary, or an installed block's package, they go by tokens."""
    spec = phase.spec
    hardware = GPUS["h100"] if spec.workers.accelerator == "gpu" else cpu(spec.workers.cpus)
    try:
        step = StepTime(spec, workers, hardware, 8)
    except (InputError, ValueError):
        return [stretch.size * spec.batch.seq_length for stretch in phase.batch_stages]
    return [step(stretch.size) for stretch in phase.batch_stages]


class Timetable:
    """The steps' costs, in no particular unit."""

    def __init__(self, spec: JobSpec, workers: int) -> None:
        self._phase_schedule = phase_schedule = spec.phase_schedule
        batch_stages = [stretch for phase in phase_schedule.phases for stretch in phase.batch_stages]
        self._ends = [stretch.last_step for stretch in batch_stages]
        self._costs = [cost for phase in phase_schedule.phases for cost in _step_costs(phase, workers)]
        sums = [(last - first + 1) * cost for (first, last, _), cost in zip(batch_stages, self._costs, strict=True)]
        self._until = list(accumulate(sums))

    def _place(self, step: int) -> int:
        return bisect_left(self._ends, step, hi=len(self._ends) - 1)

    def tokens(self, step: int) -> int:
        return self._phase_schedule.after(step).tokens - self._phase_schedule.after(step - 1).tokens

    def cost(self, step: int) -> float:
        return self._costs[self._place(step)]

    def cost_after(self, step: int) -> float:
        place = self._place(step)
        return self._until[-1] - self._until[place] + max(0, self._ends[place] - step) * self._costs[place]


class Clock(NamedTuple):
    """An attempt's pace. Its first step, which loads and compiles, is left out; validations and saves are not."""

    attempt: int = 0
    time: float = 0.0  # of the last event
    step: int = 0
    seconds: float = 0.0  # fading sums, over its steps
    cost: float = 0.0

    def after(self, record: Record, timetable: Timetable) -> "Clock":
        now = Clock(record["attempt"], record["time"], record["step"])
        if not self.step or self.attempt != now.attempt:
            return now
        kept = 1 - 1 / _MEMORY_STEPS
        seconds, cost = max(0.0, now.time - self.time), timetable.cost(now.step)
        return now._replace(seconds=kept * self.seconds + seconds, cost=kept * self.cost + cost)

    def seconds_left(self, timetable: Timetable) -> float | None:
        return timetable.cost_after(self.step) * self.seconds / self.cost if self.cost else None
