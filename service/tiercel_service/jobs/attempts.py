"""A job's driver as a Ray submission: its command, its log, and how it ended. One driver may make many attempts."""

import json
import shlex
import shutil
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tiercel.runs.events import Outcome
from tiercel.runs.files import write_atomically
from tiercel.runs.folder import RunFolder
from tiercel_service.cluster.ray_jobs import SAVE_GRACE_S, RayJobs, Submission
from tiercel_service.store.tables import JobRow

_FULL_BELOW_BYTES = 2**20


def submission_name(job: JobRow) -> str:
    return f"{job.id}-{job.submission}"


def _log(folder: RunFolder, attempt: int) -> Path:
    return folder.path / "logs" / f"attempt-{attempt}.log"


def submit(ray: RayJobs, job: JobRow, folder: RunFolder, home: Path) -> None:
    """Nothing that the user wrote is part of the command: the spec travels as a file."""
    spec_file, log = folder.path / "submitted.json", _log(folder, job.submission)
    log.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(spec_file, json.dumps(job.spec))
    train = [sys.executable, "-P", "-m", "tiercel_service", "train", spec_file, "--run-dir", folder.path]
    command = shlex.join(map(str, [*train, "--handover", job.submission, job.failures, SAVE_GRACE_S]))
    environment = {"HOME": str(Path.home()), "TIERCEL_HOME": str(home), "RAY_JOB_STOP_WAIT_TIME_S": str(SAVE_GRACE_S)}
    # The log is kept in the run folder, because Ray's own goes when Ray does.
    ray.submit(submission_name(job), f"exec {command} >>{shlex.quote(str(log))} 2>&1", environment)


def read_logs(folder: RunFolder, attempts: int) -> Iterator[bytes]:
    for attempt in range(1, attempts + 1):
        if _log(folder, attempt).exists():
            with _log(folder, attempt).open("rb") as log:
                while chunk := log.read(2**16):
                    yield chunk


def ending(job: JobRow, folder: RunFolder, submission: Submission) -> tuple[Outcome, str | None]:
    """Of a driver that is gone, once its events are ingested."""
    if job.outcome:
        return job.outcome, job.failure
    if submission is Submission.SUCCEEDED:  # it found nothing left to do
        return "succeeded", None
    if (log := _log(folder, job.submission)).exists():
        with log.open(errors="replace") as lines:
            _, marker, message = ("\n" + "".join(deque(lines, 50))).rpartition("\nerror: ")
        if marker:  # it refused the job
            return "failed", message.strip()
        if shutil.disk_usage(log).free < _FULL_BELOW_BYTES:
            return "failed", f"the disk of {folder.path} is full; make room, then resume"
    if submission is Submission.STOPPED:  # while it was starting
        return "stopped", None
    return "lost", "the job's driver died" if submission is Submission.FAILED else "the job's Ray head was lost"
