"""A Ray Train worker's training, in a child of its node's fork server."""

import socket
import traceback
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.launch.ray_worker import RankPlacement
from tiercel.runs.failures import RunFailed, as_failure, is_unexplained
from tiercel.stores import locate
from tiercel.stores.patience import outlast_outages

if TYPE_CHECKING:
    import torch.distributed as dist

EVERYWHERE = "in a bucket, or on a volume that every node mounts there"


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


def train(attempt: Attempt, seat: RankPlacement, listeners: list[int]) -> RunFailed | None:
    try:
        with Link(attempt, seat.rank, seat.node) as link:
            _require_the_store(attempt, seat.host)
            import_module("tiercel.launch.preload")
            import torch

            from tiercel.training.worker import join_process_group, run_worker

            device = torch.device("cpu") if seat.gpu is None else torch.device("cuda", seat.gpu)
            store = _meet(attempt, seat.meeting, listeners)
            join_process_group(store, seat.rank, attempt.workers, device, attempt.peer_timeout)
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
