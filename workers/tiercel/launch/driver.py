"""The life of one `tiercel train`: check, begin an attempt, launch it, record how it ended."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple, Protocol

from tiercel.data.cache import Progress, no_progress
from tiercel.launch.inputs import gather_inputs
from tiercel.launch.signals import handling_stop_signals, request_stop
from tiercel.runs.attempt import Attempt, RunFailed, reason_for
from tiercel.runs.events import Outcome
from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec


class Launcher(Protocol):
    def has_gpus(self) -> bool: ...

    def check(self, spec: JobSpec) -> None:
        """Raise InputError if the resolved spec's workers cannot run here."""

    def run(self, attempt: Attempt) -> None:
        """Return when all workers have ended; raise RunFailed if one failed."""


class Result(NamedTuple):
    outcome: Outcome
    step: int  # of the newest checkpoint
    by_signal: bool = False


def train(
    spec: JobSpec,
    run_dir: Path,
    launcher: AbstractContextManager[Launcher],
    *,
    stop_at: int | None = None,
    first_attempt: int = 1,
    progress: Progress = no_progress,
    watch: Callable[[Attempt], AbstractContextManager[object]] = nullcontext,
) -> Result:
    """Run a job, or resume it from the folder's newest checkpoint. `watch` surrounds the workers' run."""
    folder = RunFolder(run_dir.absolute())
    inputs = gather_inputs(spec, folder, progress)
    spec = inputs.spec
    with folder.lock():
        stored = folder.read_manifest() if folder.exists() else None
        if stored:
            inputs.check_against(stored)
        step = _newest_checkpoint(folder)
        if step == spec.total_steps:
            return Result("succeeded", step)
        if stop_at is not None and stop_at < step:
            raise InputError(f"--stop-at {stop_at}: {run_dir} is already at step {step}; name a later step")
        if stop_at == step:
            return Result("stopped", step)

        folder.stop_request.unlink(missing_ok=True)
        with launcher as workers, handling_stop_signals(request_stop(folder)):
            spec = spec.resolve(gpus_available=workers.has_gpus(), previous=stored and stored.spec)
            workers.check(spec)
            inputs.store(spec, folder)
            attempt = _begin_attempt(folder, spec, first_attempt, stop_at)
            try:
                with watch(attempt):
                    workers.run(attempt)
            except (Exception, KeyboardInterrupt) as error:
                reason = reason_for(error) if isinstance(error, Exception) else "interrupted before saving"
                _log_end(attempt, "failed", reason)
                raise RunFailed(reason) from error
            step = _newest_checkpoint(folder)
            outcome: Outcome = "succeeded" if step == spec.total_steps else "stopped"
            _log_end(attempt, outcome)
            return Result(outcome, step, by_signal=outcome == "stopped" and step != stop_at)


def _newest_checkpoint(folder: RunFolder) -> int:
    return max(folder.checkpoint_steps(), default=0)


def _begin_attempt(folder: RunFolder, spec: JobSpec, first_attempt: int, stop_at: int | None) -> Attempt:
    step = _newest_checkpoint(folder)
    number, reached, end = first_attempt, 0, 0
    for event in folder.events.read():
        number, end = max(number, event.data["attempt"] + 1), event.cursor
        if event.kind in ("metrics", "routing", "rewind"):
            reached = event.data["step"]
    folder.events.truncate(end)
    if reached > step:
        folder.events.append("rewind", attempt=number, step=step, from_step=reached)
    folder.events.append(
        "start",
        attempt=number,
        step=step,
        workers=spec.workers.count,
        accelerator=spec.workers.accelerator,
        precision=spec.precision.describe(on_gpus=spec.workers.accelerator == "gpu"),
    )
    return Attempt(spec, folder, number, step, stop_at, end)


def _log_end(attempt: Attempt, outcome: Outcome, reason: str | None = None) -> None:
    folder = attempt.folder
    folder.stop_request.unlink(missing_ok=True)
    step = _newest_checkpoint(folder)
    folder.events.append("end", attempt=attempt.number, step=step, outcome=outcome, reason=reason)
