"""Runs one rank of a job in this process, with the others absent. The null driver's NCCL never misses them."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from tiercel.control.attempt import Attempt
from tiercel.control.channel import ControlClient
from tiercel.distributed.groups import DEFAULT_TIMEOUT
from tiercel.driver.launchers.base import Launcher
from tiercel.spec.job import JobSpec
from tiercel.training.worker import join_process_group, leave_process_group, run_worker

DEVICE = torch.device("cuda", 0)
_NCCL_ID_BYTES = 128


class _AnsweringStore(dist.Store):
    """Answers for the absent ranks, which would each have published the id of their groups' communicators."""

    def set(self, key: str, value: bytes) -> None:
        pass

    def get(self, key: str) -> bytes:
        return os.urandom(_NCCL_ID_BYTES)

    def check(self, keys: list[str]) -> bool:
        return False


def _all_alike(everyones: list[Any], own: Any, group: Any = None) -> None:
    everyones[:] = [own] * len(everyones)


@contextmanager
def lone_rank(rank: int, workers: int) -> Iterator[None]:
    """Join a world of so many workers as that rank. Any object that it gathers is the same from every rank."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, TORCH_NCCL_ENABLE_MONITORING="0"))
        stack.enter_context(mock.patch.object(dist, "all_gather_object", _all_alike))
        store = _AnsweringStore()  # the process group holds no reference that keeps it alive
        stack.callback(leave_process_group)
        join_process_group(store, rank, workers, DEVICE, DEFAULT_TIMEOUT)
        yield


class _ClientOfAllRanks(ControlClient):
    """Reports an empty part of each checkpoint for every absent rank, so that the driver commits it."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt, 0)
        self._workers = attempt.workers

    def send(self, kind: str, **body: Any) -> None:
        super().send(kind, **body)
        if kind == "saved":
            for rank in range(1, self._workers):
                super().send(kind, **body | {"rank": rank, "part": {"files": {}, "tensors": {}}})


class LoneRankLauncher(Launcher):
    """Trains rank 0 of each attempt under the real driver. Its checkpoints hold that rank's part alone."""

    def check(self, spec: JobSpec) -> None:
        pass

    def choose_count(self, spec: JobSpec, held: int = 0, limit: int | None = None) -> int:
        return spec.workers.fewest

    def run(self, attempt: Attempt, all_finished: threading.Event) -> None:
        with _ClientOfAllRanks(attempt) as control, lone_rank(0, attempt.workers):
            run_worker(attempt, DEVICE, control)

    def abort(self, reason: str | None) -> None:
        pass
