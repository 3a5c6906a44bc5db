"""Reads that the routes and the scheduler share."""

from collections.abc import Iterable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from tiercel_service.store.tables import EventRow, JobRow


class NoSuchJob(LookupError):
    pass


def get_job(session: Session, job_id: str) -> JobRow:
    job = session.scalar(select(JobRow).where(JobRow.id == job_id))
    if job is None:
        raise NoSuchJob(f"there is no job {job_id!r}; `tiercel jobs` lists them")
    return job


def newest_jobs(
    session: Session, *, limit: int, before: int | None, state: str | None, name: str | None
) -> Sequence[JobRow]:
    query = select(JobRow).order_by(JobRow.number.desc()).limit(limit)
    if before is not None:
        query = query.where(JobRow.number < before)
    if state is not None:
        query = query.where(JobRow.state == state)
    if name is not None:
        query = query.where(JobRow.name == name)
    return session.scalars(query).all()


def jobs_in_turn(session: Session, states: Iterable[str]) -> Sequence[JobRow]:
    """By priority, then age."""
    query = select(JobRow).where(JobRow.state.in_(states)).order_by(JobRow.priority.desc(), JobRow.number)
    return session.scalars(query).all()


def events_after(session: Session, job_id: str, event_id: int, limit: int) -> Sequence[EventRow]:
    query = select(EventRow).where(EventRow.job_id == job_id, EventRow.id > event_id)
    return session.scalars(query.order_by(EventRow.id).limit(limit)).all()


def metrics_after(session: Session, job_id: str, step: int, limit: int, attempt: int | None) -> Sequence[EventRow]:
    """The true curve, or with `attempt` everything that it recorded."""
    query = select(EventRow).where(
        EventRow.job_id == job_id,
        EventRow.kind == "metrics",
        EventRow.step > step,
        ~EventRow.abandoned if attempt is None else EventRow.attempt == attempt,
    )
    return session.scalars(query.order_by(EventRow.step).limit(limit)).all()
