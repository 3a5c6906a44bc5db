"""Workers that torchrun has started. Rank 0 is also the driver, and restarts are torchrun's."""

import os
import pickle
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.launch.launcher import Launcher, count_gpus, require_gpus
from tiercel.launch.preload import import_worker
from tiercel.launch.signals import handling_stop_signals
from tiercel.runs.failures import Damaged
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec

_DRIVER_TIMEOUT = timedelta(hours=6)  # rank 0 tokenizes the data first
_LEAST_PATIENCE_S = 60  # rank 0's imports keep its driver from answering


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _own_address() -> str:
    """The one that leads to torchrun's master, and so one that the other nodes can reach. No packet is sent."""
    family, *_, master = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)
        return probe.getsockname()[0]


class TorchrunLauncher(Launcher):
    """The same processes run each attempt, so one can follow a rollback or a damaged checkpoint, but not a loss."""

    can_restart = False

    def __init__(self) -> None:
        import torch.distributed as dist

        store, self.rank, self._workers = next(dist.rendezvous("env://"))
        # torchrun keeps one store across its restarts.
        self._store = dist.PrefixStore(f"tiercel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._turn, self._is_in_attempt = 0, False
        if self._workers > int(os.environ["LOCAL_WORLD_SIZE"]):
            self.host = _own_address()

    def check(self, spec: JobSpec) -> None:
        if spec.demand.within(self._workers) != self._workers:
            message = f"torchrun started {self._workers} workers; add --set workers.count={self._workers}"
            raise SpecError([problem("workers.count", message)])
        if spec.workers.accelerator == "gpu":
            require_gpus(int(os.environ["LOCAL_WORLD_SIZE"]), count_gpus())

    def choose_count(self, spec: JobSpec, held: int = 0, limit: int | None = None) -> int:
        return self._workers

    def run(self, attempt: Attempt, all_finished: threading.Event) -> None:
        self._announce(attempt)
        self._work(attempt, Link(attempt, 0))

    def abort(self, reason: str | None) -> None:
        """When one worker exits, torchrun ends the others."""
        if reason:
            print(f"error: {reason}", file=sys.stderr, flush=True)
            os._exit(1)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Surrounds rank 0's driver, and then sends the other ranks home."""
        try:
            yield
        finally:
            if not self._is_in_attempt:  # else they wait for this rank in a collective, and torchrun ends them
                self._announce(None)
                self._store.wait([f"home/{rank}" for rank in range(1, self._workers)])  # the store may be this rank's

    def follow(self) -> None:
        """What the other ranks do. They give up on a silent driver, in case it is rank 0 that freezes."""
        link: Link | None = None
        with handling_stop_signals(lambda _: link.request_stop() if link else sys.exit(1)):
            while attempt := self._next_attempt():
                link = Link(attempt, self.rank, patience_s=max(attempt.spec.train.stall_timeout_s, _LEAST_PATIENCE_S))
                with suppress(Damaged):
                    self._work(attempt, link)
        self._store.set(f"home/{self.rank}", "")

    def _next_attempt(self) -> Attempt | None:
        self._turn += 1
        self._store.wait([f"attempt/{self._turn}"], _DRIVER_TIMEOUT)
        return pickle.loads(self._store.get(f"attempt/{self._turn}"))

    def _announce(self, attempt: Attempt | None) -> None:
        self._turn += 1
        self._store.set(f"attempt/{self._turn}", pickle.dumps(attempt))  # type: ignore[arg-type]

    def _work(self, attempt: Attempt, link: Link) -> None:
        import_worker(with_engine=attempt.spec.uses_engine)
        import torch
        import torch.distributed as dist

        from tiercel.training.worker import join_process_group, leave_process_group, run_worker

        on_gpu = attempt.spec.workers.accelerator == "gpu"
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
        store, damage, self._is_in_attempt = dist.PrefixStore(f"group/{self._turn}", self._store), None, True
        with link:
            join_process_group(store, self.rank, self._workers, device, attempt.peer_timeout)
            try:
                run_worker(attempt, device, link)
            except Damaged as error:  # which every rank raises
                damage = error.with_traceback(None)
        dist.barrier()  # rank 0's driver goes on to close the channel
        leave_process_group()
        self._is_in_attempt = False
        if damage:
            raise damage
