"""Other ways to lay a job out: the mildest that fits, and the fastest. Each is checked as a whole spec."""

import json
import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any, NamedTuple

from tiercel.errors import SpecError
from tiercel.plan.forecast import Forecast, Forecaster
from tiercel.plan.memory import USABLE_SHARE, worker_memory
from tiercel.plan.timing import StepTime
from tiercel.spec.documents import merge_overrides
from tiercel.spec.job import JobSpec
from tiercel.spec.layout import check_model, check_sequence
from tiercel.spec.phase_schedule import Phase

Overrides = dict[str, Any]
Room = Callable[[JobSpec], float]  # the bytes that each of its workers would have; 0 where they find no place

_MOST_DOUBLINGS = 6
_SHOWN, _MOST_CHECKED = 5, 10
_RECOMPUTE = {"model.recompute_granularity": "full", "model.activations_checkpoint_recurrent": False}
_KEEP = {"model.recompute_granularity": None}


@dataclass(frozen=True)
class Layout:
    overrides: Overrides
    arguments: str  # the same, for a shell
    memory: int  # of the fullest worker
    forecast: Forecast


def as_arguments(overrides: Overrides) -> str:
    return " ".join(
        f"--set {key}={shlex.quote(v if isinstance(v, str) else json.dumps(v))}" for key, v in overrides.items()
    )


def changed(spec: JobSpec, overrides: Overrides) -> JobSpec | None:
    """As `--set` on its file would, which leaves each phase its own keys. None if that is refused."""
    merge_overrides(document := spec.model_dump(), overrides, replace=True)
    try:
        return JobSpec.parse(document)
    except SpecError:
        return None


def _differing_overrides(spec: JobSpec, overrides: Overrides) -> Overrides:
    found = ((key, value, key.split(".")) for key, value in overrides.items())
    return {key: value for key, value, (section, name) in found if getattr(getattr(spec, section), name) != value}


class _Sketch(NamedTuple):
    """A phase at its largest batch size, which is quick to change and to measure."""

    phase: Phase
    steps: float  # of that size, that would take as many samples

    def tokenizer_for_rules(self, overrides: Overrides) -> JobSpec | None:
        spec, sections = self.phase.spec, {"batch": {"rampup_batch_size": None, "schedule": None}}
        for key, value in overrides.items():
            section, name = key.split(".")
            if name not in getattr(self.phase.entry, section, ()):
                sections.setdefault(section, {})[name] = value
        spec = spec.model_copy(
            update={name: getattr(spec, name).model_copy(update=own) for name, own in sections.items()}
        )
        parallel = spec.parallel
        refused = any(check_model(parallel, spec.model, spec.moe)) or any(
            check_sequence(parallel, spec.batch.seq_length)
        )
        return None if refused or spec.workers.fewest % parallel.smallest_group else spec


