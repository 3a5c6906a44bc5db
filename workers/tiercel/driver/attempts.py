"""A driver's attempts, one after another until the job ends or stops."""

import shlex
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tiercel.checkpoints.format import Checkpoint
from tiercel.control.attempt import Attempt
from tiercel.control.channel import ControlServer
from tiercel.control.stalls import StallDetector
from tiercel.data.cache import cache_folder
from tiercel.data.preparation import reopened, stored_tokenizer
from tiercel.data.settings import NO_SETTINGS
from tiercel.data.validation import ValidationInputs, validation_inputs
from tiercel.driver.recorder import Recorder
from tiercel.driver.restart_policy import Budget, Decision, Ending, decide, failures_after
from tiercel.driver.watchdog import DriverContext, Watchdog
from tiercel.errors import Damaged, Diverged, InputError, RunFailed, WorkersLost, as_failure
from tiercel.resolving.pretrained import model_folder
from tiercel.runs.drivers import ResumeState
from tiercel.runs.events import EventKind, Outcome, Record, Summary
from tiercel.runs.folder import RunFolder, identity
from tiercel.runs.manifest import Manifest
from tiercel.runs.retention import Damage, last_healthy, newest_usable, remove_unfinished
from tiercel.runs.writer import EventWriter

# Before evicted workers start again, so that whoever took their node's memory can end first.
_FIRST_EVICTION_PAUSE_S, _LONGEST_EVICTION_PAUSE_S = 5, 300


class Result(NamedTuple):
    outcome: Outcome
    step: int  # of the newest checkpoint
    total_steps: int
    by_signal: bool = False
    reason: str | None = None


class Resumption:
    """Where a run goes on from."""

    def __init__(self, folder: RunFolder, total_steps: int, stop_at: int | None) -> None:
        self.folder, self.total_steps, self.stop_at = folder, total_steps, stop_at
        self.checkpoint: Checkpoint | None = None
        self.passed_over: Damage = {}
        self._known: Damage = {}

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def find(self, summary: Summary) -> Result | None:
        """Gives the result, if there is nothing left to do."""
        self.checkpoint, self.passed_over = newest_usable(self.folder, summary, self._known)
        if self.step == self.total_steps:
            return Result("succeeded", self.step, self.total_steps)
        if self.stop_at is not None and self.stop_at < self.step:
            raise InputError(f"--stop-at {self.stop_at}: the run is already at step {self.step}; name a later step")
        return Result("stopped", self.step, self.total_steps) if self.stop_at == self.step else None

    def distrust(self, summary: Summary, reason: str) -> None:
        if self.checkpoint:
            self._known[identity(self.checkpoint, summary)] = reason

    def is_over_already(self) -> Result | None:
        """No worker would then load the checkpoint, so it is read through here."""
        summary = self.folder.events.summary()
        if (done := self.find(summary)) and self.checkpoint:
            try:
                self.checkpoint.verify()
            except Damaged as error:
                self.distrust(summary, error.reason)
                return None
        return done


