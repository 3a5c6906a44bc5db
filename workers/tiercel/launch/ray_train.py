"""Workers as a Ray Train worker group. Only the workers import torch, which keeps the start short."""

import logging
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tiercel.launch.local import require_gpus
from tiercel.launch.private_ray import private_ray
from tiercel.runs.attempt import Attempt, RunFailed, reason_for
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec

if TYPE_CHECKING:
    import torch.distributed as dist

_RAY_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # the workers' end is noticed only by this poll
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process whose findings nothing reads
    "RAY_DEDUP_LOGS": "0",  # it holds lines back, and advertises itself
    "RAY_COLOR_PREFIX": "0",  # the output is often a file
}


@contextmanager
def ray_launcher() -> Iterator["RayLauncher"]:
    """On the cluster that RAY_ADDRESS names, as under `ray job submit`; else on a Ray of its own."""
    for name, value in _RAY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if not os.environ.get("RAY_ADDRESS"):
        with private_ray(log_to_driver=True):
            yield RayLauncher(can_grow=False)
        return
    import ray

    ray.init(logging_level=logging.WARNING)
    try:
        yield RayLauncher(can_grow=True)
    finally:
        ray.shutdown()


class RayLauncher:
    def __init__(self, *, can_grow: bool) -> None:
        import ray

        self._can_grow = can_grow
        self._resources: dict[str, float] = ray.cluster_resources()

    def has_gpus(self) -> bool:
        return self._resources.get("GPU", 0) > 0

    def check(self, spec: JobSpec) -> None:
        """Ray would wait for ever for resources that never come."""
        if self._can_grow:
            return
        workers, cpus = spec.workers, self._resources.get("CPU", 0)
        require_gpus(spec, workers.count, int(self._resources.get("GPU", 0)))
        if workers.count * workers.cpus > cpus:
            message = (
                f"{workers.count} workers with {workers.cpus:g} CPUs each need more than this machine's "
                f"{cpus:g}; lower workers.count or workers.cpus, which may be a fraction"
            )
            raise SpecError([problem("workers.cpus", message)])

    def run(self, attempt: Attempt) -> None:
        from ray.train import WorkerGroupError

        # On the main thread Ray Train would take Ctrl-C for itself, and abort without saving.
        ended: Future[None] = Future()
        threading.Thread(target=_fit, args=(attempt, ended), daemon=True).start()
        try:
            ended.result()
        except WorkerGroupError as error:
            raise RunFailed(_first_cause(error.worker_failures) or str(error)) from None


def _fit(attempt: Attempt, ended: Future[None]) -> None:
    try:
        from ray.train.v2.api.config import LoggingConfig, RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from tiercel.launch.ray_backend import SharedDevices

        workers = attempt.spec.workers
        scaling = ScalingConfig(
            num_workers=workers.count,
            use_gpu=workers.accelerator == "gpu",
            resources_per_worker={"CPU": workers.cpus},
        )
        # Ray wants a shared folder for its bookkeeping. No resume depends on it.
        with tempfile.TemporaryDirectory(prefix=".ray-", dir=attempt.folder.path) as scratch:
            run: Any = RunConfig(name="tiercel", storage_path=scratch, logging_config=LoggingConfig("WARNING"))
            DataParallelTrainer(
                _work,
                train_loop_config={"attempt": attempt, "scratch": scratch},
                backend_config=SharedDevices(),
                scaling_config=scaling,
                run_config=run,
            ).fit()
    except BaseException as error:
        ended.set_exception(error)
    else:
        ended.set_result(None)


def _first_cause(failures: dict[int, Exception]) -> str | None:
    """Workers that lose a peer fail too, with errors that say nothing about the cause."""
    for rank, error in sorted(failures.items(), key=lambda item: "gloo" in str(item[1]).lower()):
        cause = getattr(error, "_base_exc", None) or error
        if type(cause).__name__ == "WorkerHealthCheckFailedError":
            return f"worker {rank} died"
        return reason_for(cause)
    return None


def _work(config: dict[str, Any]) -> None:
    logging.getLogger().setLevel(logging.WARNING)  # Ray Train has lowered it, and megatron-core chats on import

    import ray.train
    import torch
    import torch.distributed as dist

    from tiercel.training.worker import join_process_group, run_worker

    attempt, context = config["attempt"], ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    device = torch.device("cpu")
    if attempt.spec.workers.accelerator == "gpu":
        from ray.train.torch import get_device

        device = get_device()
    join_process_group(_meet(rank, workers, config["scratch"]), rank, workers, device)
    run_worker(attempt, device)
    dist.destroy_process_group()


def _meet(rank: int, workers: int, scratch: str) -> "dist.Store":
    """torch's store, listening on the node's Ray address only. Ray's TorchTrainer listens on all addresses."""
    import ray
    import torch.distributed as dist
    from ray.train.collective import broadcast_from_rank_zero

    host = ray.util.get_node_ip_address()
    if host == "127.0.0.1":  # one machine; the TCP store would ask the name server who its peers are
        return dist.FileStore(f"{scratch}/rendezvous", workers)
    if rank:
        host, port = broadcast_from_rank_zero(None)
        return dist.TCPStore(host, port, workers)
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    broadcast_from_rank_zero((host, port))
    return dist.TCPStore(host, port, workers, is_master=True, master_listen_fd=listener.detach())
