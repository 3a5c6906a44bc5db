"""What runs in each Ray Train worker. It finds its place and its peers, and has the node's fork server train."""

import logging
import os
import socket
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.launch import fork_server
from tiercel.runs.failures import RunFailed, WorkerDied, as_failure, is_unexplained
from tiercel.stores import locate
from tiercel.stores.patience import outlast_outages

if TYPE_CHECKING:
    import torch.distributed as dist

EVERYWHERE = "in a bucket, or on a volume that every node mounts there"


class _Place(NamedTuple):
    rank: int
    node: str  # Ray's id
    host: str
    gpu: int | None  # among those that this process sees
    meeting: Path | tuple[str, int]  # a file, or rank 0's address


def work(config: dict[str, Any]) -> None:
    import ray
    import ray.train

    logging.getLogger().setLevel(logging.WARNING)  # Ray Train has lowered it, and megatron-core chats on import
    attempt, rank, server = (
        config["attempt"],
        ray.train.get_context().get_world_rank(),
        fork_server.start_on_this_node(),
    )
    host, gpus = ray.util.get_node_ip_address(), ray.get_gpu_ids()
    gpu = os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(gpus[0])) if gpus else None
    meeting, listeners = _agree_on_a_meeting(rank, host, config["scratch"])
    train = partial(_train, attempt, _Place(rank, ray.get_runtime_context().get_node_id(), host, gpu, meeting))
    try:
        failure = fork_server.run(server, train, listeners)
    except fork_server.Unavailable:
        failure = train(listeners)
    except EOFError:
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


def _require_the_store(attempt: Attempt, host: str) -> None:
    def require(is_there: bool, what: str, subject: str = "it") -> None:
        if not is_there:
            node = f"{socket.gethostname()} ({host})"
            raise RunFailed(f"the node {node} cannot see {what}; put {subject} {EVERYWHERE}")

    outlast_outages()
    require(attempt.folder.exists(), f"the run folder {attempt.folder}")
    if attempt.initial_weights:
        require(bool(locate(attempt.initial_weights).files()), attempt.initial_weights)
    for source in (source for sources in attempt.data.values() for source in sources):
        if not (index := locate(source.indexes[0])).is_remote:
            what = (f"the token cache {index.parent.parent}", "TIERCEL_STORE") if source.cached else (str(index),)
            require(index.exists(), *what)


def _train(attempt: Attempt, place: _Place, listeners: list[int]) -> RunFailed | None:
    try:
        with Link(attempt, place.rank, place.node) as link:
            _require_the_store(attempt, place.host)
            import_module("tiercel.launch.preload")
            import torch

            from tiercel.training.worker import join_process_group, run_worker

            device = torch.device("cpu") if place.gpu is None else torch.device("cuda", place.gpu)
            store = _meet(attempt, place.meeting, listeners)
            join_process_group(store, place.rank, attempt.workers, device, attempt.peer_timeout)
            run_worker(attempt, device, link)
            torch.distributed.destroy_process_group()
    except Exception as error:
        if is_unexplained(error):
            traceback.print_exc()
        return as_failure(error)
    return None


def _meet(attempt: Attempt, meeting: Path | tuple[str, int], listeners: list[int]) -> "dist.Store":
    import torch.distributed as dist

    if isinstance(meeting, Path):
        return dist.FileStore(str(meeting), attempt.workers)
    as_host: dict[str, Any] = {"is_master": True, "master_listen_fd": listeners[0]} if listeners else {}
    return dist.TCPStore(*meeting, attempt.workers, timeout=attempt.peer_timeout, **as_host)
