"""Turns Ray Train's errors into the job's own failures."""

import re
from collections import defaultdict

from ray.exceptions import OutOfMemoryError, RayError
from ray.train import ControllerError, WorkerGroupError

from tiercel.adapters.ray_core import jobs_by_pid
from tiercel.errors import RunFailed, WorkersEvicted, WorkersLost, as_failure

# Ray reports a node's memory at the moment of a kill only as text: the node, and a table of its largest processes.
_NODE_ID = re.compile(r"Memory on the node \(IP: [^,]*, ID: ([0-9a-f]+)\)")
_PID_AND_GIB = re.compile(r"(\d+)\t(\d+\.\d+)\t")

_RAISED, _DIED, _LOST_A_PEER = range(3)  # how a worker failed, with the likeliest root cause first


def explain(error: BaseException) -> RunFailed:
    """Give the cause of an error that `Trainer.fit` raised."""
    if isinstance(error, WorkerGroupError):
        return _first_cause(error.worker_failures)
    if isinstance(error, ControllerError):
        return WorkersLost(f"Ray Train could not run the workers ({_first_line(error.controller_failure)})")
    if isinstance(error, RayError):
        return WorkersLost(f"Ray could not be reached ({_first_line(error)})")
    return as_failure(error)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _first_cause(failures: dict[int, Exception]) -> RunFailed:
    """Pick the failure that caused the others: a worker that loses a peer fails too, with an error that hides why."""
    ranked: list[tuple[int, RunFailed]] = []
    for rank, error in sorted(failures.items()):
        cause = getattr(error, "_base_exc", None) or error
        death = getattr(cause, "health_check_failure", None)
        if isinstance(death, OutOfMemoryError):
            return _memory_kill(rank, str(death))
        if death is not None:
            ranked.append((_DIED, WorkersLost(f"worker {rank} died")))
        else:
            failure = as_failure(cause)
            ranked.append((_LOST_A_PEER if isinstance(failure, WorkersLost) else _RAISED, failure))
    _, likeliest = min(ranked, key=lambda entry: entry[0])
    return likeliest


def _memory_kill(rank: int, report: str) -> RunFailed:
    """Decide whether this job is to blame for a kill by Ray's memory monitor.

    The monitor kills a node's newest workers first, whoever took the memory. Only the job that held the most fails.
    """
    import ray

    node = _NODE_ID.search(report)
    owners = jobs_by_pid(node[1]) if node else {}
    held: dict[str, float] = defaultdict(float)  # GiB, by Ray job; a process that is no job's actor stands alone
    for pid, gib in _PID_AND_GIB.findall(report):
        held[owners.get(int(pid), pid)] += float(gib)
    ours = held.pop(ray.get_runtime_context().get_job_id(), 0.0)
    largest_other = max(held.values(), default=0.0)
    if ours >= largest_other:
        return as_failure(MemoryError(f"Ray killed worker {rank}, on a node where this job held {ours:.1f} GiB"))
    return WorkersEvicted(
        f"Ray killed worker {rank} to free its node's memory, of which another job or process held "
        f"{largest_other:.1f} GiB"
    )