class LayoutSearch:
    """Among thousands of layouts, by the phase with the most tokens and by the one with the longest samples."""

    def __init__(self, spec: JobSpec, room: Room) -> None:
        self._spec, self._room, phases = spec, room, spec.phase_schedule.phases
        longest = max(phases, key=lambda phase: phase.end.tokens - phase.start.tokens)
        widest = max(phases, key=lambda phase: phase.spec.batch.seq_length)
        self._sketches = [
            _Sketch(phase, (phase.end.samples - phase.start.samples) / phase.spec.batch.global_batch_size)
            for phase in {phase.place: phase for phase in (longest, widest)}.values()
        ]
        inheriting = (phase for phase in phases if "micro_batch_size" not in phase.entry.batch)
        sizes = (stage.size for phase in inheriting for stage in phase.schedule.stages)
        common = math.gcd(spec.batch.global_batch_size, *sizes)
        self._micro_sizes = sorted({spec.batch.micro_batch_size, *(n for n in (1, 2, 4, 8, 16) if common % n == 0)})

    def _sketched(self, overrides: Overrides) -> list[JobSpec]:
        """Empty unless they fit."""
        specs = []
        for sketch in self._sketches:
            if not ((spec := sketch.tokenizer_for_rules(overrides)) and self._fits(spec)):
                return []
            specs.append(spec)
        return specs

    def _fits(self, spec: JobSpec) -> bool:
        return bool(room := self._room(spec)) and worker_memory(spec, spec.workers.fewest).total <= USABLE_SHARE * room

    def _confirmed(self, overrides: Overrides) -> JobSpec | None:
        return spec if (spec := changed(self._spec, overrides)) and self._fits(spec) else None

    def _divisions(self, workers: int) -> Iterator[Overrides]:
        """Less communication before more."""
        parallel, moe = self._spec.parallel, self._spec.moe
        experts = {parallel.expert, *((1, 2, 4, 8, moe.num_experts) if moe else ())}
        powers = {1, 2, 4, 8}
        sizes = {*product({parallel.tensor, *powers}, {parallel.pipeline, *powers}, experts, {1, parallel.context})}
        sizes |= {(1, 1, expert, 2**n) for expert in experts for n in range(1, min(7, workers.bit_length()))}
        for tensor, pipeline, expert, context in sorted(sizes, key=lambda s: (s[0] * s[1] * s[3], s[3], s[1], s[2])):
            if workers % (tensor * pipeline * math.lcm(expert, context)) == 0:
                keys = {"tensor": tensor, "pipeline": pipeline, "expert": expert, "context": context}
                keys |= {"distributed_optimizer": True} | (
                    {} if pipeline == parallel.pipeline else {"interleave": None}
                )
                yield {"workers.count": workers, **{f"parallel.{key}": value for key, value in keys.items()}}

    def mildest(self) -> Overrides | None:
        """The same workers before more, and smaller micro-batches before recomputation."""
        sizes = [size for size in reversed(self._micro_sizes) if size <= self._spec.batch.micro_batch_size]
        savings = [{"batch.micro_batch_size": size, **extra} for extra in ({}, _RECOMPUTE) for size in sizes]
        counts = (self._spec.workers.fewest << doublings for doublings in range(_MOST_DOUBLINGS + 1))
        promising = (each for count in counts for each in self._divisions(count) if self._sketched(each | savings[-1]))
        found = (each | saving for each in promising for saving in savings if self._sketched(each | saving))
        return next(
            (_differing_overrides(self._spec, each) for each in islice(found, _MOST_CHECKED) if self._confirmed(each)),
            None,
        )

    def _fastest_of(self, division: Overrides, forecaster: Forecaster) -> tuple[float, Overrides] | None:
        best = None
        for extra in (_KEEP, _RECOMPUTE):
            for size in self._micro_sizes:
                if not (specs := self._sketched(overrides := division | extra | {"batch.micro_batch_size": size})):
                    break
                steps = (
                    StepTime(spec, spec.workers.fewest, forecaster.hardware, forecaster.per_node) for spec in specs
                )
                seconds = sum(
                    sketch.steps * step(spec.batch.global_batch_size)
                    for sketch, step, spec in zip(self._sketches, steps, specs, strict=True)
                )
                if best and seconds >= best[0]:
                    break
                best = seconds, overrides
            if best:  # recomputation is only for what does not fit without
                break
        return best

    def fastest(self, workers: int, forecaster: Forecaster, given: Overrides) -> list[Layout]:
        """The best of each division of the workers. `given` has made this spec from the user's."""
        tried = filter(None, (self._fastest_of(division, forecaster) for division in self._divisions(workers)))
        ranked = [overrides for _, overrides in sorted(tried, key=lambda pair: pair[0])][:_MOST_CHECKED]
        found = []
        for overrides, spec in islice(((each, own) for each in ranked if (own := self._confirmed(each))), _SHOWN):
            news = given | _differing_overrides(self._spec, overrides)
            found.append(
                Layout(news, as_arguments(news), worker_memory(spec, workers).total, forecaster.forecast(spec))
            )
        return sorted(found, key=lambda layout: layout.forecast.estimate)
