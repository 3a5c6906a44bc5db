"""One start of a job's workers, and the ways in which it can fail."""

import errno
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiercel.runs.events import EventKind
from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec

# In the errors of a worker that has lost a peer, or whose GPU is failing.
_TRANSIENT_WORDS = ("gloo", "nccl", "connection reset", "connection closed", "ecc error", "nvlink", "launch failure")
_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


class RunFailed(RuntimeError):
    """Training ended in an error. The message is fit to be the job's `reason`."""


class WorkersLost(RunFailed):
    """An error that another attempt may well not meet."""


@dataclass(frozen=True)
class Attempt:
    spec: JobSpec  # resolved
    folder: RunFolder
    number: int
    workers: int
    from_step: int  # the checkpoint to resume; 0 at the start
    stop_at: int | None
    may_roll_back: bool = False
    initial_weights: str | None = None  # the folder of `model.init_from`, while there is no checkpoint

    @property
    def scratch(self) -> Path:
        """This attempt's licence to write. Checkpoints come and go by way of it, and the next attempt removes it."""
        return self.folder.scratch / str(self.number)

    def open(self) -> None:
        self.folder.revoke_attempts()
        self.scratch.mkdir(parents=True)
        (self.scratch / "stop").touch()

    def record(self, kind: EventKind, **data: Any) -> None:
        if not self.scratch.exists():
            raise WorkersLost(f"attempt {self.number} has been replaced")
        self.folder.events.append(kind, **{**data, "attempt": self.number})

    def request_stop(self) -> None:
        """Have the workers save and stop at the next step boundary."""
        with suppress(FileNotFoundError):
            os.truncate(self.scratch / "stop", 1)  # works on a full disk

    def stop_is_requested(self) -> bool:
        try:
            return bool((self.scratch / "stop").read_bytes())  # over NFS, opening sees at once what `stat` may not
        except FileNotFoundError:
            raise WorkersLost(f"attempt {self.number} has been replaced") from None


def as_failure(error: BaseException) -> RunFailed:
    """The error in a user's terms, and as `WorkersLost` if it is worth another attempt."""
    if isinstance(error, RunFailed):
        return error
    if isinstance(error, InputError):
        return RunFailed(str(error))
    reason = f"{type(error).__name__}: {error}"[:2000]
    cause = _os_error_behind(error)
    if cause and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunFailed(f"the run folder's disk is full ({cause.strerror}); make room, then resume")
    if isinstance(error, MemoryError) or any(words in reason for words in ("out of memory", "can't allocate memory")):
        return RunFailed(
            f"out of memory ({reason.splitlines()[0]}); resume with model.recompute_granularity: full, or with more "
            "parallel.tensor, parallel.pipeline or workers"
        )
    if "InvalidCxxCompiler" in reason or "Failed to find C compiler" in reason:
        return RunFailed("there is no compiler: install g++ on every node, or on CPUs resume with train.compile: false")
    is_transient = type(error).__name__.startswith("Dist") or any(word in reason.lower() for word in _TRANSIENT_WORDS)
    return WorkersLost(reason) if is_transient or (cause and cause.errno in _TRANSIENT_ERRNOS) else RunFailed(reason)


def is_unexplained(error: BaseException) -> bool:
    """Whether its traceback would tell more than `as_failure` does."""
    failure = as_failure(error)
    return not isinstance(failure, WorkersLost) and str(failure).startswith(f"{type(error).__name__}: ")


def _os_error_behind(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error
