"""Writes to a job's row. A change of state and its event share a transaction."""

import hashlib
import json
import secrets
import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from tiercel.spec.job import JobSpec
from tiercel_service.jobs.lifecycle import FINISHED, Conflict, State, Status, after_resume
from tiercel_service.store.tables import EventRow, JobRow


def status_of(job: JobRow) -> Status:
    return Status(State(job.state), job.reason, State(job.bound_for) if job.bound_for else None)


def _announce(session: Session, job: JobRow) -> None:
    data = {"state": job.state, "reason": job.reason, "attempt": job.attempt, "time": time.time()}
    session.add(EventRow(job_id=job.id, kind="state", attempt=job.attempt, step=job.step, data=data))


def set_status(session: Session, job: JobRow, status: Status) -> None:
    if status == status_of(job):
        return
    if status.state is State.STARTING and job.state == State.QUEUED:  # a new driver
        job.attempt = job.submission = job.attempt + 1
        job.outcome = job.failure = None
        job.started_at = job.started_at or time.time()
    job.state, job.reason, job.bound_for = status
    job.finished_at = time.time() if status.state in FINISHED else None
    _announce(session, job)


def resume_job(session: Session, job: JobRow, spec: JobSpec) -> None:
    set_status(session, job, after_resume(status_of(job)))
    job.spec, job.name, job.priority, job.failures = spec.model_dump(mode="json"), spec.name, spec.priority, 0


def create_job(session: Session, spec: JobSpec, owner: str, idempotency_key: str | None) -> JobRow:
    """A key that was used before gives that request's job again."""
    document = spec.model_dump(mode="json")
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    if idempotency_key and (earlier := session.scalar(select(JobRow).where(JobRow.idempotency_key == idempotency_key))):
        if earlier.submitted_digest != digest:
            raise Conflict(f"this Idempotency-Key made job {earlier.id} from another spec; use a new key")
        return earlier
    job = JobRow(
        id=f"job-{secrets.token_hex(6)}",
        name=spec.name,
        owner=owner,
        priority=spec.priority,
        spec=document,
        idempotency_key=idempotency_key,
        submitted_digest=digest,
        state=State.QUEUED,
        total_steps=spec.total_steps,
        created_at=time.time(),
    )
    session.add(job)
    session.flush()
    _announce(session, job)
    return job
