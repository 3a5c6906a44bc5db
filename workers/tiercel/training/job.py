"""A job on one worker. `Job.training_step` is all that happens around a step: metrics, validation and saving."""

import math
import signal
import socket
import threading
import time
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn, cast

import lightning.pytorch as pl
import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from tiercel.checkpoints.format import Mark
from tiercel.checkpoints.interval import seconds_between_saves
from tiercel.checkpoints.manager import AsyncSave
from tiercel.control.attempt import Attempt
from tiercel.control.channel import ControlClient
from tiercel.data.corpus import Corpus
from tiercel.data.sample_hash import data_hash
from tiercel.data.streams import Subset
from tiercel.errors import Diverged, RunFailed
from tiercel.model.griffin import Griffin
from tiercel.model.initialization import initialize_for_loading
from tiercel.optimizers.sharded import ShardedOptimizer
from tiercel.runs.events import EventKind, Record
from tiercel.spec.cuda_graphs import uses_cuda_graphs
from tiercel.spec.data import Skips
from tiercel.spec.job import JobSpec
from tiercel.training import fast_paths
from tiercel.training.batches import StepBatch
from tiercel.training.completions import complete
from tiercel.training.cuda_graphs import CudaGraphs
from tiercel.training.diagnostics import LayerDiagnostics, probed_samples
from tiercel.training.divergence import DivergenceDetector
from tiercel.training.lightning.module import GriffinModule
from tiercel.training.metrics import Throughput, hash_own_samples, peak_memory_bytes, profiled, step_record
from tiercel.training.provenance import describe_attempt
from tiercel.training.spikes import Spike, SpikeDetector
from tiercel.training.spot_check import SpotCheck
from tiercel.training.timing import StepTimer, StragglerDetector, describe_stragglers, step_seconds
from tiercel.training.validation import validate


