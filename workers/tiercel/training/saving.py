"""A job's checkpoints, written in the background from a copy in host memory."""

import threading
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor

from tiercel.megatron.checkpoints import write_checkpoint
from tiercel.runs.attempt import Attempt, as_failure
from tiercel.runs.heartbeats import peer_timeout


class BackgroundSaver:
    """One save is under way at a time. Every rank calls every method."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        # Its own group, because training's collectives go on meanwhile.
        self._group = dist.new_group(backend="gloo", timeout=peer_timeout(attempt))
        self._saving: Future[None] | None = None
        self.keeps_all = False

    def start(self, path: Path, common: dict[str, Any], shards: list[ShardedTensor]) -> None:
        self.wait()
        copies = [replace(shard, data=shard.data.to("cpu", copy=True)) for shard in shards if not shard.replica_id]
        self._saving = Future()
        # A daemon, so that a worker which has lost its peers can still exit.
        threading.Thread(target=self._save, args=(path, deepcopy(common), copies, self._saving), daemon=True).start()

    def check(self) -> None:
        """Raise if the last save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _save(self, path: Path, common: dict[str, Any], shards: list[ShardedTensor], done: Future[None]) -> None:
        attempt, is_first = self._attempt, dist.get_rank() == 0
        try:
            if is_first:
                attempt.folder.events.flush()  # no checkpoint may be ahead of the curve
            write_checkpoint(path, attempt.scratch / path.name, common, shards, self._group)
            if is_first:
                attempt.record("checkpoint", step=common["global_step"], consumed_samples=common["consumed_samples"])
            if is_first and not self.keeps_all:
                attempt.folder.prune_checkpoints(attempt.spec.train.keep_checkpoints, through=attempt.scratch)
        except Exception as error:
            failure = as_failure(error)
            done.set_exception(type(failure)(f"cannot save step {common['global_step']} to {path}: {failure}"))
        else:
            done.set_result(None)
