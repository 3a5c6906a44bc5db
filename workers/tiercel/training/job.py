"""A job on one worker. `training_step` is everything that happens in and around a step."""

import math
import signal
import threading
import time
from typing import Any, NoReturn

import lightning.pytorch as pl
import torch
import torch.distributed as dist

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Link
from tiercel.data.corpus import Corpus
from tiercel.data.streams import Subset
from tiercel.model.griffin import Griffin
from tiercel.model.initialization import initialize_for_loading
from tiercel.runs.checkpoints import Mark
from tiercel.runs.events import EventKind, Record
from tiercel.runs.failures import Diverged, RunFailed
from tiercel.spec.data import Skips
from tiercel.training.batches import StepBatch, as_loader
from tiercel.training.hashing import StepHasher
from tiercel.training.health import Health
from tiercel.training.module import GriffinModule
from tiercel.training.profiling import profiled
from tiercel.training.recording import Stopwatch, peak_memory_bytes, step_record
from tiercel.training.saving import BackgroundSaver
from tiercel.training.spikes import Spike
from tiercel.training.validation import validate


class Job(GriffinModule):
    def __init__(self, attempt: Attempt, link: Link, corpus: Corpus) -> None:
        spec = corpus.phase.spec
        model = spec.model.model_copy(update={"init_from": attempt.initial_weights})
        # The token-drop callback gives the experts their capacity.
        moe = spec.moe and spec.moe.model_copy(update={"capacity_factor": None, "pad_to_capacity": None})
        super().__init__(model, moe, spec.optimizer, spec.seed)
        self._attempt, self._spec, self._link, self._corpus = attempt, spec, link, corpus
        self._course, self._phase, self._health = attempt.spec.course, corpus.phase, Health(spec)
        self._last_saved, self._has_warned = attempt.from_step, False
        self._replayed: tuple[int, float] | None = None
        self._milestones = {step for step, _ in self._course.milestones()}
        self._turns = {*self._phase.ramp_steps, self._course.end.step}  # which validate and save
        self._saver, self._hasher = BackgroundSaver(attempt, link), StepHasher()
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    def _initialize(self, griffin: Griffin) -> None:
        if self._attempt.resumes:
            initialize_for_loading(griffin, self.seed)
        else:
            super()._initialize(griffin)

    def configure_callbacks(self) -> list[pl.Callback]:
        return [self._health]

    def on_train_start(self) -> None:
        # Lightning has just put in a handler that broadcasts from inside the signal, mid-collective.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)
        griffin = self._strategy.replica.griffin
        griffin.register_forward_pre_hook(lambda *_: self._link.advance())
        self.speed_up(compile_layers=self._spec.train.compile is True)
        self._hasher.start(self._strategy.groups, self._attempt.peer_timeout)
        self._stopwatch, self._saved_at = Stopwatch(self._spec, self.device), time.monotonic()
        if self.trainer.is_global_zero:
            self._link.send("loaded")

    def training_step(self, batch: StepBatch) -> None:
        step, train = self.global_step + 1, self._spec.train

        has_other_data = step == self._corpus.train.mix.first_step
        if has_other_data and (cut_short := self._health.spikes.start_afresh()):
            self._report(cut_short, may_roll_back=False)
        with profiled(self._attempt, step):
            self._hasher.begin(batch)
            result = self.take_step(batch)
        is_late = time.monotonic() - self._saved_at >= (train.checkpoint_every_s or math.inf)
        agreed = self._maximum_over_ranks(self._link.must_stop, is_late, peak_memory_bytes(self.device))
        must_stop, is_time_to_save, peak_memory = agreed
        record = step_record(step, self._attempt.number, batch.step, result, self._phase)
        record |= {"data_hash": self._hasher.result(), **self._stopwatch.read(batch), "peak_memory_bytes": peak_memory}
        if result.routing:
            self._record("routing", step=step, **result.routing.for_advisor())

        if train.val_every and (step in self._turns or step % train.val_every == 0):
            record |= validate(self, self._spec.data, self._attempt.validation_inputs)
        self._record("metrics", **record)
        self._link.advance(stepped=True)

        self._saver.check()
        self._count_skips(record)
        spike = self._health.spikes.observe(step, record["loss"], is_last=step == self._course.end.step)
        rolls_back = spike is not None and self._report(spike)
        if not rolls_back:
            self._check_divergence(step, record["loss"], has_other_data=has_other_data)

        stops = bool(must_stop) or step == self._attempt.stop_at
        is_for_good = bool(train.keep_every and step % train.keep_every == 0)
        is_due = stops or step in self._turns or step in self._milestones or step % train.checkpoint_every == 0
        if not rolls_back and (is_for_good or is_due or is_time_to_save):
            self._save(step, "keep_every" if is_for_good else None if is_due else "timed", record)
        self.trainer.should_stop = stops or rolls_back
        self._stopwatch.restart()

    def on_train_end(self) -> None:
        self._saver.wait()

    def close(self) -> None:
        self._hasher.close()

    def _learning_rate(self, step: int) -> float:
        return self._course.learning_rate(step)

    def _record(self, kind: EventKind, **data: Any) -> None:
        if self.trainer.is_global_zero:
            self._link.record(kind, **data)

    def _maximum_over_ranks(self, *values: int) -> list[int]:
        tensor = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def _fail(self, failure: RunFailed) -> NoReturn:
        self._saver.wait()
        self._strategy.barrier()  # the record is sent before any rank's failure ends the rest
        raise failure

    def _count_skips(self, record: Record) -> None:
        """Fail after too many skipped steps in a row, and a short run if they are most of it."""
        step, limit = record["step"], self._spec.train.max_skipped_steps
        skipped = self._health.skipped_in_a_row = self._health.skipped_in_a_row + 1 if record["skipped"] else 0
        if skipped >= limit or (step == self._course.end.step and 2 * skipped > step):
            scale = f"; the loss scale was {record['loss_scale']:g}" if "loss_scale" in record else ""
            self._fail(
                Diverged(
                    f"gradients were not finite in {skipped} steps in a row, up to step {step} "
                    f"(train.max_skipped_steps); lower optimizer.lr, or check the data{scale}"
                )
            )

    def _check_divergence(self, step: int, loss: float, *, has_other_data: bool) -> None:
        """Stop a run that has diverged, and tell the driver of each checkpoint that proves healthy."""
        detector, ends_run = self._health.divergence, step == self._course.end.step
        if step == self._phase.first_step:
            detector.begin_phase(loss, has_other_data=has_other_data)
        found = detector.observe(step, loss, self._replay, ends_phase=step == self._phase.last_step, ends_run=ends_run)
        if self._last_saved == step - 1 > 0 and detector.is_healthy(loss):  # this step's loss is that checkpoint's
            self._record("assessed", step=step - 1, healthy=True)
        if not found:
            if ends_run:
                self._record("assessed", step=step, healthy=True)
            return
        if self._health.spikes.is_in_spike and self._may_roll_back(found.from_step):
            return  # the spike is about to be rolled back
        if self._spec.train.on_divergence == "stop":
            self._fail(Diverged(found.describe(step)))
        if not self._has_warned:
            self._has_warned = True
            message = f"{found.describe(step)}. It goes on, as train.on_divergence says."
            self._record("warning", step=step, message=message, by_worker=True)

    def _replay(self, step: int) -> float | None:
        """Give the present loss on an earlier step's batch, unless an earlier phase drew that from other data."""
        if step < self._corpus.train.mix.first_step:
            return None
        if (known := self._replayed) and known[0] == step and self._has_warned:
            return known[1]  # a run that goes on although it has diverged would ask in every step
        samples = Subset(self._corpus.train, self._course.samples_of(step))
        self._replayed = step, self.evaluate(as_loader(samples)).finish().item()
        return self._replayed[1]

    def _may_roll_back(self, from_step: int) -> bool:
        return self._attempt.rolls_back_after is not None and from_step > self._attempt.rolls_back_after

    def _report(self, spike: Spike, *, may_roll_back: bool = True) -> bool:
        """Gives whether the run goes back. The driver reads the event, and does the rest."""
        skips = Skips(self._spec.data.skip_samples)
        if rolls_back := may_roll_back and self._may_roll_back(spike.from_step):
            self._saver.wait()
        first, end = (self._course.after(step).samples for step in (spike.from_step - 1, spike.to_step))
        samples = [skips.position(first), skips.position(end - 1) + 1]
        self._record("spike", step=self.global_step, **spike._asdict(), samples=samples, rollback=rolls_back)
        return rolls_back

    def _save(self, step: int, mark: Mark | None, record: Record) -> None:
        if math.isfinite(record.get("val_loss", math.nan)):
            self._record("assessed", step=step, val_loss=record["val_loss"], val_set=record.get("val_set"))
        self._saver.mark, self._saved_at, self._last_saved = mark, time.monotonic(), step
        # The checkpoint before a spike must outlast those made during it.
        self._saver.keeps_all = self._health.spikes.is_in_spike
        self._saver.may_be_left = self._saver.keeps_all and self._attempt.rolls_back_after is not None
        folder = str(self._attempt.folder.checkpoint_folder(step))
        self.trainer.save_checkpoint(folder, weights_only=False, storage_options=self._saver)
        self._link.advance()
