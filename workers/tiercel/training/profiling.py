"""`train.profile_steps`."""

from typing import Any

import lightning.pytorch as pl
import torch

from tiercel.runs.attempt import Attempt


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
            name = f"step-{trainer.global_step:08}-rank-{trainer.global_rank}.json.gz"
            profile.export_chrome_trace(str(draft := self._attempt.scratch / name))
            (folder := self._attempt.folder.path / "profiles").mkdir(exist_ok=True)
            draft.rename(folder / name)
