"""One start of a job's workers."""

from dataclasses import dataclass

from tiercel.runs.folder import RunFolder
from tiercel.spec.errors import InputError
from tiercel.spec.job import JobSpec


@dataclass(frozen=True)
class Attempt:
    spec: JobSpec  # resolved
    folder: RunFolder
    number: int
    from_step: int  # the checkpoint to resume; 0 at the start
    stop_at: int | None
    log_cursor: int  # where its events begin


class RunFailed(RuntimeError):
    """Training ended in an error. The message is fit to be the job's `reason`."""


def reason_for(error: BaseException) -> str:
    return str(error) if isinstance(error, RunFailed | InputError) else f"{type(error).__name__}: {error}"
