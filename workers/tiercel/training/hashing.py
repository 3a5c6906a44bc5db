"""A step's `data_hash`, from the tokens that the ranks really run."""

from concurrent.futures import Future
from datetime import timedelta
from queue import SimpleQueue
from threading import Thread
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tiercel.data.inspection import HASH_DIGITS, data_hash
from tiercel.megatron.groups import Groups
from tiercel.training.batches import StepBatch


def _samples(batch: StepBatch) -> list[NDArray[Any]]:
    """[micro-batch size, time + 1] for each of this rank's micro-batches, without the fillers."""
    real = batch.on_host()[: batch.real]
    return [np.concatenate([micro["input_ids"].numpy(), micro["labels"].numpy()[:, -1:]], axis=1) for micro in real]


class StepHasher:
    """No token leaves its rank. The hash's state goes from micro-batch to micro-batch while the step runs, and ends
    on rank 0. Every rank makes one."""

    def __init__(self) -> None:
        self._steps: SimpleQueue[tuple[StepBatch, Future[str]] | None] = SimpleQueue()
        self._hash: Future[str] = Future()

    def start(self, groups: Groups, timeout: timedelta) -> None:
        self._takes_part = not (groups.tensor.rank() or groups.pipeline.rank() or groups.context.rank())
        self._rank, self._ranks = groups.data.rank(), groups.data.size()
        if self._ranks > 1:
            # A group of its own, because training's collectives go on meanwhile.
            first = [dist.get_process_group_ranks(groups.data)]
            dist.broadcast_object_list(first)
            self._group = dist.new_group(first[0], backend="gloo", timeout=timeout)
        # A daemon, so that a worker which has lost its peers can still exit.
        self._thread = Thread(target=self._run, name="hashing", daemon=True)
        self._thread.start()

    def begin(self, batch: StepBatch) -> None:
        self._hash = Future()
        if self._takes_part and self._ranks > 1:
            self._steps.put((batch, self._hash))
        else:
            self._hash.set_result(data_hash(np.stack(_samples(batch))) if self._takes_part else "")

    def result(self) -> str:
        """Only on rank 0 is it the hash."""
        return self._hash.result()

    def close(self) -> None:
        self._steps.put(None)

    def _run(self) -> None:
        for batch, outcome in iter(self._steps.get, None):
            try:
                outcome.set_result(self._pass_on(batch))
            except Exception as error:
                outcome.set_exception(error)

    def _pass_on(self, batch: StepBatch) -> str:
        from tiercel.kernels.on_cpu import sha256

        state, last = sha256.FIRST_STATE, batch.step.micro_batches - 1

        def receive(index: int) -> bytes:
            dist.recv(
                buffer := torch.empty(len(state), dtype=torch.uint8), group=self._group, group_src=index % self._ranks
            )
            return buffer.numpy().tobytes()

        for index, samples in zip(range(self._rank, last + 1, self._ranks), _samples(batch), strict=True):
            state = sha256.update(receive(index - 1) if index else state, samples.astype("<u4").tobytes())
            if (heir := (index + 1) % self._ranks if index < last else 0) != self._rank:
                dist.send(torch.frombuffer(bytearray(state), dtype=torch.uint8), group=self._group, group_dst=heir)
        if self._rank:
            return ""
        return sha256.hexdigest(receive(last) if last % self._ranks else state)[:HASH_DIGITS]
