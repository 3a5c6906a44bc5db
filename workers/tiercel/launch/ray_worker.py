"""What runs in each Ray Train worker."""

import logging
import os
import socket
import traceback
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.runs.failures import RunFailed, as_failure, is_unexplained
from tiercel.stores import locate
from tiercel.stores.patience import outlast_outages

if TYPE_CHECKING:
    import torch.distributed as dist

EVERYWHERE = "in a bucket, or on a volume that every node mounts there"


def work(config: dict[str, Any]) -> None:
    import ray.train

    logging.getLogger().setLevel(logging.WARNING)  # Ray Train has lowered it, and megatron-core chats on import
    attempt, rank = config["attempt"], ray.train.get_context().get_world_rank()
    try:
        with Link(attempt, rank, ray.get_runtime_context().get_node_id()) as link:
            _require_the_store(attempt)
            _train(attempt, rank, link, config["scratch"])
    except Exception as error:
        if is_unexplained(error):
            traceback.print_exc()
        raise as_failure(error) from None


def _require_the_store(attempt: Attempt) -> None:
    import ray

    def require(is_there: bool, what: str, subject: str = "it") -> None:
        if not is_there:
            node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
            raise RunFailed(f"the node {node} cannot see {what}; put {subject} {EVERYWHERE}")

    outlast_outages()
    require(attempt.folder.exists(), f"the run folder {attempt.folder}")
    if attempt.initial_weights:
        require(bool(locate(attempt.initial_weights).files()), attempt.initial_weights)
    for source in (source for sources in attempt.data.values() for source in sources):
        if not (index := locate(source.indexes[0])).is_remote:
            what = (f"the token cache {index.parent.parent}", "TIERCEL_STORE") if source.cached else (str(index),)
            require(index.exists(), *what)


def _train(attempt: Attempt, rank: int, link: Link, scratch: Path) -> None:
    import_module("tiercel.launch.preload")
    import torch

    from tiercel.training.worker import join_process_group, run_worker

    device = torch.device("cpu")
    if attempt.spec.workers.accelerator == "gpu":
        from ray.train.torch import get_device

        device = get_device()
    join_process_group(_meet(attempt, rank, scratch), rank, attempt.workers, device, attempt.peer_timeout)
    run_worker(attempt, device, link)
    torch.distributed.destroy_process_group()


def _meet(attempt: Attempt, rank: int, scratch: Path) -> "dist.Store":
    """torch's store, listening on the node's Ray address only. Ray's TorchTrainer listens on all addresses."""
    import ray
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero

    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if host in [entry.address for entry in addresses]:  # gloo would go by the host's name, which may be loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if host == "127.0.0.1":  # one machine; the TCP store would ask the name server who its peers are
        return dist.FileStore(str(scratch / "rendezvous"), attempt.workers)
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, attempt.workers, timeout=attempt.peer_timeout)
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    broadcast_from_rank_zero((host, port))
    return dist.TCPStore(
        host, port, attempt.workers, is_master=True, timeout=attempt.peer_timeout, master_listen_fd=listener.detach()
    )
