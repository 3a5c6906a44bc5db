"""Workers that torchrun has started. Rank 0 is also the driver."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from tiercel.launch.local import count_gpus, require_gpus
from tiercel.launch.signals import handling_stop_signals
from tiercel.runs.attempt import Attempt
from tiercel.spec.errors import SpecError, problem
from tiercel.spec.job import JobSpec

_DRIVER_TIMEOUT = timedelta(hours=6)  # rank 0 reads all the data first


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


class TorchrunLauncher:
    def __init__(self) -> None:
        import torch.distributed as dist

        store, self.rank, self._workers = next(dist.rendezvous("env://"))
        # torchrun keeps one store across its restarts.
        self._store = dist.PrefixStore(f"tiercel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self._announced = False

    def has_gpus(self) -> bool:
        return count_gpus() > 0

    def check(self, spec: JobSpec) -> None:
        if spec.workers.count != self._workers:
            message = f"torchrun started {self._workers} workers; add --set workers.count={self._workers}"
            raise SpecError([problem("workers.count", message)])
        require_gpus(spec, int(os.environ["LOCAL_WORLD_SIZE"]), count_gpus())

    def run(self, attempt: Attempt) -> None:
        self._announce(attempt)
        self._work(attempt)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Surrounds rank 0's driver: if it begins no attempt, the other ranks are sent home."""
        try:
            yield
        finally:
            if not self._announced:
                self._announce(None)

    def follow(self) -> None:
        """What the other ranks do."""
        self._store.wait(["attempt"], _DRIVER_TIMEOUT)
        attempt: Attempt | None = pickle.loads(self._store.get("attempt"))
        if attempt:
            with handling_stop_signals(lambda _: attempt.folder.stop_request.touch()):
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
        join_process_group(self._store, self.rank, self._workers, device)
        run_worker(attempt, device)
        dist.destroy_process_group()
