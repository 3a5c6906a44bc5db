"""What each user may take, and what they have taken."""

import time
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from tiercel_service.db.tables import LimitRow, UsageRow

EVERYONE_ELSE = "*"
DAY_S = 86_400


class Limit(NamedTuple):
    max_workers: int | None = None
    max_priority: int | None = None

    def priority(self, wanted: int) -> int:
        return wanted if self.max_priority is None else min(wanted, self.max_priority)


class Limits(dict[str, Limit]):
    def of(self, user: str) -> Limit:
        return self[user] if user in self else self.get(EVERYONE_ELSE, Limit())


class Used(NamedTuple):
    worker_hours: float
    tokens: int


def read_limits(session: Session) -> Limits:
    rows = session.scalars(select(LimitRow).order_by(LimitRow.user))
    return Limits({row.user: Limit(row.max_workers, row.max_priority) for row in rows})


def charge(session: Session, user: str, day: int, used: Used) -> None:
    if not (row := session.get(UsageRow, (day, user))):
        session.add(row := UsageRow(day=day, user=user, worker_hours=0.0, tokens=0))
    row.worker_hours, row.tokens = row.worker_hours + used.worker_hours, row.tokens + used.tokens


def usage_by_user(session: Session, days: int | None = None) -> dict[str, Used]:
    """Of today in UTC and the days before it, or of all time."""
    query = select(UsageRow.user, func.sum(UsageRow.worker_hours), func.sum(UsageRow.tokens))
    if days:
        query = query.where(UsageRow.day > int(time.time() // DAY_S) - days)
    rows = session.execute(query.group_by(UsageRow.user).order_by(UsageRow.user))
    return {user: Used(hours, int(tokens)) for user, hours, tokens in rows}
