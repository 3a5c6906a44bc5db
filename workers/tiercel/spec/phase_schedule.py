"""A job's phases laid end to end: the spec in force at each step, and the counters. Nothing here replays a run."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from tiercel.errors import KeyPath
from tiercel.spec.batch import BatchSchedule, BatchSpec
from tiercel.spec.optimizer import TokenCounter
from tiercel.spec.phases import SECTIONS, PhaseSpec, overlaid

if TYPE_CHECKING:
    from tiercel.spec.job import JobSpec


class Counters(NamedTuple):
    step: int = 0
    samples: int = 0
    tokens: int = 0


class BatchSizeStage(NamedTuple):
    """Steps with one batch size, both ends included."""

    first_step: int
    last_step: int
    size: int


class Phase(NamedTuple):
    place: int
    entry: PhaseSpec
    spec: "JobSpec"  # in force; lengths and counters are the course's to tell
    start: Counters  # before its first step
    schedule: BatchSchedule  # counted from `start`
    last_step: int

    @property
    def label(self) -> str | int:
        return self.entry.name or self.place

    @property
    def first_step(self) -> int:
        return self.start.step + 1

    def after(self, step: int) -> Counters:
        samples = self.schedule.samples_after(step - self.start.step)
        return Counters(step, self.start.samples + samples, self.start.tokens + samples * self.spec.batch.seq_length)

    @property
    def end(self) -> Counters:
        return self.after(self.last_step)

    def last_within(self, *, samples: int | None = None, tokens: int | None = None) -> int:
        """The last step that keeps one of the counters within a budget, were the phase to go on."""
        room = samples - self.start.samples if samples else ((tokens or 0) - self.start.tokens) // self._length
        return self.start.step + self.schedule.steps_within(max(0, room))

    @property
    def _length(self) -> int:
        return self.spec.batch.seq_length

    @property
    def batch_stages(self) -> list[BatchSizeStage]:
        found = [(self.start.step + stage.steps_before, stage.size) for stage in self.schedule.stages]
        ends = [*(before for before, _ in found[1:]), self.last_step]
        pairs = zip(found, ends, strict=True)
        return [
            BatchSizeStage(at + 1, min(end, self.last_step), size) for (at, size), end in pairs if at < self.last_step
        ]

    @property
    def ramp_steps(self) -> list[int]:
        """After which its own ramp goes to another size."""
        pairs = pairwise(self.schedule.stages)
        steps = (self.start.step + later.steps_before for earlier, later in pairs if earlier.size != later.size)
        return [step for step in steps if step <= self.last_step]

    def path(self, *key: str | int) -> KeyPath:
        """Where that key is written, or would be."""
        return ("phases", self.place, *key) if getattr(self.entry, str(key[0]), None) else key


def without_finished_ramp(batch: BatchSpec, samples: int) -> dict[str, Any]:
    """A ramp that is over must not stand in the way of another size."""
    is_over = len(batch.batch_schedule().starting_at(samples).stages) == 1
    return dict.fromkeys(("rampup_batch_size", "schedule")) if is_over else {}


def _in_force(top: "JobSpec", entry: PhaseSpec, start: Counters) -> "JobSpec":
    keys = {section: getattr(entry, section) for section in SECTIONS}
    if entry.batch:
        keys["batch"] = without_finished_ramp(top.batch, start.samples) | entry.batch
    if entry.has_own_warmup:
        keys["optimizer"] = entry.optimizer | {"warmup_from_step": start.step}
    sections = {name: overlaid(below, own) for name, own in keys.items() if own and (below := getattr(top, name))}
    return top.model_copy(update={**sections, "phases": ()})


class PhaseSchedule:
    """It takes any spec; in a valid one every phase has a step."""

    def __init__(self, spec: "JobSpec") -> None:
        self.phases: list[Phase] = []
        start, train = Counters(), spec.train
        for place, entry in enumerate(spec.phases or [PhaseSpec.model_construct()]):
            in_force = _in_force(spec, entry, start) if spec.phases else spec
            phase = Phase(place, entry, in_force, start, in_force.batch.batch_schedule().starting_at(start.samples), 0)
            if entry.end_key:
                last = entry.until_step or phase.last_within(tokens=entry.until_tokens)
            else:
                last = train.max_steps or phase.last_within(samples=train.max_samples, tokens=train.max_tokens)
            self.phases.append(phase := phase._replace(last_step=max(start.step, last)))
            start = phase.end
        self.end = start

    def at(self, step: int) -> Phase:
        """Steps beyond the end belong to the last phase."""
        return self.phases[bisect_left(self.phases, step, hi=len(self.phases) - 1, key=lambda p: p.last_step)]

    def after(self, step: int) -> Counters:
        return self.at(step).after(step)

    def samples_of(self, step: int) -> range:
        return range(self.after(step - 1).samples, self.after(step).samples)

    def token_counter(self, phase: Phase) -> TokenCounter:
        batch = phase.spec.batch
        return TokenCounter(lambda step: self.after(step).tokens, batch.global_batch_size * batch.seq_length)

    def learning_rate(self, step: int) -> float:
        phase = self.at(step)
        return phase.spec.optimizer.learning_rate(step, self.end.step, self.token_counter(phase))

    def breakpoint_steps(self, phase: Phase) -> list[int]:
        return phase.spec.optimizer.breakpoint_steps(self.end.step, self.token_counter(phase))

    def milestones(self) -> Iterator[tuple[int, str]]:
        """Steps whose checkpoints are made and kept unasked, each with the reason."""
        for phase in self.phases:
            if phase.spec.optimizer.decay == "wsd" and not phase.spec.optimizer.decay_from:
                before = self.breakpoint_steps(phase)[1]
                if before and phase.start.step <= before <= phase.last_step:
                    yield before, "before_decay"
            if phase is not self.phases[-1]:
                yield phase.last_step, "phase_end"

    @property
    def held_out_fraction(self) -> float:
        """Of every source, in every phase."""
        return self.phases[0].spec.data.held_out_fraction
