"""The stored trends of a true curve, at every width, so that any part of a long one is read in a moment."""

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from tiercel.runs.trends import WIDENING, Trend, widened, width_for
from tiercel_service.db.curves import records_between, standing_steps
from tiercel_service.db.database import Database
from tiercel_service.db.tables import JobRow, StretchRow

_NARROWEST = 16  # steps; narrower ones are made from the records when they are asked for
_STEPS_PER_TRANSACTION = 1024


def _stored(session: Session, job_id: str, width: int, after: int, until: int) -> list[Trend]:
    query = select(StretchRow.data).filter_by(job_id=job_id, width=width).order_by(StretchRow.last_step)
    within = query.where(StretchRow.last_step > after, StretchRow.last_step <= until)
    return [Trend(*data) for data in session.scalars(within)]


def summarize(session: Session, job: JobRow) -> bool:
    """Stores some more of the stretches that are complete. Gives whether there were any."""
    done = job.summarized
    if job.step < done + _NARROWEST:
        return False
    records = records_between(session, job.id, done, done + _STEPS_PER_TRANSACTION)
    until, width = records[-1]["step"] // _NARROWEST * _NARROWEST if records else done, _NARROWEST
    parts = [Trend.of_step(record) for record in records if record["step"] <= until]
    while parts:
        ends = ((-(-trend.to_step // width) * width, trend) for trend in widened(parts, width))
        rows = [{"job_id": job.id, "width": width, "last_step": end, "data": trend} for end, trend in ends]
        session.execute(insert(StretchRow), rows)
        wider = width * WIDENING
        parts, width = _stored(session, job.id, width, done - done % wider, until - until % wider), wider
    job.summarized = until
    return until > done


def forget_stretches(session: Session, job: JobRow, after_step: int) -> None:
    session.execute(delete(StretchRow).where(StretchRow.job_id == job.id, StretchRow.last_step > after_step))
    job.summarized = min(job.summarized, after_step - after_step % _NARROWEST)


def summarize_old_curves(database: Database) -> None:
    """Those that an earlier release stored. Until then they are read from their records."""
    with database.reading() as session:
        behind = session.scalars(select(JobRow.number).where(JobRow.step >= JobRow.summarized + _NARROWEST)).all()
    for number in behind:
        while True:
            with database.writing() as session:
                if not ((job := session.get(JobRow, number)) and summarize(session, job)):
                    break


def trends(session: Session, job_id: str, first: int, last: int, points: int) -> tuple[int, list[Trend]]:
    """A width, and the stretches that cover those steps. There are at most `points`, and one more at an end."""
    last = min(last, standing_steps(session, job_id))
    width = narrower = width_for(last - first + 1, points)
    after, until, found = (first - 1) // width * width, -(-last // width) * width, list[list[Trend]]()
    while narrower >= _NARROWEST:
        found.append(stored := _stored(session, job_id, narrower, after, until))
        after, narrower = -(-stored[-1].to_step // narrower) * narrower if stored else after, narrower // WIDENING
    whole, *pieces = found or [[]]
    rest = [
        *(trend for own in pieces for trend in own),
        *map(Trend.of_step, records_between(session, job_id, after, until)),
    ]
    return width, [*whole, *widened(rest, width)]
