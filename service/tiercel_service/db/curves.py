"""A job's curve: in pages, or thinned so that its spikes remain."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import Row, Select, SelectBase, Text, cast, delete, func, insert, select, union_all
from sqlalchemy.orm import Session

from tiercel_service.db.tables import EventRow, PeakRow

_STRETCH = 64  # steps for each row of the peaks table
NOT_FINITE = sys.float_info.max

_AS_STORED = cast(EventRow.data, Text)  # parsing a page only to write it again would be most of its cost

_VALIDATED = EventRow.validated == True  # noqa: E712 - `IS true` would use no index


def _metrics(job_id: str, attempt: int | None = None) -> tuple[Any, ...]:
    which = ~EventRow.abandoned if attempt is None else EventRow.attempt == attempt
    return EventRow.job_id == job_id, EventRow.kind == "metrics", which


def _among(steps: range) -> Any:
    return EventRow.step.between(min(steps.start, 2**62), steps.stop - 1)


def metrics_after(
    session: Session, job_id: str, steps: range, limit: int, attempt: int | None
) -> Sequence[tuple[int, str]]:
    """Steps with their records as JSON: the true curve, or with `attempt` everything that it recorded."""
    query = select(EventRow.step, _AS_STORED).where(*_metrics(job_id, attempt), _among(steps))
    return session.execute(query.order_by(EventRow.step).limit(limit)).all()


def newest_records(session: Session, job_id: str, count: int) -> list[dict[str, Any]]:
    """Oldest first."""
    query = select(EventRow.data).where(*_metrics(job_id)).order_by(EventRow.step.desc()).limit(count)
    return list(session.scalars(query))[::-1]


def records_between(session: Session, job_id: str, after: int, until: int) -> Sequence[dict[str, Any]]:
    query = select(EventRow.data).where(*_metrics(job_id), EventRow.step > after, EventRow.step <= until)
    return session.scalars(query.order_by(EventRow.step)).all()


def standing_steps(session: Session, job_id: str) -> int:
    return session.scalar(select(EventRow.step).where(*_metrics(job_id)).order_by(EventRow.step.desc()).limit(1)) or 0


def newest_val_loss(session: Session, job_id: str) -> float | None:
    query = select(EventRow.data).where(EventRow.job_id == job_id, _VALIDATED, ~EventRow.abandoned)
    return (session.scalar(query.order_by(EventRow.step.desc()).limit(1)) or {}).get("val_loss")


def own_validations(
    session: Session, job_id: str, after_step: int
) -> Sequence[Row[int, float, float | None, str | None]]:
    """Give the step, `consumed_tokens`, `val_loss` and `val_set` of each validation after that step."""
    data = EventRow.data
    query = select(
        EventRow.step, data["consumed_tokens"].as_float(), data["val_loss"].as_float(), data["val_set"].as_string()
    )
    query = query.where(EventRow.job_id == job_id, _VALIDATED, ~EventRow.abandoned, EventRow.step > after_step)
    return session.execute(query.order_by(EventRow.step)).all()


def _points(which: tuple[Any, ...], after: int, until: int = 2**62) -> Select[Any, Any]:
    return select(EventRow.step, EventRow.height).where(*which, EventRow.step > after, EventRow.step <= until)


def _highest(points: SelectBase, width: int, after: int = 0) -> Select[Any, Any]:
    """The step and height of each stretch's peak. In SQL, as each fetched row would wait for the GIL."""
    step, height = points.subquery().c
    rank = func.row_number().over(partition_by=(step - after - 1) // width, order_by=(height.desc(), step))
    ranked = select(step, height, rank.label("rank")).subquery()
    return select(ranked.c.step, ranked.c.height).where(ranked.c.rank == 1)


def refresh_peaks(session: Session, job_id: str, after_step: int) -> None:
    """After the true curve has changed beyond that step."""
    after = after_step - after_step % _STRETCH
    session.execute(delete(PeakRow).where(PeakRow.job_id == job_id, PeakRow.step > after))
    if peaks := session.execute(_highest(_points(_metrics(job_id), after), _STRETCH)).all():
        session.execute(insert(PeakRow), [{"job_id": job_id, "step": step, "height": height} for step, height in peaks])


def thinned(session: Session, job_id: str, wanted: range, count: int, attempt: int | None) -> list[str]:
    """At most `count` records as JSON: the first, the last, and the highest loss in each stretch between."""
    which = _metrics(job_id, attempt)
    steps = select(EventRow.step).where(*which, _among(wanted)).limit(1)
    first, last = (session.scalar(steps.order_by(order)) for order in (EventRow.step, EventRow.step.desc()))
    if first is None or last is None or last - first < count:
        return [record for _, record in metrics_after(session, job_id, wanted, count, attempt)]
    chosen = {last, first} if count > 1 else {last}
    if count > 2:
        width, edge = -(-(last - first - 1) // (count - 2)), first + -first % _STRETCH
        has_peaks, end = width >= _STRETCH and not attempt, (last - 1) - (last - 1) % _STRETCH
        sources = [_points(which, first, edge if has_peaks else last - 1)]
        if has_peaks:
            peaks = select(PeakRow.step, PeakRow.height).filter_by(job_id=job_id)
            sources.append(peaks.where(PeakRow.step > edge, PeakRow.step <= end))
            sources.append(_points(which, max(edge, end), last - 1))  # its stretch's peak may lie beyond
        chosen.update(session.scalars(_highest(union_all(*sources), width, first)))
    return list(session.scalars(select(_AS_STORED).where(*which, EventRow.step.in_(chosen)).order_by(EventRow.step)))


def validations(session: Session, job_id: str, count: int) -> list[str]:
    """At most `count` of the validated steps' records as JSON, evenly spread, and always the last."""
    validated = (EventRow.job_id == job_id, _VALIDATED)
    steps = session.scalars(select(EventRow.step).where(*validated).distinct().order_by(EventRow.step.desc())).all()
    chosen = steps[:: -(-len(steps) // count) or 1]
    query = select(_AS_STORED).where(*validated, ~EventRow.abandoned, EventRow.step.in_(chosen))
    return list(session.scalars(query.order_by(EventRow.step)))


def _restarts(states: Iterable[EventRow]) -> Iterator[tuple[int, str]]:
    """Each start of the workers but the first, with why they had stopped. That of a phase is as planned."""
    has_run, cause = False, None
    for row in states:
        if row.data["state"] != "running":
            cause = cause or row.data["reason"]
            continue
        if has_run and cause and not re.fullmatch(r"phase .* begins", cause, re.DOTALL):
            yield row.step, cause.removeprefix("restarting: ")
        has_run, cause = True, None


def marks(session: Session, job_id: str, count: int) -> list[dict[str, Any]]:
    """The newest `count` of each kind. A restart is at the last step before it."""

    def newest(kind: str, most: int) -> Sequence[EventRow]:
        query = select(EventRow).filter_by(job_id=job_id, kind=kind, abandoned=False).order_by(EventRow.step.desc())
        return session.scalars(query.limit(most)).all()

    restarts = dict(_restarts(sorted(newest("state", 8 * count), key=lambda row: row.id)))
    steps = {
        "checkpoint": {row.step for row in newest("checkpoint", count)},
        "spike": {row.data["from_step"] for row in newest("spike", count)},
    }
    return [
        *({"kind": kind, "step": step} for kind, found in steps.items() for step in sorted(found)),
        *({"kind": "restart", "step": step, "reason": restarts[step]} for step in sorted(restarts)[-count:]),
    ]
