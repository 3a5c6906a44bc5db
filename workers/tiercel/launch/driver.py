"""The life of one `tiercel train`: check the inputs, then launch attempts until the job ends or stops."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from tiercel.data.cache import Progress, cache_folder, no_progress
from tiercel.launch.inputs import gather_inputs
from tiercel.launch.launcher import Launcher
from tiercel.launch.signals import handling_stop_signals, set_on_signal
from tiercel.launch.watchdog import Watchdog
from tiercel.runs.attempt import Attempt, RunFailed, WorkersLost, as_failure
from tiercel.runs.checkpoints import Damage, newest_whole
from tiercel.runs.events import Outcome, Record
from tiercel.runs.folder import Manifest, Origin, RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec
from tiercel.spec.pretrained import local_folder

Watch = Callable[[RunFolder, JobSpec], AbstractContextManager[object]]


class Result(NamedTuple):
    outcome: Outcome
    step: int  # of the newest checkpoint
    total_steps: int
    by_signal: bool = False


class Handover(NamedTuple):
    """What a service knows of a job's earlier drivers, and of the cluster."""

    attempt: int = 1  # the lowest number that is free
    failures: int = 0  # since the last checkpoint
    wait_for_lock_s: float = 0  # the last one may still be saving
    patience_s: float | None = None  # for a place on the cluster; the job waits longer in the service's queue
    has_gpus: bool | None = None  # by which the queue has settled `auto`


def train(
    spec: JobSpec,
    run_dir: Path,
    launcher: AbstractContextManager[Launcher],
    *,
    stop_at: int | None = None,
    origin: Origin | None = None,
    handover: Handover = Handover(),  # noqa: B008 - immutable
    progress: Progress = no_progress,
    watch: Watch = lambda *_: nullcontext(),
) -> Result:
    """Run a job, or resume it from the folder's newest whole checkpoint. `watch` surrounds all attempts."""
    folder = RunFolder(run_dir.absolute())
    inputs = gather_inputs(spec, folder, origin, progress)
    with folder.lock(handover.wait_for_lock_s):
        if origin and not folder.exists():
            inputs.branch_from(origin, folder)
        stored = folder.read_manifest() if folder.exists() else None
        if stored:
            inputs.check_against(stored)
        try:
            run = _Run(folder, stop_at, handover)
            if done := run.nothing_to_do(inputs.spec):
                return done
            with launcher as workers:
                is_open = spec.workers.accelerator == "auto" and not stored
                has_gpus = workers.has_gpus() if is_open and handover.has_gpus is None else bool(handover.has_gpus)
                spec = inputs.spec.resolve(gpus_available=has_gpus, previous=stored.spec if stored else None)
                workers.check(spec)
                with handling_stop_signals(set_on_signal(run.stopping)):
                    inputs.store(spec, folder)
                    with watch(folder, spec):
                        return run.attempt_until_the_end(spec, workers)
        except OSError as error:
            raise as_failure(error) from error


