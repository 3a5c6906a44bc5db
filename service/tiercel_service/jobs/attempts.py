"""An attempt as a Ray submission: its command, its log, and how it ended."""

import json
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tiercel.runs.events import Outcome
from tiercel.runs.files import write_atomically
from tiercel.runs.folder import RunFolder
from tiercel_service.cluster.ray_jobs import RayJobs
from tiercel_service.store.tables import JobRow

SAVE_GRACE_S = 600  # between asking a job to stop and killing it


def submission_name(job: JobRow) -> str:
    return f"{job.id}-{job.attempt}"


def _log(folder: RunFolder, attempt: int) -> Path:
    return folder.path / "logs" / f"attempt-{attempt}.log"


def submit(ray: RayJobs, job: JobRow, folder: RunFolder, home: Path) -> None:
    """Nothing that the user wrote is part of the command: the spec travels as a file."""
    spec_file, log = folder.path / "submitted.json", _log(folder, job.attempt)
    log.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(spec_file, json.dumps(job.spec))
    train = [sys.executable, "-P", "-m", "tiercel_service", "train", spec_file, "--run-dir", folder.path]
    command = shlex.join(map(str, [*train, "--attempt", job.attempt]))
    environment = {"HOME": str(Path.home()), "TIERCEL_HOME": str(home), "RAY_JOB_STOP_WAIT_TIME_S": str(SAVE_GRACE_S)}
    # The log is kept in the run folder, because Ray's own goes when Ray does.
    ray.submit(submission_name(job), f"exec {command} >>{shlex.quote(str(log))} 2>&1", environment)


def read_logs(folder: RunFolder, attempts: int) -> Iterator[bytes]:
    for attempt in range(1, attempts + 1):
        if _log(folder, attempt).exists():
            with _log(folder, attempt).open("rb") as log:
                while chunk := log.read(2**16):
                    yield chunk


def ending(job: JobRow, folder: RunFolder) -> tuple[Outcome, str | None] | None:
    """What the attempt's driver recorded as its end, if it lived to."""
    if job.total_steps in folder.checkpoint_steps():
        return "succeeded", None
    for kind, data, _ in folder.events.read():
        if kind == "end" and data["attempt"] == job.attempt:
            return data["outcome"], data["reason"]
    return None


def last_words(job: JobRow, folder: RunFolder) -> str:
    """Why a driver ended without recording it: it refused the job, crashed or was killed."""
    log = _log(folder, job.attempt)
    if log.exists():
        with log.open(errors="replace") as lines:
            _, marker, message = ("\n" + "".join(deque(lines, 50))).rpartition("\nerror: ")
        if marker:
            return message.strip()
    return f"the job's driver ended unexpectedly; see `tiercel logs {job.id}`"