class Health(pl.Callback):
    """The detectors of spikes, skipped steps and divergence. It is a callback so that checkpoints carry its state."""

    state_key = "Supervisor"  # its name in every checkpoint

    def __init__(self, spec: JobSpec) -> None:
        self.spikes, self.skipped_in_a_row = SpikeDetector(), 0
        self.divergence = DivergenceDetector(spec.model.vocabulary, is_shuffled=spec.data.shuffle)

    def state_dict(self) -> dict[str, Any]:
        detectors = {"spikes": self.spikes.state_dict(), "divergence": self.divergence.state_dict()}
        return {"skipped_in_a_row": self.skipped_in_a_row, **detectors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.skipped_in_a_row = state_dict["skipped_in_a_row"]
        self.spikes.load_state_dict(state_dict["spikes"])
        self.divergence.load_state_dict(state_dict.get("divergence", {}))  # 0.2.0 had none


class _Gathered(NamedTuple):
    """What the ranks tell each other after a step, in one collective."""

    must_stop: bool
    is_time_to_save: bool
    peak_memory_bytes: int
    data_hash: str
    seconds: NDArray[np.float64]  # [ranks, ...]: each one's `StepTimer.take`


class Job(GriffinModule):
    """The LightningModule that trains one attempt of a job, and reports to its driver."""

    def __init__(self, attempt: Attempt, control: ControlClient, corpus: Corpus) -> None:
        spec = corpus.phase.spec
        model = spec.model.model_copy(update={"init_from": attempt.initial_weights})
        super().__init__(model, spec.moe, spec.optimizer, spec.seed)
        self._attempt, self._spec, self._control, self._corpus = attempt, spec, control, corpus
        self._phase_schedule, self._phase, self._health = attempt.spec.phase_schedule, corpus.phase, Health(spec)
        self._last_saved, self._warned_of_divergence = attempt.from_step, False
        self._last_replay: tuple[int, float] | None = None  # the step and the loss of the last `_replay_batch`
        self._milestones = {step for step, _ in self._phase_schedule.milestones()}
        self._boundaries = {*self._phase.ramp_steps, self._phase_schedule.end.step}  # each validates and saves
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    def _initialize(self, griffin: Griffin) -> None:
        if self._attempt.resumes:
            initialize_for_loading(griffin, self.seed)
        else:
            super()._initialize(griffin)

    def configure_callbacks(self) -> list[pl.Callback]:
        return [self._health]

    def on_train_start(self) -> None:
        """Turn the fast paths on, and tell the driver that the checkpoint has loaded."""
        # Lightning has just installed a SIGTERM handler that broadcasts, which could interrupt another collective.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._sigterm_handler)
        model = self.griffin_trainer.model
        model.register_forward_pre_hook(lambda *_: self._control.advance())  # a long step must not look like a stall
        fast_paths.fuse_gradient_accumulation(self.griffin_trainer)
        if self._spec.train.compile is True:
            fast_paths.compile_layers(model)
        self._graphs = CudaGraphs(self.griffin_trainer) if uses_cuda_graphs(self._spec) else None
        self._spot_check = SpotCheck(self.griffin_trainer, self._corpus.train, self.global_step + 1)
        if self.trainer.is_global_zero:
            self._control.send("loaded")
        self._record("provenance", **describe_attempt(self._attempt, self.device))
        self._start_clocks()

    def _start_clocks(self) -> None:
        groups = self._strategy.groups
        nodes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(nodes, socket.gethostname())
        is_model_parallel = groups.data.size() < len(nodes) or groups.expert.size() > 1
        times_a_matmul = self.device.type == "cuda" and is_model_parallel
        self._stragglers = StragglerDetector(nodes, 1 if times_a_matmul else groups.pipeline.size())
        self._timer = StepTimer(self.device, times_a_matmul=times_a_matmul)
        self._throughput = Throughput(self._spec, self.device)
        self._saved_at = time.monotonic()

    def training_step(self, batch: StepBatch) -> None:
        """Train one step and record its metrics. Then check the loss, and validate, save or stop if that is due."""
        step, train = self.global_step + 1, self._spec.train
        self._timer.end_loading()

        has_other_data = step == self._corpus.train.mix.first_step
        if has_other_data and (open_spike := self._health.spikes.start_afresh()):
            self._report_spike(open_spike, may_roll_back=False)
        record = self._step(step, batch)

        gathered = self._gather_from_ranks(batch)
        record["data_hash"] = gathered.data_hash
        record |= self._throughput.of_step(batch, self._timer.training_seconds())
        record["time"] = time.time()  # goodput needs the step to end where its throughput was measured
        record["peak_memory_bytes"] = gathered.peak_memory_bytes
        record |= self._compare_workers(step, gathered.seconds)
        if train.val_every and (step in self._boundaries or step % train.val_every == 0):
            with self._timer.timing("validation"):
                record |= self._validate()
        self._record("metrics", **record)
        self._control.advance(stepped=True)

        self._strategy.checkpoints.check()
        self._count_skips(record)
        spike = self._health.spikes.observe(step, record["loss"], is_last=step == self._phase_schedule.end.step)
        rolls_back = spike is not None and self._report_spike(spike)
        if not rolls_back:
            self._check_divergence(step, record["loss"], has_other_data=has_other_data)

        stops = gathered.must_stop or step == self._attempt.stop_at
        is_planned = stops or self._has_planned_save(step)
        saves = (is_planned or gathered.is_time_to_save) and not rolls_back
        if train.spot_check_every and (saves or step % train.spot_check_every == 0):
            with self._timer.timing("validation"):
                self._check_devices(step, batch)
        if saves:
            with self._timer.timing("saving"):
                self._save(step, record, is_planned=is_planned)
        self.trainer.should_stop = stops or rolls_back
        self._timer.begin_loading()

    def _step(self, step: int, batch: StepBatch) -> Record:
        """Update the weights, and begin the step's record. A diagnostic step adds the per-layer statistics."""
        every, diagnostics = self._spec.train.diagnostics_every, None
        with ExitStack() as stack:
            if every and step % every == 0:
                diagnostics = LayerDiagnostics(self._spec.model.num_layers, self.device)
                with self._timer.timing("validation"):
                    self.evaluate(probed_samples(self._corpus.train, batch), probe=diagnostics.probe).finish().item()
                stack.enter_context(diagnostics.watching(cast(ShardedOptimizer, self.griffin_trainer.optimizer)))
            stack.enter_context(self._timer.stepping())
            if self._graphs and step > 1:  # in step 1 most gradients may be 0, too weak a check of the capture
                self._graphs.prepare(batch)
            with profiled(self._attempt, step):
                result = self.take_step(batch, self._phase_schedule.learning_rate(step))
            record = step_record(step, self._attempt.number, batch.step, result, self._phase)
        if result.routing:
            self._record("routing", step=step, **result.routing.for_advisor())
        if diagnostics:
            record["layers"] = diagnostics.finish(result.update.loss_scale)
        return record

    def _validate(self) -> Record:
        """Score the held-out sets and the tasks, and continue the prompts."""
        inputs, train = self._attempt.validation_inputs, self._spec.train
        record = validate(self.evaluate, self.device, self._spec.data, inputs)
        if inputs.prompts:
            record["sample_prompts"] = list(train.sample_prompts)
            record["samples"] = complete(self.griffin_trainer, inputs.prompts, train.sample_tokens)
        return record

    def _compare_workers(self, step: int, seconds: NDArray[np.float64]) -> Record:
        """Say where the step's time went and which worker is the slowest, and warn of stragglers."""
        slowest, stragglers = self._stragglers.observe(seconds[:, -1], time.monotonic())
        if stragglers:
            message, workers = describe_stragglers(stragglers, step), [each._asdict() for each in stragglers]
            self._record("warning", step=step, message=message, stragglers=workers, by_worker=True)
        return {"step_seconds": step_seconds(seconds), "slowest_worker": slowest._asdict()}

    def on_train_end(self) -> None:
        self._strategy.checkpoints.wait()

    def _record(self, kind: EventKind, **data: Any) -> None:
        """Send an event to the driver's log. Only rank 0's is sent."""
        if self.trainer.is_global_zero:
            self._control.record(kind, **data)

    def _gather_from_ranks(self, batch: StepBatch) -> _Gathered:
        """Gather each rank's requests to stop and to save, its peak memory, its part of `data_hash` and its times."""
        interval = seconds_between_saves(self._spec.train.checkpoint_every_s, self._strategy.checkpoints.last_cost)
        is_late = time.monotonic() - self._saved_at >= interval
        own_hash = hash_own_samples(batch, self._strategy.groups) % 2**64 - 2**63  # as an int64
        values = [self._control.must_stop, is_late, peak_memory_bytes(self.device), own_hash]
        values += [int(1e9 * seconds) for seconds in self._timer.take()]
        own = torch.tensor(values, dtype=torch.int64, device=self.device)
        gathered = own.new_empty(dist.get_world_size() * len(own))
        dist.all_gather_into_tensor(gathered, own)
        stops, late, memory, hashes, *nanoseconds = gathered.view(-1, len(own)).T.tolist()
        step_hash = data_hash(each + 2**63 for each in hashes)
        return _Gathered(any(stops), all(late), max(memory), step_hash, np.array(nanoseconds).T / 1e9)

    # ----- Checkpoints

    def _is_keep_every_step(self, step: int) -> bool:
        keep_every = self._spec.train.keep_every
        return keep_every is not None and step % keep_every == 0

    def _has_planned_save(self, step: int) -> bool:
        """Tell whether the spec asks for a checkpoint at this step. Timed saves do not count."""
        is_regular = step % self._spec.train.checkpoint_every == 0
        return is_regular or self._is_keep_every_step(step) or step in self._boundaries or step in self._milestones

    def _save(self, step: int, record: Record, *, is_planned: bool) -> None:
        """Start a background save. The driver commits it once every rank has reported its part."""
        mark: Mark | None = None if is_planned else "timed"
        if self._is_keep_every_step(step):
            mark = "keep_every"
        if math.isfinite(record.get("val_loss", math.nan)):
            self._record("assessed", step=step, val_loss=record["val_loss"], val_set=record.get("val_set"))
        self._saved_at, self._last_saved = time.monotonic(), step
        in_spike, control = self._health.spikes.is_in_spike, self._control
        report = {
            "step": step,
            "rank": self.global_rank,
            "mark": mark,
            "keeps_all": in_spike,  # the checkpoint before a spike must outlast those made during it
            "may_be_left": in_spike and self._attempt.rolls_back_after is not None,  # a rollback may abandon it
        }
        request = AsyncSave(self._attempt.number, lambda part: control.send("saved", **report, part=part))
        folder = str(self._attempt.folder.checkpoint_folder(step))
        self.trainer.save_checkpoint(folder, weights_only=False, storage_options=request)
        self._control.advance()

    # ----- Faulty devices, skipped steps, divergence and spikes

    def _fail(self, failure: RunFailed) -> NoReturn:
        """Raise a failure that every rank has found, once any background save has been written."""
        self._strategy.checkpoints.wait()
        self._strategy.barrier()  # rank 0 must send its record before another rank's exit ends the attempt
        raise failure

    def _check_devices(self, step: int, batch: StepBatch) -> None:
        if failure := self._spot_check.run(step, batch):
            self._fail(failure)

    def _count_skips(self, record: Record) -> None:
        """Fail after `train.max_skipped_steps` skips in a row, or if a run ends in a streak that covers most of it."""
        step, limit = record["step"], self._spec.train.max_skipped_steps
        skipped = self._health.skipped_in_a_row + 1 if record["skipped"] else 0
        self._health.skipped_in_a_row = skipped
        ends_mostly_skipped = step == self._phase_schedule.end.step and 2 * skipped > step
        if skipped >= limit or ends_mostly_skipped:
            scale = f"; the loss scale was {record['loss_scale']:g}" if "loss_scale" in record else ""
            self._fail(
                Diverged(
                    f"gradients were not finite in {skipped} steps in a row, up to step {step} "
                    f"(train.max_skipped_steps); lower optimizer.lr, or check the data{scale}"
                )
            )

    def _check_divergence(self, step: int, loss: float, *, has_other_data: bool) -> None:
        """Stop a run that has diverged, and tell the driver of each checkpoint that proves healthy."""
        detector, ends_run = self._health.divergence, step == self._phase_schedule.end.step
        if step == self._phase.first_step:
            detector.begin_phase(loss, has_other_data=has_other_data)
        ends_phase = step == self._phase.last_step
        found = detector.observe(step, loss, self._replay_batch, ends_phase=ends_phase, ends_run=ends_run)
        follows_a_save = step > 1 and self._last_saved == step - 1  # so the loss is that of the saved weights
        if follows_a_save and detector.is_healthy(loss):
            self._record("assessed", step=step - 1, healthy=True)
        if not found:
            if ends_run:
                self._record("assessed", step=step, healthy=True)
            return
        if self._health.spikes.is_in_spike and self._may_roll_back(found.from_step):
            return  # the spike is about to be rolled back
        if self._spec.train.on_divergence == "stop":
            self._fail(Diverged(found.describe(step)))
        if not self._warned_of_divergence:
            self._warned_of_divergence = True
            message = f"{found.describe(step)}. Training continues, because train.on_divergence is continue."
            self._record("warning", step=step, message=message, by_worker=True)

    def _replay_batch(self, step: int) -> float | None:
        """Evaluate the current weights on an earlier step's batch. Give None if that step had another data mix."""
        if step < self._corpus.train.mix.first_step:
            return None
        if self._warned_of_divergence and self._last_replay and self._last_replay[0] == step:
            return self._last_replay[1]  # a diverged run that continues would otherwise replay in every step
        samples = Subset(self._corpus.train, self._phase_schedule.samples_of(step))
        loss = self.evaluate(samples).finish().item()
        self._last_replay = step, loss
        return loss

    def _may_roll_back(self, from_step: int) -> bool:
        return self._attempt.rolls_back_after is not None and from_step > self._attempt.rolls_back_after

    def _report_spike(self, spike: Spike, *, may_roll_back: bool = True) -> bool:
        """Record a spike, and tell whether the run rolls back. The driver reads the event, and does the rest."""
        skips = Skips(self._spec.data.skip_samples)
        rolls_back = may_roll_back and self._may_roll_back(spike.from_step)
        if rolls_back:
            self._strategy.checkpoints.wait()
        first, end = (self._phase_schedule.after(step).samples for step in (spike.from_step - 1, spike.to_step))
        samples = [skips.position(first), skips.position(end - 1) + 1]
        self._record("spike", step=self.global_step, **spike._asdict(), samples=samples, rollback=rolls_back)
        return rolls_back
