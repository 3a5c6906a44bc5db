"""Add jobs' goodput, and the worker-hours of each step that count towards it."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    """Add the columns. A job that has already had workers keeps a null goodput, as its steps were not metered."""
    op.add_column("jobs", sa.Column("useful_hours", sa.Double()))
    op.add_column("jobs", sa.Column("goodput", sa.Double()))
    op.add_column("events", sa.Column("useful_hours", sa.Double()))
    jobs = sa.table("jobs", sa.column("started_at"), sa.column("useful_hours"))
    op.execute(sa.update(jobs).where(jobs.c.started_at.is_(None)).values(useful_hours=0.0))
