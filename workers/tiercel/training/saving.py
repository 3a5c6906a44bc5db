"""A job's checkpoints, written in the background from a copy in host memory."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tiercel.checkpoints.shards import Shard
from tiercel.checkpoints.state import encode
from tiercel.checkpoints.writing import write_part
from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.runs.checkpoints import Mark
from tiercel.runs.events import Record
from tiercel.runs.failures import as_failure

_ALIGNMENT = 64  # bytes, of each tensor in the buffer


class HostBuffer:
    """The host memory to which a save copies a rank's state, so that training can go on while it is written.

    For a GPU it is pinned once, at its exact size, and kept. torch's allocator would round each tensor up to a power
    of two.
    """

    def __init__(self) -> None:
        self._pinned: Tensor | None = None

    def copy(self, shards: list[Shard]) -> tuple[list[Shard], Callable[[], None]]:
        """Start copying the shards. Give the copies, and a function that waits until they are whole."""
        if not any(shard.data.is_cuda for shard in shards):
            return [shard._replace(data=shard.data.clone()) for shard in shards], lambda: None
        sizes = [shard.data.nbytes + -shard.data.nbytes % _ALIGNMENT for shard in shards]
        copies = []
        for shard, place in zip(shards, self._pin(sum(sizes)).split(sizes), strict=True):
            data = place[: shard.data.nbytes].view(shard.data.dtype).view(shard.data.shape)
            copies.append(shard._replace(data=data.copy_(shard.data, non_blocking=True)))
        copied, device = torch.cuda.Event(blocking=True), torch.cuda.current_device()
        copied.record()

        def wait() -> None:
            torch.cuda.set_device(device)  # a new thread would start CUDA on the first GPU
            copied.synchronize()

        return copies, wait

    def _pin(self, size: int) -> Tensor:
        if self._pinned is None or len(self._pinned) < size:
            cudart, memory = torch.cuda.cudart(), torch.empty(size, dtype=torch.uint8)
            torch.cuda.check_error(cudart.cudaHostRegister(memory.data_ptr(), size, 0))
            weakref.finalize(memory, cudart.cudaHostUnregister, memory.data_ptr()).atexit = False
            self._pinned = memory
        return self._pinned[:size]


class BackgroundSaver:
    """One save is under way at a time. Each rank reports its part to the driver, which commits them all."""

    def __init__(self, attempt: Attempt, link: Link) -> None:
        self._attempt, self._link, self._rank = attempt, link, dist.get_rank()
        self._saving: Future[None] | None = None
        self._buffer = HostBuffer()
        self.keeps_all = self.may_be_left = False  # by a rollback
        self.mark: Mark | None = None

    def start(self, state: Record, shards: list[Shard]) -> None:
        self.wait()
        copies, wait_for_copies = self._buffer.copy([shard for shard in shards if not shard.is_copy])
        self._saving = Future()
        report = {"step": state["global_step"], "rank": self._rank, "mark": self.mark}
        report |= {"keeps_all": self.keeps_all, "may_be_left": self.may_be_left}
        arguments = (report, None if self._rank else encode(state), copies, wait_for_copies, self._saving)
        # A daemon, so that a worker which has lost its peers can still exit.
        threading.Thread(target=self._save, args=arguments, daemon=True).start()

    def check(self) -> None:
        """Raise if the last save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save(
        self, report: Record, state: Any, shards: list[Shard], wait_for_copies: Callable[[], None], done: Future[None]
    ) -> None:
        folder = self._attempt.folder.checkpoint_folder(step := report["step"])
        try:
            wait_for_copies()
            part = write_part(folder, self._attempt.number, self._rank, shards, state)
            self._link.send("saved", **report, part=part)
        except Exception as error:
            failure = as_failure(error)
            done.set_exception(type(failure)(f"cannot save step {step} to {folder}: {failure}"))
        else:
            done.set_result(None)
