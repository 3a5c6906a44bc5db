"""Carries out the placement's decisions, and keeps what the other replicas should know of the cluster."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from tiercel.spec.capacity import Capacity, Demand, Gang
from tiercel_service.cluster.survey import STARTING, Survey
from tiercel_service.jobs.fairness import Claim
from tiercel_service.jobs.lifecycle import ON_CLUSTER, State, Status
from tiercel_service.jobs.placement import Decisions, place
from tiercel_service.jobs.records import set_status
from tiercel_service.store.database import Database
from tiercel_service.store.limits import Limits, read_limits, usage_by_user
from tiercel_service.store.queries import get_fact
from tiercel_service.store.tables import FactRow, JobRow

_REASONS_PER_PASS = 20  # so that a long queue keeps no route waiting for its turn to write
_RECENT_DAYS = 7  # of usage, which decides between users who hold as many workers


@lru_cache(maxsize=4096)
def demand_of(stored: str) -> Demand:
    return Demand(*json.loads(stored))


def publish(database: Database, survey: Survey | str) -> None:
    """Instead of a survey, the reason why there is none."""
    found, fault = (None, survey) if isinstance(survey, str) else ([survey.capacity, survey.has_engine], None)
    value = json.loads(json.dumps({"survey": found, "fault": fault}))
    with database.reading() as session:
        is_news = get_fact(session, "cluster") != value
    if is_news:
        with database.writing() as session:
            session.merge(FactRow(name="cluster", value=value))


def published(session: Session) -> tuple[Survey | None, str | None]:
    """The cluster as last seen, or why it cannot be used."""
    value = get_fact(session, "cluster") or {"survey": None, "fault": STARTING}
    return value["survey"] and Survey(Capacity(*value["survey"][0]), value["survey"][1]), value["fault"]


def _rows(session: Session) -> list[Any]:
    columns = (JobRow.id, JobRow.priority, JobRow.demand, JobRow.state, JobRow.workers, JobRow.owner)
    query = select(*columns, JobRow.overtaken, JobRow.number, JobRow.reason)
    query = query.where(JobRow.state.in_((State.QUEUED, *ON_CLUSTER)))
    return list(session.connection().execute(query.order_by(JobRow.priority.desc(), JobRow.number)))


class Wishes(NamedTuple):
    gangs: Mapping[Gang, int] = {}  # to ask the autoscaler for
    workers: Mapping[str, int] = {}  # that each elastic job may use


def advance_queue(database: Database, survey: Survey | str, lately: Sequence[Wishes] = ()) -> Wishes:
    """`lately` has those of the last seconds, on which a driver may still be acting."""
    with database.reading() as session:
        rows, limits = _rows(session), read_limits(session)
        hours = {user: used.worker_hours for user, used in usage_by_user(session, _RECENT_DAYS).items() if limits}
    if isinstance(survey, str):
        decisions = Decisions(wait={row.id: survey for row in rows if row.state == State.QUEUED})
    else:
        allowed = dict(sorted((pair for wishes in lately for pair in wishes.workers.items()), key=lambda pair: pair[1]))
        claims = [
            Claim(job, priority, demand_of(need), State(state), held, owner, allowed.get(job, 0), overtaken, number)
            for job, priority, need, state, held, owner, overtaken, number, _ in rows
        ]
        decisions = place(claims, survey.capacity, survey.answers, limits, hours)
    _apply(database, decisions, rows, limits)
    elastic = {row.id for row in rows if (demand := demand_of(row.demand)).most > demand.fewest}
    return Wishes(decisions.ask, {job: count for job, count in decisions.workers.items() if job in elastic})


def _holdings(rows: list[Any]) -> set[str]:
    return {row.id for row in rows if row.state != State.QUEUED}


def _apply(database: Database, decisions: Decisions, rows: list[Any], limits: Limits) -> None:
    changes = {job: Status(State.STARTING) for job in decisions.start}
    changes |= {job: Status(State.STOPPING, reason, State.QUEUED) for job, reason in decisions.preempt.items()}
    reworded = (row.id for row in rows if decisions.wait.get(row.id, row.reason) != row.reason)
    changes.update({job: Status(State.QUEUED, decisions.wait[job]) for job in islice(reworded, _REASONS_PER_PASS)})
    seen = {row.id: row for row in rows if row.id in changes}
    if not changes:
        return
    with database.writing() as session:
        # An admin, or a replica that has not yet noticed the loss of its lead, may have acted since.
        if limits != read_limits(session) or (decisions.start and _holdings(_rows(session)) != _holdings(rows)):
            return
        for job in decisions.overtaken:
            session.execute(update(JobRow).filter_by(id=job).values(overtaken=JobRow.overtaken + 1))
        for row in session.scalars(select(JobRow).where(JobRow.id.in_(changes))):
            if (row.state, row.demand) == (seen[row.id].state, seen[row.id].demand):  # else a route came first
                set_status(session, row, changes[row.id])
                row.workers = decisions.workers.get(row.id, row.workers)
