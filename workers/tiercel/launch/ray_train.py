"""Workers as a Ray Train worker group. Only the workers import torch, which keeps the start short."""

import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from tiercel.control.attempt import Attempt
from tiercel.data.cache import Entry, Task
from tiercel.launch import fork_server, janitor
from tiercel.launch.launcher import Launcher
from tiercel.launch.node_requests import NodeRequests
from tiercel.launch.private_ray import private_ray
from tiercel.launch.ray_tokenizing import on_the_cluster
from tiercel.launch.ray_view import Observer, View
from tiercel.launch.ray_worker import work
from tiercel.runs.failures import RunFailed, WorkerDied, WorkersLost, as_failure
from tiercel.spec.capacity import ANY_GPU, Answer, Capacity, nodes_for
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec
from tiercel.stores.scratch import scratch_folder

if TYPE_CHECKING:
    from tiercel.launch.ray_trainer import AttemptTrainer

_RAY_SETTINGS = {
    "RAY_DEDUP_LOGS": "0",  # it holds lines back, and advertises itself
    "RAY_COLOR_PREFIX": "0",  # the output is often a file
    "RAY_SCHEDULER_EVENTS": "0",  # the autoscaler's remarks on everyone's requests
}
_VIEW_LASTS_S = 0.25
_SILENCE_IS_NEWS_AFTER_S = 20
_RELEASE_WAIT_S = 5  # for Ray to count the last attempt's resources as free; a killed node never reports that


@contextmanager
def ray_launcher() -> Iterator["RayLauncher"]:
    """On the cluster that RAY_ADDRESS names, as under `ray job submit`; else on a Ray of its own."""
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if not os.environ.get("RAY_ADDRESS"):
        with private_ray(log_to_driver=True):
            yield RayLauncher(is_private=True)
        return
    import ray

    ray.init(logging_level=logging.WARNING)
    try:
        yield RayLauncher(is_private=False)
    finally:
        ray.shutdown()


