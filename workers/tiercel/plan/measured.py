"""A speed that has been measured, by an earlier job or by `make gpu-check`."""

import json
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from tiercel.errors import InputError
from tiercel.plan.hardware import Hardware, gpu_named
from tiercel.plan.timing import StepTime
from tiercel.runs.events import Record
from tiercel.runs.folder import RunFolder
from tiercel.spec.job import JobSpec
from tiercel.spec.text import read_text
from tiercel.storage import locate

STEPS_READ = 50
_WARM_UP_STEPS, _FEWEST_STEPS = 2, 3


class Measurement(NamedTuple):
    source: str
    spec: JobSpec  # resolved, and without phases
    workers: int
    steps: Sequence[tuple[int, float]]  # each one's global batch size and tokens per second
    gpu: Hardware | None = None  # where it is known

    def scale(self, hardware: Hardware, per_node: int) -> float:
        """How many times as long as the plan's its steps took."""
        planned, length = StepTime(self.spec, self.workers, self.gpu or hardware, per_node), self.spec.batch.seq_length
        return median(size * length / rate / planned(size) for size, rate in self.steps)


def from_records(source: str, spec: JobSpec, records: Sequence[Record]) -> Measurement | None:
    """From the last attempt among them."""
    timed = [record for record in records if record["attempt"] == records[-1]["attempt"]][_WARM_UP_STEPS:]
    if len(timed) < _FEWEST_STEPS or not spec.model.vocab_size:
        return None
    steps = [(record["global_batch_size"], record["tokens_per_second"]) for record in timed]
    return Measurement(source, spec.at(timed[-1]["step"]), timed[-1]["workers"], steps)


def _from_report(name: str) -> list[Measurement]:
    try:
        parts = [part.get("figures", {}) for part in json.loads(read_text(locate(name)))["parts"].values()]
        found = []
        for figures in (figures for figures in parts if "speed" in figures and "spec" in figures["job"]):
            spec, rates = JobSpec.restore(figures["job"]["spec"]), figures["speed"]["of_each_step"]
            steps = [(spec.batch.global_batch_size, float(rate)) for rate in rates]
            found.append(Measurement(name, spec, spec.workers.fewest, steps, gpu_named(figures["job"]["device"])))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"--measured {name}: not a report.json of `make gpu-check`; name one, or a run") from None
    return found


def read_measurements(name: str) -> list[Measurement]:
    """Of a report or a run folder."""
    if locate(name).exists():
        found = _from_report(name)
    else:
        spec = (folder := RunFolder(name)).read_manifest().spec
        found = [*filter(None, [from_records(name, spec, list(deque(folder.events.standing("metrics"), STEPS_READ)))])]
    if not found:
        raise InputError(f"--measured {name}: it has too few timed steps to tell a speed; name another")
    return found
