"""Workers that torchrun has started. Rank 0 is also the driver, and restarts are torchrun's."""

import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from tiercel.launch.launcher import Launcher, count_gpus, require_gpus
from tiercel.launch.signals import handling_stop_signals
from tiercel.launch.watchdog import Watchdog
from tiercel.runs.attempt import Attempt
from tiercel.runs.heartbeats import Heartbeat, peer_timeout
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec

_DRIVER_TIMEOUT = timedelta(hours=6)  # rank 0 tokenizes the data first


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class TorchrunLauncher(Launcher):
    can_restart = False

    def __init__(self) -> None:
        import torch.distributed as dist

        store, self.rank, self._workers = next(dist.rendezvous("env://"))
        # torchrun keeps one store across its restarts.
        self._store = dist.PrefixStore(f"tiercel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._announced = False

    def check(self, spec: JobSpec) -> None:
        if spec.demand.within(self._workers) != self._workers:
            message = f"torchrun started {self._workers} workers; add --set workers.count={self._workers}"
            raise SpecError([problem("workers.count", message)])
        if spec.workers.accelerator == "gpu":
            require_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), count_gpus())

    def choose_count(self, spec: JobSpec, held: int = 0, limit: int | None = None) -> int:
        return self._workers

    def run(self, attempt: Attempt) -> None:
        self._announce(attempt)
        self._work(attempt)

    def abort(self, reason: str | None) -> None:
        """When one worker exits, torchrun ends the others."""
        if reason:
            print(f"error: {reason}", file=sys.stderr, flush=True)
            os._exit(1)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Surrounds rank 0's driver: if it begins no attempt, the other ranks are sent home."""
        try:
            yield
        finally:
            if not self._announced:
                self._announce(None)

    def follow(self) -> None:
        """What the other ranks do. Rank 1 keeps watch too, in case it is rank 0 that freezes."""
        self._store.wait(["attempt"], _DRIVER_TIMEOUT)
        attempt: Attempt | None = pickle.loads(self._store.get("attempt"))
        if attempt:
            watchdog = Watchdog(attempt, self, threading.Event()) if self.rank == 1 else nullcontext()
            with handling_stop_signals(lambda _: attempt.request_stop()), watchdog:
                self._work(attempt)

    def _announce(self, attempt: Attempt | None) -> None:
        self._store.set("attempt", pickle.dumps(attempt))  # type: ignore[arg-type]
        self._announced = True

    def _work(self, attempt: Attempt) -> None:
        import torch
        import torch.distributed as dist

        from tiercel.training.worker import join_process_group, run_worker

        on_gpu = attempt.spec.workers.accelerator == "gpu"
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
        with Heartbeat(attempt, self.rank) as heartbeat:
            join_process_group(self._store, self.rank, self._workers, device, peer_timeout(attempt))
            run_worker(attempt, device, heartbeat)
        dist.barrier()  # rank 0's driver goes on to revoke the attempt
        dist.destroy_process_group()
