"""A job's time and cost, as ranges."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tiercel.errors import InputError
from tiercel.plan.hardware import COPIES_REACH, FP8_GAIN, GPUS, PRODUCTS_REACH, Hardware, cpu, gpu_of
from tiercel.plan.measured import Measurement
from tiercel.plan.timing import training_seconds
from tiercel.ray_cluster.capacity import Capacity
from tiercel.spec.job import JobSpec

Range = tuple[float, float]

_USUAL_NODE = 8  # GPUs
_UNMEASURED, _MEASURED = (0.85, 1.5), (0.8, 1.25)  # times the estimate


class PlanOptions(NamedTuple):
    """What a plan is asked beyond the spec."""

    gpu: str | None = None
    gpus: int | None = None
    gpus_per_node: int | None = None
    price: float | None = None  # of a worker for an hour
    measured: Sequence[Measurement] = ()
    requires_measurement: bool = False  # on one of those, which is otherwise used only where it suits


@dataclass(frozen=True)
class Forecast:
    hardware: str
    estimate: float  # seconds
    seconds: Range
    worker_hours: Range
    cost: Range | None
    measured: str | None  # whose speed it uses


def gpus_per_node(options: PlanOptions, capacity: Capacity | None) -> int:
    sizes = [int(node["GPU"]) for node in capacity.at_most if node.get("GPU")] if capacity and not options.gpu else []
    return options.gpus_per_node or max(sizes, default=_USUAL_NODE)


class Forecaster(NamedTuple):
    hardware: Hardware
    per_node: int
    price: float | None
    measurement: Measurement | None
    scale: float

    @classmethod
    def of(cls, spec: JobSpec, options: PlanOptions, capacity: Capacity | None) -> "Forecaster | None":
        """None where neither the hardware nor a speed is known."""
        accelerator, here = spec.workers.accelerator, gpu_of(capacity)
        suits = options.requires_measurement or not options.gpu or GPUS[options.gpu] == here
        usable = [each for each in options.measured if suits and each.spec.workers.accelerator == accelerator]
        if options.requires_measurement and not usable:
            source = options.measured[0].source
            raise InputError(
                f"measured: {source} did not run on {accelerator.upper()}s, as this job would; name another"
            )

        def differences(each: Measurement) -> tuple[bool, bool]:
            return bool(each.spec.moe) != bool(spec.moe), bool(each.spec.precision.fp8) != bool(spec.precision.fp8)

        measurement = min(usable, key=differences, default=None)
        known = GPUS[options.gpu] if options.gpu else here if accelerator == "gpu" else None
        per_node = gpus_per_node(options, capacity) if accelerator == "gpu" else 2**20
        if not measurement:
            return known and cls(known, per_node, options.price, None, 1.0)
        if accelerator == "cpu":
            hardware, measured_on = cpu(spec.workers.cpus), cpu(measurement.spec.workers.cpus)
        else:
            hardware = measured_on = known or measurement.gpu or GPUS["h100"]._replace(name="gpu")
        return cls(hardware, per_node, options.price, measurement, measurement.scale(measured_on, per_node))

    def forecast(self, spec: JobSpec) -> Forecast:
        """An elastic job's ranges reach from its most workers to its fewest."""
        counts = {spec.workers.fewest, spec.workers.most}
        times = {count: self.scale * training_seconds(spec, count, self.hardware, self.per_node) for count in counts}
        spent = [count * seconds / 3600 for count, seconds in times.items()]
        low, high = _MEASURED if self.measurement else _UNMEASURED
        hours = low * min(spent), high * max(spent)
        return Forecast(
            self.hardware.name,
            times[spec.workers.most],
            (low * min(times.values()), high * max(times.values())),
            hours,
            None if self.price is None else (self.price * hours[0], self.price * hours[1]),
            self.measurement.source if self.measurement else None,
        )

    def assumptions(self, spec: JobSpec) -> Iterator[str]:
        hardware, measurement = self.hardware, self.measurement
        yield "This is an estimate. It leaves out the queue, starts, restarts, validation and saves."
        if not measurement:
            yield (
                f"Nothing has been measured: products are taken to reach {PRODUCTS_REACH:.0%} of the {hardware.name}'s "
                f"peak, and memory and links {COPIES_REACH:.0%}. Name an earlier job or a GPU check as measured."
            )
        elif measurement.gpu and measurement.gpu != hardware:
            yield f"The speed of {measurement.source} is carried over from the {measurement.gpu.name} by their peaks."
        else:
            yield f"The speed is that of {measurement.source}, which is taken to have run on the same hardware."
        if hardware.name != "cpu" and spec.workers.most > 1:
            yield (
                f"A node has {self.per_node} GPUs, each with {hardware.link / 1e9:.0f} GB/s to the others and "
                f"{hardware.network / 1e9:.0f} GB/s to the network."
            )
        if spec.precision.fp8 and hardware.has_fp8:
            yield f"FP8 makes the layers' products {FP8_GAIN} times as fast."
        if spec.optimizer.name != "adamw":
            yield f"An update by {spec.optimizer.name} takes as long as AdamW's."
