"""The tables. Any change here needs a migration in migrations/versions; a test compares the two."""

from typing import Any

from sqlalchemy import JSON, BigInteger, Double, ForeignKey, Index, Integer, MetaData, String, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tiercel.runs.events import Outcome

# SQLite numbers rows by itself only in a plain INTEGER column, which there has 64 bits.
_Serial = BigInteger().with_variant(Integer, "sqlite")


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "uq": "uq_%(table_name)s_%(column_0_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )


class JobRow(Base):
    __tablename__ = "jobs"

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)  # the order of submission
    id: Mapped[str] = mapped_column(String(32), unique=True)
    name: Mapped[str | None] = mapped_column(Text)
    owner: Mapped[str] = mapped_column(Text)
    priority: Mapped[int]
    spec: Mapped[dict[str, Any]] = mapped_column(JSON)
    idempotency_key: Mapped[str | None] = mapped_column(Text, unique=True)
    submitted_digest: Mapped[str] = mapped_column(String(64))  # of the spec before any `auto` was resolved

    state: Mapped[str] = mapped_column(String(16), index=True)
    reason: Mapped[str | None] = mapped_column(Text)
    bound_for: Mapped[str | None] = mapped_column(String(16))  # the state that follows `stopping`
    attempt: Mapped[int] = mapped_column(default=0)
    submission: Mapped[int] = mapped_column(default=0)  # the first attempt of the newest driver
    failures: Mapped[int] = mapped_column(default=0)  # since the last checkpoint
    outcome: Mapped[Outcome | None] = mapped_column(String(16))  # how its newest attempt ended
    failure: Mapped[str | None] = mapped_column(Text)  # and why
    step: Mapped[int] = mapped_column(BigInteger, default=0)
    total_steps: Mapped[int] = mapped_column(BigInteger)
    consumed_samples: Mapped[int] = mapped_column(BigInteger, default=0)
    global_batch_size: Mapped[int | None]
    log_cursor: Mapped[int] = mapped_column(BigInteger, default=0)  # bytes of the event log already ingested
    log_attempt: Mapped[int] = mapped_column(default=0)  # the newest in them

    created_at: Mapped[float] = mapped_column(Double)  # Unix seconds
    started_at: Mapped[float | None] = mapped_column(Double)
    finished_at: Mapped[float | None] = mapped_column(Double)


class EventRow(Base):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "id"), Index(None, "job_id", "kind", "step"))

    id: Mapped[int] = mapped_column(_Serial, primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"))
    kind: Mapped[str] = mapped_column(String(16))
    attempt: Mapped[int]
    step: Mapped[int] = mapped_column(BigInteger)
    abandoned: Mapped[bool] = mapped_column(default=False)  # a later attempt replays this step
    data: Mapped[dict[str, Any]] = mapped_column(JSON)
