"""`train.profile_steps`."""

from typing import Any

import lightning.pytorch as pl
import torch

from tiercel.control.attempt import Attempt


class StepProfiler(pl.Callback):
    """Each worker writes a trace of each chosen step, in Chrome's format."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._profile: torch.profiler.profile | None = None

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step + 1 in self._attempt.spec.train.profile_steps:
            self._profile = torch.profiler.profile(record_shapes=True, acc_events=True)
            self._profile.start()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        profile, self._profile = self._profile, None
        if profile:
            profile.stop()
            file = self._attempt.folder.profile_file(trainer.global_step, trainer.global_rank)
            with file.scratch() as scratch:
                profile.export_chrome_trace(str(scratch / file.name))
                file.take(scratch / file.name)
