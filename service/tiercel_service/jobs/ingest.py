"""From a run folder's event log into the database. Events and cursor commit together, so each lands once."""

from itertools import islice

from sqlalchemy import update
from sqlalchemy.orm import Session

from tiercel.runs.events import Event, Outcome
from tiercel.runs.folder import RunFolder
from tiercel.spec.job import JobSpec
from tiercel_service.jobs.lifecycle import State, Status
from tiercel_service.jobs.records import set_status
from tiercel_service.store.database import Database
from tiercel_service.store.queries import get_job
from tiercel_service.store.tables import EventRow, JobRow

_EVENTS_PER_TRANSACTION = 1000


def ingest(database: Database, job_id: str, folder: RunFolder) -> None:
    """Catch up with the log."""
    with database.reading() as session:
        job = get_job(session, job_id)
    events = folder.events.read(job.log_cursor, job.log_attempt)
    while batch := list(islice(events, _EVENTS_PER_TRANSACTION)):
        with database.writing() as session:
            job = get_job(session, job_id)
            for event in batch:
                _apply(session, job, event, folder)
            job.log_cursor, job.log_attempt = batch[-1].cursor, batch[-1].data["attempt"]


def _apply(session: Session, job: JobRow, event: Event, folder: RunFolder) -> None:
    data = event.data
    job.attempt = max(job.attempt, data["attempt"])
    is_current = data["attempt"] >= job.submission  # an earlier driver may have written after it was given up
    if event.kind == "start" and is_current:
        job.outcome = job.failure = None
        job.spec = folder.read_manifest().spec.model_dump(mode="json")
    elif event.kind == "metrics":
        if job.state == State.STARTING and is_current:
            set_status(session, job, Status(State.RUNNING))
        job.step, job.consumed_samples = data["step"], data["consumed_samples"]
        job.global_batch_size = data["global_batch_size"]
    elif event.kind == "rewind":
        _rewind(session, job, data["step"])
    elif event.kind == "checkpoint":
        job.failures = 0
    elif event.kind == "end" and is_current:
        _end_attempt(session, job, data["outcome"], data["reason"])
    if event.kind in ("metrics", "checkpoint", "damaged", "rewind"):
        session.add(EventRow(job_id=job.id, kind=event.kind, attempt=data["attempt"], step=data["step"], data=data))


def _end_attempt(session: Session, job: JobRow, outcome: Outcome, reason: str | None) -> None:
    job.failures += outcome == "lost"
    job.outcome, job.failure = outcome, reason
    if outcome in ("lost", "resized") and job.state in (State.STARTING, State.RUNNING):
        set_status(session, job, Status(State.STARTING, f"restarting: {reason}"))


def _rewind(session: Session, job: JobRow, step: int) -> None:
    replayed = (EventRow.job_id == job.id, EventRow.kind == "metrics", EventRow.step > step)
    session.execute(update(EventRow).where(*replayed).values(abandoned=True))
    schedule = JobSpec.model_validate(job.spec).batch.batch_schedule()
    job.step, job.consumed_samples = step, schedule.samples_after(step)
    job.global_batch_size = job.consumed_samples - schedule.samples_after(step - 1) if step else None
