"""Reads the throughput that an earlier job or `make gpu-check` has measured, to calibrate a forecast."""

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
_WARM_UP_STEPS = 2
_MIN_STEPS = 3


class Measurement(NamedTuple):
    """The throughput of some steps of a job."""

    source: str
    spec: JobSpec  # resolved, and without phases
    workers: int
    steps: Sequence[tuple[int, float]]  # each one's global batch size and tokens per second
    gpu: Hardware | None = None  # where it is known

    def scale(self, hardware: Hardware, per_node: int) -> float:
        """Give the median ratio of measured to modelled step time. `hardware` stands in for an unknown GPU."""
        planned = StepTime(self.spec, self.workers, self.gpu or hardware, per_node)
        length = self.spec.batch.seq_length
        return median(size * length / rate / planned(size) for size, rate in self.steps)


def from_records(source: str, spec: JobSpec, records: Sequence[Record]) -> Measurement | None:
    """Make a measurement from the metrics of the last attempt among `records`, if it has enough steps."""
    timed = [record for record in records if record["attempt"] == records[-1]["attempt"]][_WARM_UP_STEPS:]
    if len(timed) < _MIN_STEPS or not spec.model.vocab_size:
        return None
    steps = [(record["global_batch_size"], record["tokens_per_second"]) for record in timed]
    return Measurement(source, spec.at(timed[-1]["step"]), timed[-1]["workers"], steps)


def _from_report(name: str) -> list[Measurement]:
    try:
        parts = [part.get("figures", {}) for part in json.loads(read_text(locate(name)))["parts"].values()]
        found = []
        for figures in parts:
            if "speed" not in figures or "spec" not in figures["job"]:
                continue
            spec = JobSpec.restore(figures["job"]["spec"])
            steps = [(spec.batch.global_batch_size, float(rate)) for rate in figures["speed"]["of_each_step"]]
            found.append(Measurement(name, spec, spec.workers.fewest, steps, gpu_named(figures["job"]["device"])))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"--measured {name}: not a report.json of `make gpu-check`; name one, or a run") from None
    return found


def read_measurements(name: str) -> list[Measurement]:
    """Read the measurements in a report of `make gpu-check`, or in a run folder."""
    if locate(name).exists():
        found = _from_report(name)
    else:
        folder = RunFolder(name)
        spec = folder.read_manifest().spec
        newest = list(deque(folder.events.events_on_curve("metrics"), STEPS_READ))
        measurement = from_records(name, spec, newest)
        found = [measurement] if measurement else []
    if not found:
        raise InputError(f"--measured {name}: it has too few timed steps to tell a speed; name another")
    return found
