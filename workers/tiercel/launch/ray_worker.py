"""What runs in each Ray Train worker. It finds its peers, imports little, and has the node's fork server train."""

import logging
import os
import pickle
import socket
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tiercel.launch import fork_server


class RankPlacement(NamedTuple):
    rank: int
    node: str  # Ray's id
    host: str
    gpu: int | None  # among those that this process sees
    meeting: Path | tuple[str, int]  # a file, or rank 0's address


def work(config: dict[str, Any]) -> None:
    import ray
    import ray.train

    logging.getLogger().setLevel(logging.WARNING)  # Ray Train has lowered it, and megatron-core chats on import
    rank, server = ray.train.get_context().get_world_rank(), fork_server.start_on_this_node()
    host, gpus = ray.util.get_node_ip_address(), ray.get_gpu_ids()
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(gpus[0])) if gpus else None
    meeting, listeners = _agree_on_a_meeting(rank, host, config["scratch"])
    train = partial(
        _train, config["attempt"], RankPlacement(rank, ray.get_runtime_context().get_node_id(), host, gpu, meeting)
    )
    try:
        failure = fork_server.run(server, train, listeners)
    except fork_server.Unavailable:
        failure = train(listeners)
    except EOFError:
        from tiercel.runs.failures import WorkerDied

        failure = WorkerDied(f"worker {rank} died")
    if failure:
        raise failure


def _agree_on_a_meeting(rank: int, host: str, scratch: Path) -> tuple[Path | tuple[str, int], list[int]]:
    """With rank 0's socket, which listens on the node's Ray address only. Ray's TorchTrainer listens on all."""
    from ray.train.collective import broadcast_from_rank_zero

    for interface, addresses in psutil.net_if_addrs().items():
        if host in [entry.address for entry in addresses]:  # gloo would go by the host's name, which may be loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if host == "127.0.0.1":  # one machine; the TCP store would ask the name server who its peers are
        return scratch / "rendezvous", []
    if rank:
        return broadcast_from_rank_zero(None), []
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    return broadcast_from_rank_zero((host, listener.getsockname()[1])), [listener.detach()]


def _train(attempt: bytes, seat: RankPlacement, listeners: list[int]) -> Exception | None:
    from tiercel.launch.ray_rank import train

    return train(pickle.loads(attempt), seat, listeners)
