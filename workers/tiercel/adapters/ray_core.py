"""Tiercel's uses of Ray's internals, outside Ray Train. Each imports Ray only when it is called."""

from functools import partial
from typing import Any


def use_a_free_agent_port() -> None:
    """Let the next `ray.init` choose its job agent's port. A second Ray on the fixed one could take no jobs."""
    from ray._private import parameter

    vars(parameter)["RayParams"] = partial(parameter.RayParams, dashboard_agent_listen_port=0)


def dead_parts() -> list[str]:
    """Name the dead processes of the Ray that this process has started, among those that a job needs."""
    from ray._private.worker import global_worker

    node: Any = global_worker.node
    return sorted({kind for kind, _ in node.dead_processes()} & {"gcs_server", "raylet", "dashboard"})


def jobs_by_pid(node_id: str) -> dict[int, str]:
    """Give the Ray job of each actor on a node, dead ones too, by its process id."""
    from ray._private.state import actors

    on_node = [actor for actor in actors().values() if actor["Address"]["NodeID"] == node_id]
    by_age = sorted(on_node, key=lambda actor: actor["StartTime"])  # an id that was used twice is the newer actor's
    return {actor["Pid"]: actor["JobID"] for actor in by_age}


def gcs_client(address: str) -> Any:
    """Connect to a head's GCS. No public interface can drain a node."""
    from ray._raylet import GcsClient

    return GcsClient(address=address)
