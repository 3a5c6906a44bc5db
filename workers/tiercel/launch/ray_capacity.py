"""What the Ray cluster that this process is connected to has, and could have. As a program it prints that."""

import json
import logging

from tiercel.spec.capacity import Capacity
from tiercel.spec.precision import engine_is_installed

MARKER = "tiercel-capacity "
_UNLIMITED = 1024  # nodes of a group whose autoscaler has no maximum


def read_capacity() -> Capacity:
    from ray._private.state import state

    draining, config = state.get_draining_nodes(), state.get_cluster_config()
    nodes = [resources for node, resources in state.total_resources_per_node().items() if node not in draining]
    at_most = [
        {name: float(amount) for name, amount in group.resources.items()}
        for group in (config.node_group_configs if config else ())
        for _ in range(group.max_count if 0 <= group.max_count < _UNLIMITED else _UNLIMITED)
    ]
    alive = [{name: float(amount) for name, amount in node.items()} for node in nodes]
    return Capacity(alive, at_most or alive)


if __name__ == "__main__":
    import ray

    ray.init(logging_level=logging.WARNING)
    capacity = read_capacity()
    autoscaled = capacity.at_most if capacity.is_autoscaled else None
    print(MARKER + json.dumps({"at_most": autoscaled, "has_engine": engine_is_installed()}))
