"""Takes this machine's Ray node out of use. Jobs on it notice, save and go elsewhere."""

import os
import time

import psutil

from tiercel.errors import InputError

_HEAD_ANSWERS_WITHIN_S = 20


def drain_this_node(seconds: int) -> bool:
    """Gives whether the node was empty in time. Ray ends a draining node as soon as nothing runs on it."""
    from ray._raylet import GcsClient
    from ray.core.generated.autoscaler_pb2 import DrainNodeReason
    from ray.core.generated.gcs_pb2 import GcsNodeInfo
    from ray.exceptions import RpcError

    if not (address := os.environ.get("RAY_ADDRESS")):
        raise InputError("RAY_ADDRESS: set it to the head's HOST:6379, as KubeRay does")
    gcs = GcsClient(address=address)
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}

    def living() -> list[bytes]:
        try:
            nodes = gcs.get_all_node_info(timeout=_HEAD_ANSWERS_WITHIN_S).values()
        except RpcError:  # the head has gone, and its jobs with it
            return []
        return [node.node_id for node in nodes if node.node_manager_address in own and node.state == GcsNodeInfo.ALIVE]

    deadline = time.time() + seconds
    for node in living():
        gcs.drain_node(node.hex(), DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION, "tiercel drain", int(deadline * 1000))
    while living() and time.time() < deadline:
        time.sleep(1)
    return not living()
