"""What a cluster has to offer, and how many workers fit into it."""

from collections.abc import Mapping
from typing import NamedTuple

Resources = Mapping[str, float]  # as Ray names them: CPU, GPU, memory (bytes), accelerator_type:NAME; and gpu_memory

# GiB of the GPUs that Ray tells apart by name. A plain A100 may have 40 or 80, so it is not listed.
_GPU_MEMORY = {"A100-80G": 79, "A100-40G": 39, "A10G": 22, "B200": 179, "H100": 79, "H200": 139, "L40S": 44, "L4": 22}


class Demand(NamedTuple):
    """A job's `workers`, with the step in which their number can change."""

    fewest: int
    most: int
    group: int
    cpus: float
    accelerator: str

    def within(self, room: int) -> int:
        """The largest count that the job allows in that much room, or else its smallest."""
        return max(self.fewest, min(self.most, room - room % self.group))

    def fitting(self, node: Resources) -> int:
        by_cpus = int(node.get("CPU", 0) / self.cpus + 1e-6)
        return min(by_cpus, int(node.get("GPU", 0))) if self.accelerator == "gpu" else by_cpus

    def describe(self, count: int) -> str:
        each = f"{'a GPU and ' * (self.accelerator == 'gpu')}{self.cpus:g} CPU{'s' * (self.cpus != 1)}"
        return f"1 worker with {each}" if count == 1 else f"{count} workers with {each} each"


class Capacity(NamedTuple):
    nodes: list[dict[str, float]]  # alive now
    at_most: list[dict[str, float]]  # when an autoscaler has added all it may; without one, the same

    @property
    def is_autoscaled(self) -> bool:
        return self.at_most is not self.nodes

    def total(self, resource: str, *, at_most: bool = True) -> float:
        return sum(node.get(resource, 0) for node in (self.at_most if at_most else self.nodes))

    def settle(self, demand: Demand) -> Demand:
        """With `auto` decided as the job's first start will."""
        if demand.accelerator != "auto":
            return demand
        return demand._replace(accelerator="gpu" if self.total("GPU") else "cpu")

    def room(self, demand: Demand) -> int:
        return sum(map(self.settle(demand).fitting, self.at_most))

    def why_never(self, demand: Demand) -> str | None:
        if (room := self.room(demand)) >= demand.fewest:
            return None
        return f"it needs {self.settle(demand).describe(demand.fewest)}, and the cluster has only room for {room}"

    def memory_per_worker(self, demand: Demand) -> int | None:
        """Bytes on the smallest kind of node that would be used; None where that is not known."""
        demand, sizes = self.settle(demand), []
        for node in (*self.nodes, *self.at_most):
            if demand.accelerator == "gpu":
                sizes += [gib * 2**30 for name, gib in _GPU_MEMORY.items() if f"accelerator_type:{name}" in node]
                sizes += [int(node["gpu_memory"])] if "gpu_memory" in node else []
            elif (count := min(demand.most, demand.fitting(node))) and node.get("memory"):
                sizes.append(int(node["memory"] / count))
        return min(sizes, default=None)