class RayLauncher(Launcher):
    """An attempt's own placement group asks for its nodes, and keeps its place in Ray's line until they come."""

    def __init__(self, *, is_private: bool) -> None:
        import ray

        self._is_private, self._own_node = is_private, ray.get_runtime_context().get_node_id()
        self.host = ray.util.get_node_ip_address()
        self._observer, self._requests = Observer(), NodeRequests()
        self._view, self._looked_at = self._observer.look(), time.monotonic()
        self._trainer: AttemptTrainer | None = None
        self._chosen: list[str] = []
        self._warmed = {self._own_node} if janitor.MARK in os.environ else set()  # a private Ray starts with a server

    def _look(self) -> View:
        if time.monotonic() - self._looked_at > _VIEW_LASTS_S:
            self._view, self._looked_at = self._observer.look(), time.monotonic()
        return self._view

    def tokenize(self, spec: JobSpec, tasks: Sequence[Task], advance: Callable[[int], None]) -> list[Entry]:
        if self._is_private:
            return super().tokenize(spec, tasks, advance)
        cpus = [node.total.get("CPU", 0) for node in self._look().staying]
        return on_the_cluster(tasks, advance, cpus, least_cpus=min(1, spec.workers.cpus))

    def has_gpus(self) -> bool:
        """Or can have: an autoscaler is asked for one."""
        complain_at = time.monotonic() + _SILENCE_IS_NEWS_AFTER_S
        try:
            while not (view := self._look()).total_room(ANY_GPU) and view.has_autoscaler:
                if reply := self._requests.update({ANY_GPU: 1}, view).get(ANY_GPU):
                    return reply.answer.kind != "refused"
                if time.monotonic() > complain_at:
                    complain_at = float("inf")
                    print(
                        "waiting for the autoscaler to say whether it has GPUs; or set workers.accelerator",
                        file=sys.stderr,
                    )
                time.sleep(_VIEW_LASTS_S)
            return any(node.total.get("GPU") for node in view.nodes)
        finally:
            self._requests.update({}, self._view)

    def check(self, spec: JobSpec) -> None:
        """Any other cluster may yet get nodes."""
        nodes = [node.total for node in self._look().nodes]
        if self._is_private and (too_small := Capacity(nodes, nodes).why_too_small(spec.demand)):
            cure = "lower workers.count or workers.cpus, which may be a fraction"
            raise SpecError([problem("workers.count", f"{too_small}; {cure}")])

    def draining_nodes(self) -> set[str]:
        return {node.id for node in self._look().nodes if node.is_draining}

    def driver_must_leave(self) -> bool:
        return self._own_node in self.draining_nodes()

    def _answer_to_attempt(self, view: View) -> Answer | None:
        """While its workers have no place."""
        return next((answer for group, answer in view.waiting.items() if not self._requests.is_request(group)), None)

    def why_waiting(self, attempt: Attempt) -> str | None:
        view, gang = self._look(), attempt.spec.demand.gang(attempt.workers)
        if not (answer := self._answer_to_attempt(view)):
            return None
        if self._requests.free_room(gang, view) >= gang.workers:
            return f"waiting for Ray to place {gang}"
        cause = f"the cluster has only room for {(room := view.total_room(gang))}"
        causes = ["other jobs hold it" if room >= gang.workers else cause, *[answer.detail] * view.has_autoscaler]
        return f"waiting for room for {gang}: {', and '.join(causes)}"

    def choose_count(self, spec: JobSpec, held: int = 0, limit: int | None = None) -> int:
        demand = spec.demand._replace(
            most=min(spec.workers.most, (not self._is_private and limit) or spec.workers.most)
        )
        if spec.workers.fewest == spec.workers.most:
            return demand.fewest
        view, group = self._look(), demand.gang(demand.group)
        count = demand.within(min(held + self._requests.free_room(group, view), view.total_room(group)))
        # Nodes beyond the fewest are of no use until those are sure to come.
        answer = self._answer_to_attempt(view)
        is_sure = answer.kind == "coming" if answer else view.total_room(group) >= demand.fewest
        extras = max(0, demand.most - count) // demand.group
        self._requests.update({group: extras} if view.has_autoscaler and is_sure else {}, view)
        if count > held > 0:
            self._warm_up(self._requests.room_by_node(group, view), count - held)
        return count

    def _warm_up(self, nodes: Collection[str], workers: int) -> None:
        """Their fork servers import while Ray Train starts, unless most of them would get none of the workers."""
        import ray

        for node in set(nodes) - self._warmed if len(nodes) <= 2 * workers else ():
            self._warmed.add(node)
            options: Any = {"num_cpus": 0, "max_retries": 0, "label_selector": {"ray.io/node-id": node}}
            ray.remote(lambda: fork_server.start_on_this_node()).options(**options).remote()

    def _choose_nodes(self, attempt: Attempt) -> list[str]:
        """Ray fills whatever room it finds, and would put the ranks that exchange the most on different nodes."""
        room = self._requests.room_by_node(attempt.spec.demand.gang(attempt.workers), self._look())
        parallel = attempt.phase.spec.parallel
        groups = (size for size in (parallel.smallest_group // parallel.pipeline, parallel.tensor) if size > 1)
        chosen = next(filter(None, (nodes_for(attempt.workers, size, room) for size in groups)), list[str]())
        self._warm_up(set(chosen) or room, attempt.workers)
        return chosen if len(room) > 1 else []

    def has_chosen_nodes(self) -> bool:
        return bool(self._chosen)

    def run(self, attempt: Attempt) -> None:
        self._chosen = self._choose_nodes(attempt)
        from ray.exceptions import RayError
        from ray.train import ControllerError, WorkerGroupError

        from tiercel.launch.ray_trainer import AttemptTrainer

        try:
            with scratch_folder() as scratch:
                self._trainer = AttemptTrainer(work, attempt, scratch, self._chosen)
                self._trainer.fit()
        except WorkerGroupError as error:
            raise _first_cause(error.worker_failures) from None
        except ControllerError as error:
            raise WorkersLost(f"Ray Train could not run the workers ({_gist(error.controller_failure)})") from None
        except RayError as error:
            raise WorkersLost(f"Ray could not be reached ({_gist(error)})") from None
        finally:
            self._trainer = None
            self._requests.update({}, self._view)
            removed = _remove_placement_groups()
            if self._chosen or attempt.spec.workers.fewest < attempt.spec.workers.most:
                self._wait_for_release(removed)

    def _wait_for_release(self, groups: set[str]) -> None:
        deadline = time.monotonic() + _RELEASE_WAIT_S
        while time.monotonic() < deadline:
            time.sleep(_VIEW_LASTS_S)
            if not any(groups.intersection(node.held) for node in self._look().nodes):
                return

    def abort(self, reason: str | None) -> None:
        if trainer := self._trainer:
            trainer.abort()
            with suppress(Exception):  # a cluster that does not answer ends the attempt by itself
                _remove_placement_groups()  # their workers go with them


def _remove_placement_groups() -> set[str]:
    """All of this Ray job's."""
    import ray
    from ray.util.placement_group import PlacementGroup

    job = ray.get_runtime_context().get_job_id()
    ours = {group: facts for group, facts in ray.util.placement_group_table().items() if group.endswith(job)}
    for group in (group for group, facts in ours.items() if facts["state"] != "REMOVED"):
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))
    return set(ours)


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _first_cause(failures: dict[int, Exception]) -> RunFailed:
    """Workers that lose a peer fail too, with errors that say nothing about the cause."""
    ranked: list[tuple[int, RunFailed]] = []
    for rank, error in sorted(failures.items()):
        cause = getattr(error, "_base_exc", None) or error
        if isinstance(cause, RunFailed):
            ranked.append((1 if isinstance(cause, WorkerDied) else 2 * isinstance(cause, WorkersLost), cause))
        elif "running low on memory" in str(getattr(cause, "health_check_failure", cause)):
            ranked.append((0, as_failure(MemoryError(f"Ray killed worker {rank}, whose node had no memory left"))))
        elif hasattr(cause, "health_check_failure"):
            ranked.append((1, WorkersLost(f"worker {rank} died")))
        else:
            ranked.append((0, as_failure(cause)))
    return min(ranked, key=lambda entry: entry[0])[1]
