"""Reads the state of the connected Ray cluster: its nodes, and what its autoscaler does about our requests.

Ray has no public call for either, so this is where its private ones are used.
"""

import json
import re
import time
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

from tiercel.ray_cluster.capacity import ASKED, REFUSED, Answer, Gang

_RPC_TIMEOUT_S = 30
_JOB_ID_DIGITS = 8
_RECENT_FAILURE_S = 120  # the autoscaler goes on listing a failed launch for a day
_V1_ANSWERS_AFTER_S = 15  # autoscaler v1 shows a launch only in its next round, and has one every 5 s
_V1_NODE_TYPE = 1  # its index in an entry of `pending_nodes`
_GROUP_RESOURCE = re.compile(r"(?P<resource>.+)_group_(?P<bundle>\d+_)?(?P<group>[0-9a-f]{36})")


class Node(NamedTuple):
    """One node's resources."""

    id: str
    total: dict[str, float]
    free: dict[str, float]
    held: dict[str, dict[str, float]]  # by each placement group, whose id ends with its Ray job's
    is_head: bool
    is_draining: bool


class ClusterSnapshot(NamedTuple):
    """A snapshot of the cluster."""

    nodes: list[Node]  # alive, sorted by id
    has_autoscaler: bool
    waiting: dict[str, Answer]  # this Ray job's placement groups that are pending

    @property
    def staying(self) -> list[Node]:
        """List the nodes that are not being drained."""
        return [node for node in self.nodes if not node.is_draining]

    def total_room(self, gang: Gang) -> int:
        """Count the gang's workers that would fit on those nodes if nothing else ran."""
        return sum(gang.workers_that_fit(node.total) for node in self.staying)


class _Sighting(NamedTuple):
    """When a pending placement group was first seen."""

    version: int  # of the cluster's state, which each reading raises
    time: float


def _gcs() -> Any:
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    return internal_kv_get_gcs_client()


def submitted_with(group: str) -> dict[str, str]:
    """Give the metadata of the Ray job that created a placement group."""
    return job_metadata(group[-_JOB_ID_DIGITS:])


@cache
def job_metadata(job_id: str) -> dict[str, str]:
    """Give the metadata that a Ray job was submitted with."""
    jobs = _gcs().get_all_job_info(job_or_submission_id=job_id, skip_is_running_tasks_field=True)
    return {key: value for job in jobs.values() for key, value in job.config.metadata.items()}


class Observer:
    """Polls the cluster's state, and remembers since when each of this Ray job's placement groups is pending."""

    def __init__(self) -> None:
        import ray

        self._job_id = ray.get_runtime_context().get_job_id()
        self._first_seen: dict[str, _Sighting] = {}

    def look(self) -> ClusterSnapshot:
        """Take a snapshot of the cluster, under either version of Ray's autoscaler."""
        from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply, NodeStatus

        status = GetClusterStatusReply.FromString(_gcs().get_cluster_status(timeout_s=_RPC_TIMEOUT_S))
        state = status.cluster_resource_state
        scaling = status.autoscaling_state
        alive = [node for node in state.node_states if node.status != NodeStatus.DEAD]
        nodes = sorted(_node(node, is_draining=node.status == NodeStatus.DRAINING) for node in alive)
        pending = {_group_of(gang): gang for gang in state.pending_gang_resource_requests}
        ours = {group: gang for group, gang in pending.items() if group.endswith(self._job_id)}
        now = _Sighting(state.cluster_resource_state_version, time.time())
        self._first_seen = {group: self._first_seen.get(group, now) for group in ours}

        # Every head runs Ray's autoscaler, which only reports unless a node provider gives the nodes instance ids.
        has_autoscaler = any(node.instance_id for node in alive)
        if scaling.last_seen_cluster_resource_state_version:
            waiting = {group: _v2_answer(scaling, group, seen) for group, seen in self._first_seen.items()}
        elif report := _v1_report():
            has_autoscaler = not all(kind.startswith("node_") for kind in report["autoscaler_report"]["active_nodes"])
            waiting = {group: _v1_answer(report, ours[group], seen) for group, seen in self._first_seen.items()}
        else:
            waiting = dict.fromkeys(ours, ASKED)
        return ClusterSnapshot(nodes, has_autoscaler, waiting)


def _node(state: Any, *, is_draining: bool) -> Node:
    total: dict[str, float] = {}
    held: dict[str, dict[str, float]] = {}
    for name, amount in state.total_resources.items():
        part = _GROUP_RESOURCE.fullmatch(name)
        if not part:
            total[name] = amount
        elif not part["bundle"]:  # the group's sum over its bundles on this node
            held.setdefault(part["group"], {})[part["resource"]] = amount
    free = {name: state.available_resources.get(name, 0.0) for name in total}
    return Node(state.node_id.hex(), total, free, held, "node:__internal_head__" in total, is_draining)


def _group_of(gang: Any) -> str:
    """Give the id of the placement group behind one of Ray's gang requests."""
    return gang.details.partition(":")[0]


def _coming(kinds: Counter[str]) -> Answer:
    nodes = ", ".join(f"{count} of {kind}" for kind, count in sorted(kinds.items()))
    return Answer("coming", f"the autoscaler is adding nodes ({nodes})")


def _v2_answer(scaling: Any, group: str, seen: _Sighting) -> Answer:
    """Read autoscaler v2's answer about a placement group from its state."""
    if scaling.last_seen_cluster_resource_state_version < seen.version:
        return ASKED
    if group in map(_group_of, scaling.infeasible_gang_resource_requests):
        return REFUSED
    launching = Counter(instance.ray_node_type_name for instance in scaling.pending_instances)
    failures = [each for each in scaling.failed_instance_requests if each.failed_ts > time.time() - _RECENT_FAILURE_S]
    if failures and not launching:  # it requests them again at once, so a mere request means nothing
        last = max(failures, key=lambda failure: failure.failed_ts)
        cause = last.reason or "its log says why"
        return Answer("failing", f"the autoscaler keeps failing to add a node of {last.ray_node_type_name} ({cause})")
    for request in scaling.pending_instance_requests:
        launching[request.ray_node_type_name] += request.count
    return _coming(launching) if launching else ASKED


def _v1_report() -> dict[str, Any] | None:
    report = json.loads(_gcs().internal_kv_get(b"__autoscaling_status", None, timeout=_RPC_TIMEOUT_S) or "{}")
    return report if "autoscaler_report" in report else None


def _v1_answer(report: dict[str, Any], gang: Any, seen: _Sighting) -> Answer:
    """Infer autoscaler v1's answer. It gives none, so a request that no launch follows in time counts as refused."""
    summary = report["autoscaler_report"]
    if all(summary["pending_resources"].get(name) for name in gang.requests[0].resources_bundle):
        starting = Counter(node[_V1_NODE_TYPE] for node in summary["pending_nodes"])
        return _coming(Counter(summary["pending_launches"]) + starting)
    return REFUSED if report["time"] > seen.time + _V1_ANSWERS_AFTER_S else ASKED