class Attempts:
    def __init__(
        self,
        manifest: Manifest,
        resumption: Resumption,
        events: EventWriter,
        driver_context: DriverContext,
        resume_state: ResumeState,
    ) -> None:
        self._manifest, self._resumption, self._events, self._context = manifest, resumption, events, driver_context
        self._folder, self._first, self._failures = resumption.folder, resume_state.attempt, resume_state.failures
        self._job_id = resume_state.job_id
        self._eviction_pause_s = _FIRST_EVICTION_PAUSE_S
        self._reported: set[tuple[int, int]] = set()  # damaged checkpoints
        self._validation_inputs = lru_cache(maxsize=1)(self._load_validation_inputs)
        events.listeners.append(self._count)

    def _count(self, kind: EventKind, data: Record) -> None:
        self._failures = failures_after(self._failures, kind, data)
        if kind == "checkpoint":
            self._eviction_pause_s = _FIRST_EVICTION_PAUSE_S

    def _load_validation_inputs(self, phase: int) -> ValidationInputs:
        return validation_inputs(self._manifest, self._folder, self._manifest.spec.phase_schedule.phases[phase])

    def until_the_end(self) -> Result:
        """Run attempts, each from the newest usable checkpoint, until the job has ended or stopped."""
        stopping, resumption = self._context.stopping, self._resumption
        while True:
            summary = self._events.flush()
            if done := resumption.find(summary):
                return done
            if stopping.is_set():
                return Result("stopped", resumption.step, resumption.total_steps, by_signal=True)
            (outcome, reason), step = self._conclude(self._attempt(summary))
            if outcome not in ("next_phase", "rolled_back"):
                self._context.launcher.release_workers()
            if outcome == "failed":
                raise RunFailed(reason)
            if outcome in ("lost", "evicted") and stopping.is_set():
                raise WorkersLost(reason)
            if outcome == "evicted":
                stopping.wait(self._eviction_pause_s)
                self._eviction_pause_s = min(2 * self._eviction_pause_s, _LONGEST_EVICTION_PAUSE_S)
            if outcome in ("succeeded", "stopped"):
                by_signal = outcome == "stopped" and step != resumption.stop_at
                return Result(outcome, step, resumption.total_steps, by_signal, reason)

    def _conclude(self, ending: Ending) -> tuple[Decision, int]:
        """Look at what the workers left, have the restart policy decide, and record that. Give the saved step too."""
        events, resumption, spec = self._events, self._resumption, self._manifest.spec
        budget = Budget(
            resumption.total_steps, spec.train.max_restarts, self._failures, self._context.launcher.can_restart
        )
        try:
            remove_unfinished(self._folder, events.attempt)
            summary = events.flush()
            usable = [
                save for save in self._folder.checkpoints() if identity(save, summary) not in resumption.passed_over
            ]
        except OSError:
            if ending.failure and not isinstance(ending.failure, WorkersLost | Damaged):
                raise RunFailed(str(ending.failure)) from None  # a full disk must not hide the reason
            raise
        step, schedule = max((save.step for save in usable), default=0), spec.phase_schedule
        ending = ending._replace(
            is_stop_requested=self._context.stopping.is_set() or step == resumption.stop_at,
            resumed_step=resumption.step,
            saved_step=step,
        )
        if summary.spike and summary.spike["attempt"] == events.attempt:
            ending = ending._replace(rollback_from=summary.spike["from_step"])
        if step == schedule.at(resumption.step + 1).last_step < resumption.total_steps:
            ending = ending._replace(next_phase=schedule.at(step + 1).label)

        decision = decide(ending, budget)
        events.append("end", step=step, **decision._asdict(), time=time.time())
        with suppress(OSError):
            events.flush()
        return decision, step

    def _skip_spike(self, spike: Record) -> None:
        rollbacks = tuple(dict.fromkeys((*self._manifest.rollbacks, tuple(spike["samples"]))))
        self._manifest = self._manifest._replace(spec=self._manifest.spec.also_skipping(rollbacks), rollbacks=rollbacks)
        self._folder.write_manifest(self._manifest, self._events, self._events.attempt)

    def _begin(self, summary: Summary, workers: int) -> Record | None:
        """Claims the attempt's number. Gives the rewind that is due once its checkpoint has loaded."""
        events, spec, resumption = self._events, self._manifest.spec, self._resumption
        number, accelerator = max(self._first, summary.attempt + 1), spec.workers.accelerator
        for (saved_by, step), reason in resumption.passed_over.items():
            if (saved_by, step) not in self._reported:
                events.append("damaged", step=step, reason=reason, saved_by=saved_by, attempt=number)
        self._reported.update(resumption.passed_over)
        precision = spec.at(resumption.step + 1).precision.describe(on_gpus=accelerator == "gpu")
        described = {"workers": workers, "accelerator": accelerator, "precision": precision}
        events.append("start", step=resumption.step, **described, attempt=number)
        events.flush()
        why = "; ".join(f"checkpoint {step} is damaged: {why}" for (_, step), why in resumption.passed_over.items())
        rewind = {"step": resumption.step, "from_step": summary.reached, "reason": why or None}
        return rewind if summary.reached > resumption.step else None

    def _attempt(self, summary: Summary) -> Ending:
        """Start the workers, and wait until they have finished or failed."""
        if summary.spike:
            self._skip_spike(summary.spike)
        manifest, resumption = self._manifest, self._resumption
        spec, origin, rollbacks = manifest.spec, manifest.origin, manifest.rollbacks
        phase, data = spec.phase_schedule.at(resumption.step + 1), manifest.data
        if not all(source.opened for sources in data.values() for source in sources):  # a rewind may need a past one
            data = reopened(spec, data, stored_tokenizer(self._folder), manifest.settings or NO_SETTINGS, phase)
        launcher, train = self._context.launcher, spec.train
        may_roll_back = train.on_spike == "rollback" and len(rollbacks) < train.max_rollbacks
        name = None if resumption.checkpoint else spec.model.init_from
        weights = name and str(model_folder(name, cache_folder() / "hub"))
        measures = self._validation_inputs(phase.place)
        workers = launcher.choose_count(spec, launcher.kept_workers, self._context.worker_limit())
        stall_detector = StallDetector(workers, train.stall_timeout_s)
        recorder = Recorder(
            spec, self._folder, self._events, stall_detector, self._begin(summary, stall_detector.workers)
        )
        error = None
        with recorder, ControlServer(launcher.host, stall_detector, recorder.hear) as server:
            attempt = Attempt(
                spec,
                data,
                RunFolder(self._folder.place),
                self._events.attempt,
                stall_detector.workers,
                server.address,
                resumes=resumption.checkpoint,
                stop_at=resumption.stop_at,
                rolls_back_after=(origin.step if origin else 0) if may_roll_back else None,
                initial_weights=weights,
                validation_inputs=measures,
            )
            try:
                with Watchdog(attempt, server, recorder, self._context) as watchdog:
                    launcher.run(attempt, server.all_finished)
            except KeyboardInterrupt:
                return Ending(RunFailed("interrupted before saving"))
            except Exception as raised:
                error = None if watchdog.has_aborted else as_failure(raised)
        failure = watchdog.failure or recorder.failure or error
        if isinstance(failure, Damaged):
            resumption.distrust(summary, failure.reason)
        if isinstance(failure, Diverged):
            failure = Diverged(f"{failure}. {self._way_back()}")
        return Ending(failure, None if watchdog.failure else watchdog.drain, watchdog.resize, watchdog.stop)

    def _way_back(self) -> str:
        """Say how to go on after a divergence."""
        spec, step = self._manifest.spec, last_healthy(self._folder.checkpoints(), self._events.flush())
        if step is None:
            return "There is no healthy checkpoint, so start a new run with a lower optimizer.lr or a longer warm-up"
        # A warm-up had done no harm yet at that step, however high the peak that it was heading for.
        phase_schedule, healthy, following = (
            spec.phase_schedule,
            spec.phase_schedule.at(step),
            spec.phase_schedule.at(step + 1),
        )
        is_warming_up = step < phase_schedule.breakpoint_steps(healthy)[0]
        rate = phase_schedule.learning_rate(step) if is_warming_up else healthy.spec.optimizer.lr
        resets = {"min_lr": "null", "warmup_steps": "0", "warmup_tokens": "null", "warmup_from_step": "0"}
        keys = {"lr": f"{rate / 3:.2g}"} | {k: v for k, v in resets.items() if getattr(following.spec.optimizer, k)}
        if not self._job_id and keys.keys() & following.entry.optimizer.keys():
            cure = f"lower the rate of phase {following.label} in the spec, and go on from it with"
            sets = []
        else:
            cure, sets = "go on from it with", [f"--set optimizer.{key}={value}" for key, value in keys.items()]
        command = f"tiercel train SPEC --run-dir NEW_RUN_DIR --from {shlex.quote(f'{self._folder}@{step}')}"
        if self._job_id:
            command = f"tiercel branch {self._job_id} --step {step}"
        return f"The last healthy checkpoint is that of step {step}; {cure} `{' '.join([command, *sets])}`"
