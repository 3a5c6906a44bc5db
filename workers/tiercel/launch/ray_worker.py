"""What runs in each Ray Train worker."""

import logging
import os
import socket
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from tiercel.runs.attempt import Attempt, RunFailed, as_failure, is_unexplained
from tiercel.runs.heartbeats import Heartbeat, peer_timeout

if TYPE_CHECKING:
    import torch.distributed as dist

_FILE_SYSTEM_LAG_S = 5


def work(config: dict[str, Any]) -> None:
    import ray.train

    logging.getLogger().setLevel(logging.WARNING)  # Ray Train has lowered it, and megatron-core chats on import
    attempt, rank = config["attempt"], ray.train.get_context().get_world_rank()
    try:
        _require_shared_files(attempt)
        with Heartbeat(attempt, rank, ray.get_runtime_context().get_node_id()) as heartbeat:
            _train(attempt, rank, heartbeat)
    except Exception as error:
        if is_unexplained(error):
            traceback.print_exc()
        raise as_failure(error) from None


def _require_shared_files(attempt: Attempt) -> None:
    import ray

    def require(path: Path, what: str, cure: str) -> None:
        deadline = time.monotonic() + _FILE_SYSTEM_LAG_S
        while not path.exists():
            if time.monotonic() > deadline:
                node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
                raise RunFailed(f"the node {node} cannot see {what}; {cure} on a volume that every node mounts there")
            time.sleep(0.2)

    require(attempt.scratch / "stop", f"the run folder {attempt.folder.path}", "put it")
    if attempt.initial_weights:
        require(Path(attempt.initial_weights), attempt.initial_weights, "put it")
    for sources in attempt.folder.read_manifest().data.values():
        for source in sources:
            for index in map(Path, source.indexes):
                what = f"the token cache {index.parents[1]}" if source.cached else str(index)
                require(index, what, "put TIERCEL_HOME" if source.cached else "put it")


def _train(attempt: Attempt, rank: int, heartbeat: Heartbeat) -> None:
    import_module("tiercel.launch.preload")
    import torch

    from tiercel.training.worker import join_process_group, run_worker

    device = torch.device("cpu")
    if attempt.spec.workers.accelerator == "gpu":
        from ray.train.torch import get_device

        device = get_device()
    join_process_group(_meet(attempt, rank), rank, attempt.workers, device, peer_timeout(attempt))
    run_worker(attempt, device, heartbeat)
    torch.distributed.destroy_process_group()


def _meet(attempt: Attempt, rank: int) -> "dist.Store":
    """torch's store, listening on the node's Ray address only. Ray's TorchTrainer listens on all addresses."""
    import ray
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero

    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if host in [entry.address for entry in addresses]:  # gloo would go by the host's name, which may be loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if host == "127.0.0.1":  # one machine; the TCP store would ask the name server who its peers are
        return dist.FileStore(str(attempt.scratch / "rendezvous"), attempt.workers)
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, attempt.workers, timeout=peer_timeout(attempt))
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    broadcast_from_rank_zero((host, port))
    return dist.TCPStore(
        host, port, attempt.workers, is_master=True, timeout=peer_timeout(attempt), master_listen_fd=listener.detach()
    )
