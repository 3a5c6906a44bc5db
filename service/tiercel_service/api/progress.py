"""Routes that show how a job is doing: metrics, events, logs, samples and capacity advice."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event

from tiercel.data.inspection import ShownStep, show_step
from tiercel.data.preparation import stored_tokenizer
from tiercel.runs.capacity import CapacityAdvice, advise
from tiercel.runs.folder import RunFolder
from tiercel.spec.batch import BatchSpec
from tiercel.spec.errors import InputError
from tiercel_service.api.context import Service, ServiceDep
from tiercel_service.api.schemas import Checkpoint, Checkpoints, MetricsPage, MetricsQuery, StepsQuery
from tiercel_service.jobs.attempts import read_logs
from tiercel_service.jobs.lifecycle import FINISHED, Conflict
from tiercel_service.store.queries import events_after, get_job, metrics_after
from tiercel_service.store.tables import EventRow

_POLL_S = 0.1
_KEEPALIVE_S = 15
_EVENTS_PER_READ = 500

router = APIRouter(prefix="/jobs/{job_id}", tags=["progress"])


@router.get("/metrics")
def read_metrics(service: ServiceDep, job_id: str, query: Annotated[MetricsQuery, Query()]) -> MetricsPage:
    """The true curve after step `after`: each step once. With `attempt`, all that one attempt recorded."""
    with service.database.reading() as session:
        get_job(session, job_id)
        rows = metrics_after(session, job_id, query.after, query.limit + 1, query.attempt)
    page = rows[: query.limit]
    cursor = str(page[-1].step) if len(rows) > query.limit else None
    return MetricsPage(metrics=[row.data for row in page], next=cursor)


@router.get("/checkpoints")
def list_checkpoints(service: ServiceDep, job_id: str) -> Checkpoints:
    """Those on disk, oldest first."""
    with service.database.reading() as session:
        job = get_job(session, job_id)
    folder, schedule = RunFolder(service.settings.run_dir(job.id)), BatchSpec(**job.spec["batch"]).batch_schedule()
    found = []
    for step in folder.checkpoint_steps():
        with suppress(FileNotFoundError):  # it has just been pruned
            path, samples = folder.checkpoint(step), schedule.samples_after(step)
            size, saved_at = sum(file.stat().st_size for file in path.iterdir()), path.stat().st_mtime
            found.append(Checkpoint(step=step, consumed_samples=samples, bytes=size, time=saved_at, path=str(path)))
    return Checkpoints(checkpoints=found)


@router.get("/capacity")
def read_capacity(service: ServiceDep, job_id: str, query: Annotated[StepsQuery, Query()]) -> CapacityAdvice:
    """What other capacity factors would have dropped and wasted in each MoE layer. 409 without such steps."""
    with _started_run(service, job_id) as folder:
        return advise(folder, query.from_step, query.to_step)


@router.get("/steps/{step}/samples")
def read_samples(service: ServiceDep, job_id: str, step: int) -> ShownStep:
    """The text, source and document of each sample of any step, past or future, once the job has started."""
    with _started_run(service, job_id) as folder:
        spec, data, _ = folder.read_manifest()
        if not 1 <= step <= spec.total_steps:
            raise HTTPException(404, f"there is no step {step}; this job has steps 1 to {spec.total_steps}")
        return show_step(spec, data, stored_tokenizer(folder), step)


@contextmanager
def _started_run(service: Service, job_id: str) -> Iterator[RunFolder]:
    with service.database.reading() as session:
        folder = RunFolder(service.settings.run_dir(get_job(session, job_id).id))
    if not folder.exists():
        raise Conflict("the job has not started; ask again once it has")
    try:
        yield folder
    except InputError as error:
        raise Conflict(str(error)) from None


@router.get("/logs", response_class=PlainTextResponse)
def read_job_logs(service: ServiceDep, job_id: str) -> StreamingResponse:
    """What the job's driver and workers have printed, attempt after attempt."""
    with service.database.reading() as session:
        job = get_job(session, job_id)
    logs = read_logs(RunFolder(service.settings.run_dir(job.id)), job.attempt)
    return StreamingResponse(logs, media_type="text/plain", headers={"X-Content-Type-Options": "nosniff"})


@router.get("/events", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
def stream_events(
    service: ServiceDep, job_id: str, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> EventSourceResponse:
    """Server-sent events from the start or from `Last-Event-ID`, then live until the job ends."""
    with service.database.reading() as session:
        get_job(session, job_id)
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return EventSourceResponse(_follow(service, job_id, last_event_id), headers=unbuffered)


def _read(service: Service, job_id: str, after: int) -> tuple[Sequence[EventRow], bool]:
    with service.database.reading() as session:
        return events_after(session, job_id, after, _EVENTS_PER_READ), get_job(session, job_id).state in FINISHED


async def _follow(service: Service, job_id: str, after: int) -> AsyncIterator[bytes]:
    """Each reader keeps its own cursor into the database, so a slow one delays nobody and misses nothing."""
    sent_at = time.monotonic()
    while not service.closing.is_set():
        rows, is_finished = await run_in_threadpool(_read, service, job_id, after)
        if rows:
            after, sent_at = rows[-1].id, time.monotonic()
            yield b"".join(format_sse_event(data_str=json.dumps(r.data), event=r.kind, id=str(r.id)) for r in rows)
        elif is_finished:
            return
        elif time.monotonic() - sent_at > _KEEPALIVE_S:
            sent_at = time.monotonic()
            yield KEEPALIVE_COMMENT
        else:
            await asyncio.sleep(_POLL_S)
    yield format_sse_event(retry=1000)  # the job has not ended: come back
