"""Workers as processes on this machine."""

import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import traceback
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from pathlib import Path

from tiercel.data.tokenizing import die_with_parent
from tiercel.launch.loopback import LOOPBACK_INTERFACES
from tiercel.launch.signals import STOP_SIGNALS
from tiercel.runs.attempt import Attempt, RunFailed, reason_for
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def require_gpus(spec: JobSpec, needed: int, available: int) -> None:
    if spec.workers.accelerator == "gpu" and needed > available:
        key = "workers.count" if available else "workers.accelerator"
        message = f"the job needs {needed} GPUs and there are {available}; use fewer workers, or the cpu"
        raise SpecError([problem(key, message)])


class LocalLauncher:
    def has_gpus(self) -> bool:
        return count_gpus() > 0

    def check(self, spec: JobSpec) -> None:
        require_gpus(spec, spec.workers.count, count_gpus())

    def run(self, attempt: Attempt) -> None:
        with tempfile.TemporaryDirectory(prefix="tiercel-") as scratch:
            rendezvous = Path(scratch, "rendezvous")
            if attempt.spec.workers.count == 1:
                _work(attempt, 0, rendezvous)
            else:
                _run_processes(attempt, rendezvous)


def _work(attempt: Attempt, rank: int, rendezvous: Path) -> None:
    import torch
    import torch.distributed as dist

    from tiercel.training.worker import join_process_group, run_worker

    os.environ.update(LOOPBACK_INTERFACES)
    workers = attempt.spec.workers
    device = torch.device("cuda", rank) if workers.accelerator == "gpu" else torch.device("cpu")
    join_process_group(dist.FileStore(str(rendezvous), workers.count), rank, workers.count, device)
    try:
        run_worker(attempt, device)
    finally:
        if workers.count == 1:  # this process lives on; a child's group ends with the child
            dist.destroy_process_group()


def _run_processes(attempt: Attempt, rendezvous: Path) -> None:
    context: ForkServerContext | SpawnContext = multiprocessing.get_context("spawn")
    if attempt.spec.workers.accelerator == "cpu":  # import once for all workers; CUDA would not survive the fork
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tiercel.training.worker", "tiercel.kernels.rglru_numba"])
    failures: SimpleQueue[str] = context.SimpleQueue()
    processes = [
        context.Process(target=_child, args=(attempt, rank, rendezvous, failures), name=f"worker {rank}")
        for rank in range(attempt.spec.workers.count)
    ]
    try:
        # Children inherit the mask, so a signal to the whole group kills neither them, starting, nor the fork server.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for process in processes:
                process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        _wait(list(processes), failures)
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()


def _wait(running: list[BaseProcess], failures: "SimpleQueue[str]") -> None:
    while running:
        multiprocessing.connection.wait([process.sentinel for process in running])
        codes = {process: process.exitcode for process in running}
        for process, code in sorted(codes.items(), key=lambda ended: ended[1] or 0):
            if code and code < 0:
                raise RunFailed(f"{process.name} was killed by {signal.Signals(-code).name}")
            if code:
                # The first report is the cause; later ones are workers that lost their peer.
                raise RunFailed(f"{process.name} exited with {code}" if failures.empty() else failures.get())
        running = [process for process, code in codes.items() if code is None]


def _child(attempt: Attempt, rank: int, rendezvous: Path, failures: "SimpleQueue[str]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: attempt.folder.stop_request.touch())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    # The driver holds the run folder's lock, so a worker must not go on writing without it.
    threading.Thread(target=die_with_parent, daemon=True).start()
    code = 0
    try:
        _work(attempt, rank, rendezvous)
    except Exception as error:
        code = 1
        failures.put(reason_for(error)[:2000])  # more could fill the pipe, and block
        if not isinstance(error, RunFailed):
            traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # tearing a process group down waits for peers that may be gone
