"""Add jobs' warnings and stored bytes and events' outcomes, fix queued jobs' data edition, and drop the peaks."""

import re
from collections.abc import Iterator

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    """Migrate from release 0.2.0's schema."""
    op.add_column("jobs", sa.Column("warnings", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("stored_bytes", sa.BigInteger()))
    _keep_editions()
    op.drop_table("peaks")
    op.drop_index("ix_events_job_id_kind_step_abandoned_height", "events")
    # On SQLite this copies the table, and the copy must not reuse ids either.
    with op.batch_alter_table("events", table_kwargs={"sqlite_autoincrement": True}) as events:
        events.drop_column("height")
        events.add_column(sa.Column("outcome", sa.String(16)))
    op.create_index("ix_events_job_id_kind_step_abandoned", "events", ["job_id", "kind", "step", "abandoned"])
    _recover_phase_changes()


def _keep_editions() -> None:
    """Have a queued job read its data as the release that accepted it would have, like the rest of its sweep."""
    columns: Iterator[sa.ColumnClause[object]] = map(sa.column, ("id", "log_attempt", "step", "parent"))
    jobs = sa.table("jobs", *columns, sa.column("spec", sa.JSON()))
    database = op.get_bind()
    has_not_begun = sa.and_(jobs.c.log_attempt == 0, jobs.c.step == 0, jobs.c.parent.is_(None))
    not_begun = sa.select(jobs.c.id, jobs.c.spec).where(has_not_begun)
    for job_id, spec in database.execute(not_begun).all():
        data = spec["data"]
        if "edition" in data:
            data["edition"] = data["edition"] or 2
        else:  # 0.1.0 had no such key, and added no BOS
            data |= {"edition": 1, "add_bos": False}
        database.execute(sa.update(jobs).where(jobs.c.id == job_id).values(spec=spec))


def _recover_phase_changes() -> None:
    """Give each stored change of phase its outcome, which release 0.2.0 recorded only in the words of a reason.

    Other outcomes stay unknown. The marks tell only a change of phase from the rest.
    """
    events = sa.table("events", sa.column("id"), sa.column("kind"), sa.column("outcome"), sa.column("data", sa.JSON()))
    database = op.get_bind()
    states = sa.select(events.c.id, events.c.data).where(events.c.kind == "state")
    for event_id, data in database.execute(states).all():
        if data["state"] == "starting" and re.fullmatch(r"phase .* begins", data["reason"] or "", re.DOTALL):
            database.execute(sa.update(events).where(events.c.id == event_id).values(outcome="next_phase"))
