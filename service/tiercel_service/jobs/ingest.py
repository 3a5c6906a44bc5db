"""From a run folder's event log into the database. Events and cursor commit together, so each lands once."""

from itertools import islice
from typing import Any

from sqlalchemy import insert, update
from sqlalchemy.orm import Session

from tiercel.runs.events import GOES_ON, Event, Record
from tiercel.runs.folder import RunFolder
from tiercel.spec.batch import BatchSpec
from tiercel_service.jobs.lifecycle import State, Status
from tiercel_service.jobs.records import set_spec, set_status
from tiercel_service.store.curves import NOT_FINITE, refresh_peaks
from tiercel_service.store.database import Database
from tiercel_service.store.queries import get_job
from tiercel_service.store.tables import EventRow, JobRow

_EVENTS_PER_TRANSACTION = 500
_STREAMED = ("metrics", "checkpoint", "damaged", "rewind", "spike")


def ingest(database: Database, job: JobRow, folder: RunFolder) -> None:
    """Catch up with the log, from where `job` says that the database stands."""
    cursor, events = job.log_cursor, folder.events.read(job.log_cursor, job.log_attempt)
    while batch := list(islice(events, _EVENTS_PER_TRANSACTION)):
        with database.writing() as session:
            job = get_job(session, job.id)
            if job.log_cursor != cursor:  # someone else has read on
                return
            _Batch(session, job, folder).apply(batch)
            job.log_cursor, job.log_attempt = cursor, _ = batch[-1].cursor, batch[-1].data["attempt"]


class _Batch:
    def __init__(self, session: Session, job: JobRow, folder: RunFolder) -> None:
        self._session, self._job, self._folder = session, job, folder
        self._rows: list[dict[str, Any]] = []
        self._unchanged_until = job.step

    def apply(self, events: list[Event]) -> None:
        for kind, data, _ in events:
            self._job.attempt = max(self._job.attempt, data["attempt"])
            # An earlier driver may have written after it was given up, and a branch begins with its parent's steps.
            is_current = data["attempt"] >= self._job.submission > 0
            if kind == "metrics":
                self._step(data, is_current)
            elif kind == "checkpoint":
                self._job.failures = 0
            elif kind == "rewind":
                self._rewind(data["step"])
            elif kind == "start" and is_current:
                self._job.outcome, self._job.failure, self._job.workers = None, None, data["workers"]
                set_spec(self._session, self._job, self._folder.read_manifest().spec)
            elif kind == "waiting" and is_current and self._job.state == State.STARTING:
                self._set_status(Status(State.STARTING, data["reason"]))
            elif kind == "end" and is_current:
                self._end(data)
            if kind in _STREAMED:
                self._add_row(kind, data)
        self._flush()
        refresh_peaks(self._session, self._job.id, self._unchanged_until)

    def _add_row(self, kind: str, data: Record) -> None:
        height = (NOT_FINITE if data["loss"] is None else data["loss"]) if kind == "metrics" else None
        columns = {"attempt": data["attempt"], "step": data["step"], "height": height, "validated": "val_loss" in data}
        self._rows.append({"job_id": self._job.id, "kind": kind, "abandoned": False, **columns, "data": data})

    def _flush(self) -> None:
        self._session.flush()
        if self._rows:
            self._session.connection().execute(insert(EventRow), self._rows)
        self._rows = []

    def _set_status(self, status: Status) -> None:
        self._flush()  # its event follows the earlier ones
        set_status(self._session, self._job, status)

    def _step(self, record: Record, is_current: bool) -> None:
        job = self._job
        if job.state == State.STARTING and is_current:
            self._set_status(Status(State.RUNNING))
        job.step, job.consumed_samples = record["step"], record["consumed_samples"]
        job.global_batch_size, job.loss = record["global_batch_size"], record["loss"]
        job.tokens_per_second = record["tokens_per_second"]

    def _end(self, end: Record) -> None:
        job = self._job
        job.failures += end["outcome"] == "lost"
        job.outcome, job.failure = end["outcome"], end["reason"] and end["reason"].replace("\0", "")
        if job.outcome in GOES_ON and job.state in (State.STARTING, State.RUNNING):
            self._set_status(Status(State.STARTING, f"restarting: {job.failure}"))

    def _rewind(self, step: int) -> None:
        self._flush()
        job, schedule = self._job, BatchSpec(**self._job.spec["batch"]).batch_schedule()
        replayed = (EventRow.job_id == job.id, EventRow.kind == "metrics", EventRow.step > step)
        self._session.connection().execute(update(EventRow).where(*replayed).values(abandoned=True))
        job.step, job.consumed_samples, job.loss = step, schedule.samples_after(step), None
        job.global_batch_size = job.consumed_samples - schedule.samples_after(step - 1) if step else None
        self._unchanged_until = min(self._unchanged_until, step)
