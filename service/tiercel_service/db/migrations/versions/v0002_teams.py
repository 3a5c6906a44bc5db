"""Limits, usage, sweeps, the record of changes, the webhook's notices and the summaries of long curves."""

from collections import Counter

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_DAY_S = 86_400


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    for name, kind in (
        ("sweep", sa.String(32)),
        ("held_by", sa.Text()),
        ("val_loss", sa.Double()),
        ("seconds_left", sa.Double()),
        ("stepped_at", sa.Double()),
        ("clock", sa.JSON()),
        ("track_at", sa.Double()),
    ):
        op.add_column("jobs", sa.Column(name, kind))
    for name, number in (("overtaken", sa.Integer()), ("worker_hours", sa.Double()), ("summarized", sa.BigInteger())):
        op.add_column("jobs", sa.Column(name, number, nullable=False, server_default="0"))
    op.create_index("ix_jobs_sweep", "jobs", ["sweep"])
    op.create_index("ix_jobs_track_at", "jobs", ["track_at"])
    op.create_table(
        "limits",
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("max_workers", sa.Integer()),
        sa.Column("max_priority", sa.Integer()),
        sa.PrimaryKeyConstraint("user", name="pk_limits"),
    )
    usage = op.create_table(
        "usage",
        sa.Column("day", sa.Integer(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("worker_hours", sa.Double(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("day", "user", name="pk_usage"),
    )
    op.create_table(
        "sweeps",
        sa.Column("number", serial, nullable=False),
        sa.Column("id", sa.String(32), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("submitted_digest", sa.String(64), nullable=False),
        sa.Column("parent", sa.String(32)),
        sa.Column("parent_step", sa.BigInteger()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("grid", sa.JSON(), nullable=False),
        sa.Column("points", sa.JSON(), nullable=False),
        sa.Column("warnings", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("number", name="pk_sweeps"),
        sa.UniqueConstraint("id", name="uq_sweeps_id"),
        sa.UniqueConstraint("idempotency_key", "owner", name="uq_sweeps_idempotency_key"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "changes",
        sa.Column("id", serial, nullable=False),
        sa.Column("job_id", sa.String(32), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("action", sa.String(16), nullable=False),
        sa.Column("detail", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_changes"),
    )
    op.create_index("ix_changes_job_id", "changes", ["job_id"])
    op.create_table(
        "notices",
        sa.Column("id", serial, nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("body", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_notices"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "stretches",
        sa.Column("job_id", sa.String(32), nullable=False),
        sa.Column("width", sa.BigInteger(), nullable=False),
        sa.Column("last_step", sa.BigInteger(), nullable=False),
        sa.Column("data", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_stretches_job_id", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("job_id", "width", "last_step", name="pk_stretches"),
    )
    _count_past_steps(usage)


def _count_past_steps(usage: sa.Table) -> None:
    """A branch's inherited steps are its parent's."""
    connection, hours, tokens = op.get_bind(), Counter[tuple[int, str]](), Counter[tuple[int, str]]()
    steps = sa.text("SELECT data, abandoned FROM events WHERE job_id = :id AND kind = 'metrics' ORDER BY id")
    records = steps.columns(data=sa.JSON).execution_options(yield_per=10_000)
    jobs = connection.execute(sa.text("SELECT id, owner, parent, created_at FROM jobs")).all()
    for job, owner, parent, created_at in jobs:
        own = {"id": job, "hours": 0.0, "val_loss": None}
        for record, is_abandoned in connection.execute(records, {"id": job}):
            if "val_loss" in record and not is_abandoned:
                own["val_loss"] = record["val_loss"]
            if not parent or record["time"] > created_at:
                count = record["consumed_tokens"] * record["global_batch_size"] // record["consumed_samples"]
                spent = record["workers"] * count / record["tokens_per_second"] / 3600
                tokens[key := (int(record["time"] // _DAY_S), owner)] += count
                hours.update({key: spent})
                own["hours"] += spent
        connection.execute(sa.text("UPDATE jobs SET worker_hours = :hours, val_loss = :val_loss WHERE id = :id"), own)
    rows = [{"day": key[0], "user": key[1], "worker_hours": hours[key], "tokens": tokens[key]} for key in tokens]
    op.bulk_insert(usage, rows)