class _Run:
    def __init__(self, folder: RunFolder, stop_at: int | None, handover: Handover) -> None:
        self._folder, self._stop_at, self._patience_s = folder, stop_at, handover.patience_s
        self._number, self._failures = handover.attempt, handover.failures
        self.stopping = threading.Event()
        self._cursor = self._reached = self._step = 0
        self._saved: list[int] = []  # the steps of all checkpoints that the log knows
        self._spike: Record | None = None  # that has asked for a rollback, and not yet got it
        self._damaged: list[Damage] = []
        self._find_checkpoint()

    def _catch_up(self) -> None:
        """With no worker left that may write."""
        self._folder.revoke_attempts()
        for kind, data, cursor in self._folder.events.read(self._cursor):
            self._cursor, self._number = cursor, max(self._number, data["attempt"] + 1)
            if kind == "checkpoint":
                self._saved.append(data["step"])
            elif kind == "spike" and data["rollback"]:
                self._spike, self._saved = data, [step for step in self._saved if step < data["from_step"]]
            elif kind == "start":
                self._spike = None
            if kind in ("metrics", "routing", "rewind"):
                self._reached = data["step"]
        self._folder.events.drop_torn_line()

    def _find_checkpoint(self) -> None:
        self._catch_up()
        if self._spike:
            self._folder.discard_checkpoints(self._spike["from_step"])
        self._step, self._damaged = newest_whole(self._folder, has_saved=bool(self._saved))

    def _with_rollbacks(self) -> Manifest:
        """The run's manifest, in which a spike's samples are skipped from now on."""
        manifest = self._folder.read_manifest()
        if self._spike:
            rollbacks = tuple(dict.fromkeys((*manifest.rollbacks, tuple(self._spike["samples"]))))
            manifest = manifest._replace(spec=manifest.spec.also_skipping(rollbacks), rollbacks=rollbacks)
            self._folder.write_manifest(manifest)
        return manifest

    def nothing_to_do(self, spec: JobSpec) -> Result | None:
        if self._step == spec.total_steps:
            return Result("succeeded", self._step, spec.total_steps)
        if self._stop_at is not None and self._stop_at < self._step:
            raise InputError(f"--stop-at {self._stop_at}: the run is already at step {self._step}; name a later step")
        return Result("stopped", self._step, spec.total_steps) if self._stop_at == self._step else None

    def attempt_until_the_end(self, spec: JobSpec, launcher: Launcher) -> Result:
        while True:
            attempt = self._begin(launcher.choose_count(spec, limit=self._folder.worker_limit()))
            outcome, reason = self._launch(attempt, launcher)
            self._catch_up()
            step = max(self._folder.checkpoint_steps(), default=0)
            self._failures = (0 if step > attempt.from_step else self._failures) + (outcome == "lost")
            if self._spike and outcome != "failed":
                outcome, reason = "rolled_back", f"the loss spiked at step {self._spike['from_step']}"
            elif step == spec.total_steps:
                outcome, reason = "succeeded", None
            elif outcome == "lost" and (self._failures > spec.train.max_restarts or not launcher.can_restart):
                times = f"; that is failure {self._failures} with no new checkpoint (train.max_restarts)"
                outcome, reason = "failed", f"{reason}{times if launcher.can_restart else ''}"
            elif outcome == "resized" and (self.stopping.is_set() or step == self._stop_at):
                outcome, reason = "stopped", None
            with suppress(OSError):  # a full disk must not hide the reason
                self._folder.events.append("end", attempt=attempt.number, step=step, outcome=outcome, reason=reason)
            if outcome == "failed" or (outcome == "lost" and self.stopping.is_set()):
                raise RunFailed(reason)
            if outcome in ("succeeded", "stopped"):
                return Result(outcome, step, spec.total_steps, by_signal=outcome == "stopped" and step != self._stop_at)
            self._find_checkpoint()
            if self.stopping.is_set():
                return Result("stopped", self._step, spec.total_steps, by_signal=True)
            if done := self.nothing_to_do(spec):
                return done

    def _begin(self, workers: int) -> Attempt:
        manifest = self._with_rollbacks()
        spec, train = manifest.spec, manifest.spec.train
        may_roll_back = train.on_spike == "rollback" and len(manifest.rollbacks) < train.max_rollbacks
        name = None if self._step else spec.model.init_from
        weights = name and str(local_folder(name, cache_folder() / "hub"))
        attempt = Attempt(spec, self._folder, self._number, workers, self._step, self._stop_at, may_roll_back, weights)
        attempt.open()
        for step, reason in self._damaged:
            attempt.record("damaged", step=step, reason=reason)
            self._folder.set_aside(step)
        if self._reached > self._step:
            reason = "; ".join(f"checkpoint {step} is damaged: {why}" for step, why in self._damaged)
            attempt.record("rewind", step=self._step, from_step=self._reached, reason=reason or None)
        accelerator = spec.workers.accelerator
        precision = spec.precision.describe(on_gpus=accelerator == "gpu")
        attempt.record("start", step=self._step, workers=workers, accelerator=accelerator, precision=precision)
        return attempt

    def _launch(self, attempt: Attempt, launcher: Launcher) -> tuple[Outcome, str | None]:
        watchdog = Watchdog(attempt, launcher, self.stopping, self._patience_s)
        try:
            with watchdog:
                launcher.run(attempt)
        except KeyboardInterrupt:
            return "failed", "interrupted before saving"
        except Exception as error:
            if watchdog.stall:
                return "lost", watchdog.stall
            if not watchdog.has_aborted:
                if not isinstance(failure := as_failure(error), WorkersLost):
                    return "failed", str(failure)
                if not watchdog.drain:
                    return "lost", str(failure)
                # A spot node's notice may be shorter than a step and a save. That is no failure of the job's.
                return "resized", f"{watchdog.drain}, and went before the job had saved"
        if reason := watchdog.drain or watchdog.resize:
            return "resized", reason
        return "stopped", watchdog.stop
