"""The ways in which training can fail."""

from tiercel.spec.errors import InputError
from tiercel.stores.patience import is_full, may_pass

# In the errors of a worker that has lost a peer, or whose GPU is failing.
_TRANSIENT_WORDS = ("gloo", "nccl", "connection reset", "connection closed", "ecc error", "nvlink", "launch failure")


class RunFailed(RuntimeError):
    """Training ended in an error. The message is fit to be the job's `reason`."""


class Diverged(RunFailed):
    """The model has been ruined. The driver adds the way back to the message."""


class WorkersLost(RunFailed):
    """An error that another attempt may well not meet."""


class WorkersEvicted(WorkersLost):
    """The workers were killed for another's use of their node, which does not count against `train.max_restarts`."""


class Damaged(RunFailed, InputError):
    """A checkpoint is not as it was written. To a driver it is a reason to go back to an earlier one."""

    def __init__(self, folder: str, reason: str) -> None:
        super().__init__(folder, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.reason}; restore it, or use an earlier checkpoint"


def as_failure(error: BaseException) -> RunFailed:
    """The error in a user's terms, and as `WorkersLost` if it is worth another attempt."""
    if isinstance(error, RunFailed):
        return error
    if isinstance(error, InputError):
        return RunFailed(str(error))
    reason = ", ".join([f"{type(error).__name__}: {error}"[:2000], *getattr(error, "__notes__", ())])
    cause = _os_error_behind(error)
    if cause and is_full(cause):
        return RunFailed(f"the run folder's disk is full ({cause.strerror}); make room, then resume")
    if isinstance(error, MemoryError) or any(words in reason for words in ("out of memory", "can't allocate memory")):
        return RunFailed(
            f"out of memory ({reason.splitlines()[0]}); resume with model.recompute_granularity: full, or with more "
            "parallel.tensor, parallel.pipeline or workers"
        )
    if "InvalidCxxCompiler" in reason or "Failed to find C compiler" in reason:
        return RunFailed("there is no compiler: install g++ on every node, or on CPUs resume with train.compile: false")
    is_transient = type(error).__name__.startswith("Dist") or any(word in reason.lower() for word in _TRANSIENT_WORDS)
    return WorkersLost(reason) if is_transient or may_pass(cause) else RunFailed(reason)


def is_unexplained(error: BaseException) -> bool:
    """Whether its traceback would tell more than `as_failure` does."""
    failure = as_failure(error)
    return not isinstance(failure, WorkersLost) and str(failure).startswith(f"{type(error).__name__}: ")


def _os_error_behind(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error
