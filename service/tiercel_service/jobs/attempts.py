"""A job's driver as a Ray submission: its command, its log, and how it ended. One driver may make many attempts."""

import json
import shlex
import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from tiercel.runs.events import Outcome
from tiercel.runs.files import write_atomically
from tiercel.runs.folder import RunFolder
from tiercel_service.cluster.ray_jobs import SAVE_GRACE_S, Phase, Submission, last_line, python_command
from tiercel_service.cluster.survey import Ray
from tiercel_service.settings import Settings
from tiercel_service.store.tables import JobRow

_FULL_BELOW_BYTES = 2**20
_PATIENCE_S = 30  # of a driver whose workers find no place


def submission_name(job: JobRow) -> str:
    return f"{job.id}-{job.submission}"


def _log(folder: RunFolder, attempt: int) -> Path:
    return folder.path / "logs" / f"attempt-{attempt}.log"


def submit(ray: Ray, job: JobRow, settings: Settings, *, has_gpus: bool | None) -> None:
    """Nothing that the user wrote is part of the command: the spec travels as a file."""
    folder = RunFolder(settings.run_dir(job.id))
    spec_file, handover = folder.path / "submitted.json", folder.path / "handover.json"
    log = _log(folder, job.submission)
    log.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(spec_file, json.dumps(job.spec))
    history = {"attempt": job.submission, "failures": job.failures, "wait_for_lock_s": SAVE_GRACE_S}
    cluster = {"patience_s": _PATIENCE_S, "has_gpus": has_gpus, "roots": settings.resolve_data_roots()}
    write_atomically(handover, json.dumps(history | cluster, default=str))
    command = python_command(
        "-m", "tiercel_service", "train", spec_file, "--run-dir", folder.path, "--handover", handover
    )
    environment = {"TIERCEL_HOME": str(settings.home), "RAY_JOB_STOP_WAIT_TIME_S": str(SAVE_GRACE_S)}
    if ray.ends_with_service:  # its own HOME is a private one
        environment["HOME"] = str(Path.home())
    # The log is kept in the run folder, because Ray's own goes when Ray does.
    ray.jobs.submit(submission_name(job), f"{command} >>{shlex.quote(str(log))} 2>&1", environment)


def read_logs(folder: RunFolder, attempts: int, tail: int | None) -> Iterator[bytes]:
    sizes = {log: log.stat().st_size for n in range(1, attempts + 1) if (log := _log(folder, n)).exists()}
    skipped = max(0, sum(sizes.values()) - tail) if tail else 0
    for path, size in sizes.items():
        with path.open("rb") as content:
            content.seek(min(skipped, size))
            while chunk := content.read(2**16):
                yield chunk
        skipped = max(0, skipped - size)


def ending(job: JobRow, folder: RunFolder, submission: Submission) -> tuple[Outcome, str | None]:
    """Of a driver that is gone, once its events are ingested."""
    if job.outcome:
        return job.outcome, job.failure
    if submission.phase is Phase.SUCCEEDED:  # it found nothing left to do
        return "succeeded", None
    output = ""
    if (log := _log(folder, job.submission)).exists():
        with log.open(errors="replace") as lines:
            output = "".join(deque(lines, 50))
        _, marker, message = f"\n{output}".rpartition("\nerror: ")
        if marker:  # it refused the job
            return "failed", message.strip().replace("\0", "")
        if shutil.disk_usage(log).free < _FULL_BELOW_BYTES:
            return "failed", f"the disk of {folder.path} is full; make room, then resume"
    if submission.phase is Phase.STOPPED:  # while it was starting
        return "stopped", None
    if submission.phase is Phase.UNKNOWN:
        return "lost", "the job's Ray head was lost"
    if submission.ray_error:
        return "lost", f"Ray {'lost' if log.exists() else 'could not start'} the job's driver ({submission.ray_error})"
    if str(log) in submission.message and not log.exists():  # the shell could not open it
        cure = "mount TIERCEL_HOME on every node, writable for Ray's user"
        return "failed", f"Ray's head cannot write to the run folder ({last_line(submission.message)}); {cure}"
    return (
        "lost",
        f"the job's driver died (exit status {submission.exit_code}; last words: {last_line(output) or 'none'})",
    )
