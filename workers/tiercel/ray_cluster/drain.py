"""Drains the local Ray node. Jobs on it notice, save a checkpoint and move elsewhere."""

import os
import time

import psutil

from tiercel.adapters.ray_core import gcs_client
from tiercel.errors import InputError

_GCS_TIMEOUT_S = 20


def drain_this_node(seconds: int) -> bool:
    """Drain the local Ray node, and tell whether it emptied in time. Ray ends it once nothing runs on it."""
    from ray.core.generated.autoscaler_pb2 import DrainNodeReason
    from ray.core.generated.gcs_pb2 import GcsNodeInfo
    from ray.exceptions import RpcError

    address = os.environ.get("RAY_ADDRESS")
    if not address:
        raise InputError("RAY_ADDRESS: set it to the head's HOST:6379, as KubeRay does")
    gcs = gcs_client(address)
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}

    def alive_nodes() -> list[bytes]:
        try:
            nodes = gcs.get_all_node_info(timeout=_GCS_TIMEOUT_S).values()
        except RpcError:  # the head has gone, and its jobs with it
            return []
        return [node.node_id for node in nodes if node.node_manager_address in own and node.state == GcsNodeInfo.ALIVE]

    deadline = time.time() + seconds
    for node in alive_nodes():
        gcs.drain_node(node.hex(), DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, "tiercel drain", int(deadline * 1000))
    while alive_nodes() and time.time() < deadline:
        time.sleep(1)
    return not alive_nodes()
