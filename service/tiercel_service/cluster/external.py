"""A Ray cluster that someone else runs. Its jobs outlive the service."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from tiercel.errors import InputError
from tiercel.ray_cluster.autoscaler import Reply
from tiercel.ray_cluster.capacity import ANY_GPU, ASKED, Answer, Capacity, Gang
from tiercel.ray_cluster.monitor import Report
from tiercel_service.cluster.monitor import ClusterMonitor
from tiercel_service.cluster.ray_jobs import RayJobs
from tiercel_service.cluster.state import ClusterState

SCALE_UP_TIMEOUT_S = 300  # with no new node; after it a job still asks, but reserves no capacity against others
_GPU_ANSWER_TTL_S = 600


def find_ray_token() -> str | None:
    """Find the cluster's token in the places where Ray's own client looks for it."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or Path.home() / ".ray" / "auth_token").read_text().strip()
    except OSError as error:
        if named:
            raise InputError(f"RAY_AUTH_TOKEN_PATH: cannot read {named}: {error.strerror}") from None
        return None


def _room(gang: Gang, nodes: list[dict[str, float]]) -> int:
    """Count how many of a gang's workers fit on the nodes."""
    return sum(map(gang.workers_that_fit, nodes))


def _size(nodes: list[dict[str, float]]) -> list[float]:
    """Total the nodes' GPUs and CPUs, in that order, so that sizes compare by GPUs first."""
    return [sum(node.get(name, 0) for node in nodes) for name in ("GPU", "CPU")]


class Growth:
    """Infers how far a cluster can grow from its autoscaler's replies over time."""

    def __init__(self) -> None:
        self._replies: dict[Gang, Reply] = {}
        self._waiting_since: dict[Gang, float] = {}
        self._node_count = 0
        self._largest: list[dict[str, float]] = []
        self._gpus_may_come = False
        self._gpus_known_until = 0.0

    def cluster_state(self, report: Report, gangs: Mapping[Gang, int], now: float) -> ClusterState:
        """Take in a report of the cluster monitor, and return the resulting state. `now` is in monotonic seconds."""
        answers = self._answers(report, gangs, now)
        if reply := self._replies.get(ANY_GPU):
            self._gpus_may_come = reply.answer.kind != "refused"
            self._gpus_known_until = now + _GPU_ANSWER_TTL_S
        is_idle = _size(report.free) == _size(report.nodes)
        refused = (gang for gang, answer in answers.items() if answer.kind == "refused")
        # If an idle cluster refuses a gang that fits its largest size so far, its limits have been lowered.
        has_shrunk = is_idle and any(_room(gang, self._largest) >= gang.workers for gang in refused)
        if has_shrunk or _size(report.nodes) >= _size(self._largest):
            self._largest = report.nodes
        gpus_may_come = self._gpus_may_come if now < self._gpus_known_until else None
        capacity = Capacity(report.nodes, self._largest, "autoscaler", gpus_may_come, report.taken)
        return ClusterState(capacity, report.has_engine, answers)

    def _answers(self, report: Report, gangs: Mapping[Gang, int], now: float) -> dict[Gang, Answer]:
        """Return the autoscaler's answer for each gang. A request that brings no node in time counts as failing."""
        replies = {**self._replies, **report.replies}  # a new monitor takes seconds to get its own
        self._replies = {
            gang: reply for gang, reply in replies.items() if gang in gangs and reply.holds(_room(gang, report.free))
        }
        answers = {gang: self._replies[gang].answer if gang in self._replies else ASKED for gang in gangs}
        since = self._waiting_since if len(report.nodes) <= self._node_count else {}
        self._waiting_since = {gang: since.get(gang, now) for gang in gangs if answers[gang].kind != "refused"}
        self._node_count = len(report.nodes)
        for gang, answer in answers.items():
            if answer.is_promising and now - self._waiting_since[gang] > SCALE_UP_TIMEOUT_S:
                answers[gang] = Answer(
                    "failing", f"{answer.detail}, and no node has come in {SCALE_UP_TIMEOUT_S // 60} minutes"
                )
        return answers


class ExternalRay:
    """A cluster that the service connects to, and watches through a cluster monitor."""

    ends_with_service = False

    def __init__(self, jobs: RayJobs) -> None:
        self.jobs = jobs
        self._monitor = ClusterMonitor(jobs)
        self._growth = Growth()

    def cluster_state(self, gangs: Mapping[Gang, int]) -> ClusterState:
        report = self._monitor.report(gangs)
        if report.has_autoscaler:
            return self._growth.cluster_state(report, gangs, time.monotonic())
        return ClusterState(Capacity(report.nodes, report.nodes, "by_hand", taken=report.taken), report.has_engine)

    def is_alive(self) -> bool:
        return True

    def stop(self) -> None:
        self._monitor.close()
        self.jobs.close()
