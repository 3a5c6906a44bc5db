"""Workers as a Ray Train worker group. Only the workers import torch, which keeps the start short."""

import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tiercel.launch.launcher import Launcher
from tiercel.launch.private_ray import private_ray
from tiercel.launch.ray_capacity import read_capacity
from tiercel.launch.ray_worker import work
from tiercel.runs.attempt import Attempt, RunFailed, WorkersLost, as_failure
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec

if TYPE_CHECKING:
    from tiercel.launch.ray_trainer import AttemptTrainer

_RAY_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # the workers' end is noticed only by this poll
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # the driver watches for drains itself
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # it holds lines back, and advertises itself
    "RAY_COLOR_PREFIX": "0",  # the output is often a file
}
_RELEASE_WAIT_S = 10  # for Ray to count the last attempt's resources as free


@contextmanager
def ray_launcher() -> Iterator["RayLauncher"]:
    """On the cluster that RAY_ADDRESS names, as under `ray job submit`; else on a Ray of its own."""
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if not os.environ.get("RAY_ADDRESS"):
        with private_ray(log_to_driver=True):
            yield RayLauncher(can_grow=False)
        return
    import ray

    ray.init(logging_level=logging.WARNING)
    try:
        yield RayLauncher(can_grow=True)
    finally:
        ray.shutdown()


class RayLauncher(Launcher):
    def __init__(self, *, can_grow: bool) -> None:
        import ray._private.state

        self._can_grow, self._state = can_grow, ray._private.state.state
        self._trainer: AttemptTrainer | None = None
        self._wish: Any = None  # a placement group that only shows an autoscaler what the job could use

    def has_gpus(self) -> bool:
        return read_capacity().total("GPU") > 0

    def check(self, spec: JobSpec) -> None:
        """Ray would wait for ever for resources that never come."""
        if not (never := (capacity := read_capacity()).why_never(spec.demand)):
            return
        if not self._can_grow or capacity.is_autoscaled:  # Ray Train refuses what is beyond an autoscaler's limits
            cure = "lower workers.count or workers.cpus, which may be a fraction"
            raise SpecError([problem("workers.count", f"{never}; {cure}")])
        print(f"waiting for more nodes: {never}", file=sys.stderr)

    def is_draining(self, node: str | None) -> bool:
        return node in self._state.get_draining_nodes()

    def _room(self, spec: JobSpec, by_node: Mapping[str, Mapping[str, float]]) -> int:
        draining = self._state.get_draining_nodes()
        return sum(spec.demand.fitting(resources) for node, resources in by_node.items() if node not in draining)

    def choose_count(self, spec: JobSpec, held: int = 0, limit: int | None = None) -> int:
        demand = spec.demand._replace(most=min(spec.workers.most, (self._can_grow and limit) or spec.workers.most))
        if demand.fewest >= demand.most:
            return demand.fewest
        free = self._room(spec, self._state.available_resources_per_node())
        count = demand.within(min(held + free, self._room(spec, self._state.total_resources_per_node())))
        if not (capacity := read_capacity()).is_autoscaled:
            return count
        ceiling = demand.within(capacity.room(demand))
        if held == count:
            self._wish_for(spec, ceiling - count)
        return min(count, ceiling)

    def _wish_for(self, spec: JobSpec, workers: int) -> None:
        """Once the wish is granted it is given up, so that the next poll finds the room."""
        import ray

        if self._wish and (workers <= 0 or self._wish.wait(0.05)):
            ray.util.remove_placement_group(self._wish)
            self._wish = None
        elif not self._wish and workers > 0:
            bundle = {"CPU": spec.workers.cpus} | ({"GPU": 1} if spec.workers.accelerator == "gpu" else {})
            self._wish = ray.util.placement_group([bundle] * spec.parallel.smallest_group)

    def run(self, attempt: Attempt) -> None:
        from ray.exceptions import RayError
        from ray.train import WorkerGroupError

        from tiercel.launch.ray_trainer import AttemptTrainer

        free_before = self._state.available_resources_per_node()
        try:
            self._trainer = AttemptTrainer(work, attempt)
            self._trainer.fit()
        except WorkerGroupError as error:
            raise _first_cause(error.worker_failures) from None
        except RayError as error:
            raise WorkersLost(f"Ray Train's controller was lost ({str(error).strip().splitlines()[0]})") from None
        finally:
            self.abort(None)
            self._trainer = self._wish = None
            _remove_placement_groups()
            if attempt.spec.workers.fewest < attempt.spec.workers.most:
                self._wait_for_release(attempt.spec, free_before)

    def _wait_for_release(self, spec: JobSpec, free_before: dict[str, dict[str, float]]) -> None:
        """A node that was killed never reports again, so this ends once any node is as free as before."""
        deadline = time.monotonic() + _RELEASE_WAIT_S
        while time.monotonic() < deadline:
            time.sleep(0.5)
            free = self._state.available_resources_per_node()
            if any(
                spec.demand.fitting(free.get(node, {})) >= spec.demand.fitting(before) > 0
                for node, before in free_before.items()
            ):
                time.sleep(0.5)
                return

    def abort(self, reason: str | None) -> None:
        import ray

        if (trainer := self._trainer) and trainer.controller:
            ray.kill(trainer.controller)  # its workers go with it


def _remove_placement_groups() -> None:
    """All of this Ray job's. A killed controller leaves its own behind, and the next attempt would find no room."""
    import ray
    from ray.util.placement_group import PlacementGroup

    job = ray.get_runtime_context().get_job_id()
    for group, facts in ray.util.placement_group_table().items():
        if group.endswith(job) and facts["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


def _first_cause(failures: dict[int, Exception]) -> RunFailed:
    """Workers that lose a peer fail too, with errors that say nothing about the cause."""
    ranked: list[tuple[int, RunFailed]] = []
    for rank, error in sorted(failures.items()):
        cause = getattr(error, "_base_exc", None) or error
        if isinstance(cause, RunFailed):
            ranked.append((2 * isinstance(cause, WorkersLost), cause))
        elif "running low on memory" in str(getattr(cause, "health_check_failure", cause)):
            ranked.append((0, as_failure(MemoryError(f"Ray killed worker {rank}, whose node had no memory left"))))
        elif hasattr(cause, "health_check_failure"):
            ranked.append((1, WorkersLost(f"worker {rank} died")))
        else:
            ranked.append((0, as_failure(cause)))
    return min(ranked, key=lambda entry: entry[0])[1]
