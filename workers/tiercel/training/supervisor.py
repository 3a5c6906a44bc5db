"""What happens between the steps of a job: record, validate, watch for spikes, save, stop."""

import signal
import threading
from typing import Any, cast

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.runs.events import Record
from tiercel.runs.failures import RunFailed
from tiercel.spec.data import Skips
from tiercel.training.batches import StepBatch
from tiercel.training.hashing import StepHasher
from tiercel.training.module import MegatronGriffinModel
from tiercel.training.recording import Stopwatch, peak_memory_bytes, step_record
from tiercel.training.saving import BackgroundSaver
from tiercel.training.spikes import Spike, SpikeDetector
from tiercel.training.strategy import MegatronStrategy


class Supervisor(pl.Callback):
    """A step is closed after its validation, so its record carries `val_loss` and precedes its checkpoint."""

    def __init__(self, attempt: Attempt, device: torch.device, link: Link) -> None:
        self._link, self._saver = link, BackgroundSaver(attempt, link)
        self._attempt, self._spec = attempt, attempt.spec
        self._device = device
        self._schedule = attempt.spec.batch.batch_schedule()
        self._stopwatch = Stopwatch(attempt.spec, device)
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        self._record: Record = {}
        self._spikes = SpikeDetector()
        self._hasher: StepHasher | None = None
        self._skipped_in_a_row = 0
        self._should_save = self._should_stop = False

    def state_dict(self) -> dict[str, Any]:
        return {"skipped_in_a_row": self._skipped_in_a_row, "spikes": self._spikes.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._skipped_in_a_row = state_dict["skipped_in_a_row"]
        self._spikes.load_state_dict(state_dict["spikes"])

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        # Lightning has just put in a handler that broadcasts from inside the signal, mid-collective.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)
        cast(Any, pl_module).griffin.register_forward_pre_hook(lambda *_: self._link.advance())
        self._hasher = StepHasher(cast(MegatronStrategy, trainer.strategy).groups, self._attempt.peer_timeout)
        if trainer.is_global_zero:
            self._link.send("loaded")
        self._stopwatch.restart()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._saver.wait()

    def close(self) -> None:
        if self._hasher:
            self._hasher.close()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: StepBatch, _: int
    ) -> None:
        cast(StepHasher, self._hasher).begin(batch)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: Any,
        batch: StepBatch,
        batch_idx: int,
    ) -> None:
        step, train, seq_length = trainer.global_step, self._spec.train, self._spec.batch.seq_length
        stop_requested, peak_memory = self._maximum_over_ranks(self._link.must_stop, peak_memory_bytes(self._device))
        self._record = {
            **step_record(step, self._attempt.number, outputs, self._spec),
            "data_hash": cast(StepHasher, self._hasher).result(),
            **self._stopwatch.read(batch.step.size * seq_length),
            "peak_memory_bytes": peak_memory,
        }
        if outputs["routing"] and trainer.is_global_zero:
            counts = outputs["routing"].for_advisor()
            self._link.record("routing", step=step, **counts)
        self._skipped_in_a_row = (
            self._skipped_in_a_row + 1 if outputs["skipped"] and not outputs["scale_could_fall"] else 0
        )

        size_changes = self._schedule.size_at(outputs["consumed_samples"]) != batch.step.size
        is_milestone = size_changes or step == trainer.max_steps
        self._should_stop = bool(stop_requested) or step == self._attempt.stop_at
        self._should_save = is_milestone or self._should_stop or step % train.checkpoint_every == 0
        should_validate = train.val_every and (is_milestone or step % train.val_every == 0)
        # The Trainer offers validation after every step; this takes or declines the offer.
        trainer.limit_val_batches = 1.0 if should_validate else 0
        if not should_validate:
            self._close_step(trainer)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._record["val_loss"] = trainer.callback_metrics["val_loss"].item()
        if routing := cast(MegatronGriffinModel, pl_module).evaluated_routing:
            self._record["moe_expert_load"] = routing.expert_load()
        self._close_step(trainer)

    def _close_step(self, trainer: pl.Trainer) -> None:
        step = trainer.global_step
        if trainer.is_global_zero:
            self._link.record("metrics", **self._record)
        self._link.advance(stepped=True)
        self._saver.check()
        if self._skipped_in_a_row >= self._spec.train.max_skipped_steps:
            self._saver.wait()
            trainer.strategy.barrier()  # the record is sent before any rank's failure ends the rest
            raise RunFailed(
                f"gradients were not finite in {self._skipped_in_a_row} steps in a row, up to step {step} "
                "(train.max_skipped_steps); lower optimizer.lr, or check the data"
                + (f"; the loss scale was {scale:g}" if (scale := self._record.get("loss_scale")) else "")
            )
        if spike := self._spikes.observe(step, self._record["loss"], is_last=step == trainer.max_steps):
            self._report(spike, trainer)
        if self._should_save:
            # The checkpoint before a spike must outlast those made during it.
            self._saver.keeps_all = self._attempt.rolls_back_after is not None and self._spikes.is_in_spike
            folder = str(self._attempt.folder.checkpoint_folder(step))
            trainer.save_checkpoint(folder, weights_only=False, storage_options=self._saver)
            self._link.advance()
        trainer.should_stop = self._should_stop
        self._stopwatch.restart()

    def _report(self, spike: Spike, trainer: pl.Trainer) -> None:
        skips, after = Skips(self._spec.data.skip_samples), self._attempt.rolls_back_after
        rolls_back = after is not None and spike.from_step > after
        first, end = (self._schedule.samples_after(step) for step in (spike.from_step - 1, spike.to_step))
        if rolls_back:  # the driver reads the event, and does the rest
            self._saver.wait()
            self._should_save, self._should_stop = False, True
        if trainer.is_global_zero:
            samples = [skips.position(first), skips.position(end - 1) + 1]
            self._link.record(
                "spike", step=trainer.global_step, **spike._asdict(), samples=samples, rollback=rolls_back
            )

    def _maximum_over_ranks(self, *values: int) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()
