"""A driver's attempts, one after another until the job ends or stops."""

import shlex
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from tiercel.control.attempt import Attempt
from tiercel.control.channel import Hub
from tiercel.control.stalls import StallDetector
from tiercel.data.cache import cache_folder
from tiercel.data.preparation import reopened, stored_tokenizer
from tiercel.data.settings import NO_SETTINGS
from tiercel.data.validation import ValidationInputs, validation_inputs
from tiercel.launch.recorder import Recorder
from tiercel.launch.watchdog import Oversight, Watchdog
from tiercel.resolving.pretrained import model_folder
from tiercel.runs.checkpoints import Checkpoint
from tiercel.runs.drivers import Handover
from tiercel.runs.events import EventKind, Outcome, Record, Summary, failures_after
from tiercel.runs.failures import Damaged, Diverged, RunFailed, WorkersEvicted, WorkersLost, as_failure
from tiercel.runs.folder import RunFolder, identity
from tiercel.runs.manifest import Manifest
from tiercel.runs.retention import Damage, last_healthy, newest_usable, remove_unfinished
from tiercel.runs.writer import EventWriter
from tiercel.spec.errors import InputError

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
        self, manifest: Manifest, resumption: Resumption, events: EventWriter, oversight: Oversight, handover: Handover
    ) -> None:
        self._manifest, self._resumption, self._events, self._oversight = manifest, resumption, events, oversight
        self._folder, self._first, self._failures = resumption.folder, handover.attempt, handover.failures
        self._job_id = handover.job_id
        self._eviction_pause_s = _FIRST_EVICTION_PAUSE_S
        self._reported: set[tuple[int, int]] = set()  # damaged checkpoints
        self._yardsticks = lru_cache(maxsize=1)(self._yardsticks_of)
        events.listeners.append(self._count)

    def _count(self, kind: EventKind, data: Record) -> None:
        self._failures = failures_after(self._failures, kind, data)
        if kind == "checkpoint":
            self._eviction_pause_s = _FIRST_EVICTION_PAUSE_S

    def _yardsticks_of(self, phase: int) -> ValidationInputs:
        return validation_inputs(self._manifest, self._folder, self._manifest.spec.course.phases[phase])

    def until_the_end(self) -> Result:
        stopping, resumption = self._oversight.stopping, self._resumption
        while not (done := resumption.find(summary := self._events.flush())):
            if stopping.is_set():
                return Result("stopped", resumption.step, resumption.total_steps, by_signal=True)
            outcome, reason, step = self._conclude(*self._attempt(summary))
            if outcome not in ("next_phase", "rolled_back"):
                self._oversight.launcher.release_workers()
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
        return done

    def _conclude(self, outcome: Outcome, reason: str | None) -> tuple[Outcome, str | None, int]:
        """What follows from how the workers ended, and from what they left."""
        events, can_restart = self._events, self._oversight.launcher.can_restart
        try:
            remove_unfinished(self._folder, events.attempt)
            summary, unusable = events.flush(), self._resumption.passed_over
            saved = [save.step for save in self._folder.checkpoints() if identity(save, summary) not in unusable]
            spike, step = summary.spike, max(saved, default=0)
        except OSError:
            if outcome == "failed":  # a full disk must not hide the reason
                raise RunFailed(reason) from None
            raise
        if outcome == "lost" and not can_restart:
            outcome = "failed"
        if outcome in ("failed", "damaged"):
            pass
        elif spike and spike["attempt"] == events.attempt:
            outcome, reason = "rolled_back", f"the loss spiked at step {spike['from_step']}"
        elif step == self._resumption.total_steps:
            outcome, reason = "succeeded", None
        elif outcome == "lost" and self._failures >= self._manifest.spec.train.max_restarts:
            outcome = "failed"
            reason = f"{reason}; that is failure {self._failures + 1} with no new checkpoint (train.max_restarts)"
        elif outcome == "resized" and (self._oversight.stopping.is_set() or step == self._resumption.stop_at):
            outcome, reason = "stopped", None
        elif outcome == "stopped" and self._goes_on_after(step):
            outcome, reason = "next_phase", f"phase {self._manifest.spec.course.at(step + 1).label} begins"
        events.append("end", step=step, outcome=outcome, reason=reason, time=time.time())
        with suppress(OSError):
            events.flush()
        return outcome, reason, step

    def _goes_on_after(self, step: int) -> bool:
        """Whether the workers left only because their phase was over."""
        is_asked = self._oversight.stopping.is_set() or step == self._resumption.stop_at
        return not is_asked and step == self._manifest.spec.course.at(self._resumption.step + 1).last_step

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

    def _attempt(self, summary: Summary) -> tuple[Outcome, str | None]:
        if summary.spike:
            self._skip_spike(summary.spike)
        manifest, resumption = self._manifest, self._resumption
        spec, origin, rollbacks = manifest.spec, manifest.origin, manifest.rollbacks
        phase, data = spec.course.at(resumption.step + 1), manifest.data
        if not all(source.opened for sources in data.values() for source in sources):  # a rewind may need a past one
            data = reopened(spec, data, stored_tokenizer(self._folder), manifest.settings or NO_SETTINGS, phase)
        launcher, train = self._oversight.launcher, spec.train
        may_roll_back = train.on_spike == "rollback" and len(rollbacks) < train.max_rollbacks
        name = None if resumption.checkpoint else spec.model.init_from
        weights = name and str(model_folder(name, cache_folder() / "hub"))
        measures = self._yardsticks(phase.place)
        workers = launcher.choose_count(spec, launcher.kept_workers, self._oversight.worker_limit())
        pulse = StallDetector(workers, train.stall_timeout_s)
        recorder = Recorder(spec, self._folder, self._events, pulse, self._begin(summary, pulse.workers))
        error = None
        with recorder, Hub(launcher.host, pulse, recorder.hear) as hub:
            attempt = Attempt(
                spec,
                data,
                RunFolder(self._folder.place),
                self._events.attempt,
                pulse.workers,
                hub.address,
                resumes=resumption.checkpoint,
                stop_at=resumption.stop_at,
                rolls_back_after=(origin.step if origin else 0) if may_roll_back else None,
                initial_weights=weights,
                validation_inputs=measures,
            )
            try:
                with Watchdog(attempt, hub, recorder, self._oversight) as watchdog:
                    launcher.run(attempt, hub.all_finished)
            except KeyboardInterrupt:
                return "failed", "interrupted before saving"
            except Exception as raised:
                error = None if watchdog.has_aborted else as_failure(raised)
        return self._outcome(watchdog.failure or recorder.failure or error, watchdog, summary)

    def _way_back(self) -> str:
        """Say how to go on after a divergence."""
        spec, step = self._manifest.spec, last_healthy(self._folder.checkpoints(), self._events.flush())
        if step is None:
            return "There is no healthy checkpoint, so start a new run with a lower optimizer.lr or a longer warm-up"
        # A warm-up had done no harm yet at that step, however high the peak that it was heading for.
        course, healthy, following = spec.course, spec.course.at(step), spec.course.at(step + 1)
        is_warming_up = step < course.corner_steps(healthy)[0]
        rate = course.learning_rate(step) if is_warming_up else healthy.spec.optimizer.lr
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

    def _outcome(self, failure: RunFailed | None, watchdog: Watchdog, summary: Summary) -> tuple[Outcome, str | None]:
        if isinstance(failure, Damaged):
            self._resumption.distrust(summary, failure.reason)
            return "damaged", f"the checkpoint of step {self._resumption.step} is damaged"
        if isinstance(failure, WorkersLost) and watchdog.drain and not watchdog.failure:
            # A spot node's notice may be shorter than a step and a save. That is no failure of the job's.
            return "resized", f"{watchdog.drain}, and went before the job had saved"
        if isinstance(failure, Diverged):
            return "failed", f"{failure}. {self._way_back()}"
        if isinstance(failure, WorkersEvicted):
            return "evicted", str(failure)
        if failure:
            return "lost" if isinstance(failure, WorkersLost) else "failed", str(failure)
        reason = watchdog.drain or watchdog.resize
        return ("resized", reason) if reason else ("stopped", watchdog.stop)
