"""Each job's warnings, and the size of its run folder."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("warnings", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("jobs", sa.Column("stored_bytes", sa.BigInteger()))
