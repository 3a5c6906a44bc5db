"""Routes for sweeps: jobs that differ in a grid of values."""

import secrets
import time
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from typing import Annotated

from fastapi import APIRouter, Query, Response, status
from sqlalchemy import select
from sqlalchemy.orm import Session

from tiercel.plan.phases import rate_jumps
from tiercel.spec.documents import merge_overrides
from tiercel.spec.job import JobSpec
from tiercel_service.api.context import Document, Service, ServiceDep, Writer, described_body
from tiercel_service.api.continuing import branched, checkpoint_step, continuation
from tiercel_service.api.grids import NewSweep, Point, differing_batches, specs_of
from tiercel_service.api.jobs import IdempotencyKey, stored_job
from tiercel_service.api.schemas import SPEC_EXAMPLE, Job, Sweep, SweepPage, SweepsQuery
from tiercel_service.jobs import requests
from tiercel_service.jobs.lifecycle import Conflict, State
from tiercel_service.jobs.records import digest_of, made_before, new_job
from tiercel_service.jobs.requests import Caller, Forbidden
from tiercel_service.store.queries import get_sweep
from tiercel_service.store.tables import JobRow, SweepRow

router = APIRouter(prefix="/sweeps", tags=["sweeps"])

_BODY = described_body("NewSweep", {"spec": SPEC_EXAMPLE, "grid": {"optimizer.lr": [1e-4, 3e-4, 1e-3]}})


def _jobs_of(session: Session, sweep: SweepRow) -> list[JobRow]:
    query = select(JobRow).filter_by(sweep=sweep.id)
    return list(session.scalars(query.order_by(JobRow.val_loss.asc().nulls_last(), JobRow.number)))


def _shown(session: Session, sweep: SweepRow) -> Sweep:
    jobs = [Job.model_validate(job) for job in _jobs_of(session, sweep)]
    columns = {key: getattr(sweep, key) for key in Sweep.model_fields if key not in ("jobs", "points")}
    return Sweep(**columns, jobs=jobs, points={job.id: sweep.points[job.id] for job in jobs})


def _make(service: Service, caller: Caller, request: NewSweep, sweep: SweepRow) -> SweepRow:
    parent = None if request.job is None else stored_job(service, request.job)
    step = checkpoint_step(service.folder(parent), request.step) if parent else 0

    def spec_at(point: Point) -> JobSpec:
        document = deepcopy(request.spec or {})
        merge_overrides(document, deepcopy(request.overrides))
        merge_overrides(document, deepcopy(point), replace=True)
        return continuation(service, parent, document, step).spec if parent else service.validate(document)

    specs = specs_of(request, spec_at)
    jobs = [(new_job(caller.user, None, None), spec) for spec in specs]
    jumps = dict.fromkeys(jump for spec in specs for jump in rate_jumps(spec.course, step))
    sweep.points = {job.id: point for (job, _), point in zip(jobs, request.points, strict=True)}
    sweep.grid, sweep.warnings = request.grid, [*differing_batches(specs, step), *jumps]
    sweep.parent, sweep.parent_step = (parent.id, step) if parent else (None, None)
    with branched(service, parent, step, jobs) if parent else nullcontext(), service.database.writing() as session:
        if earlier := made_before(session, sweep):
            return earlier
        session.add(sweep)
        for job, spec in jobs:
            job.sweep = sweep.id
            requests.submit(session, caller, job, spec, sweep=sweep.id)
    return sweep


@router.post("", status_code=status.HTTP_201_CREATED, openapi_extra=_BODY)
def submit_sweep(
    service: ServiceDep, caller: Writer, document: Document, response: Response, idempotency_key: IdempotencyKey = None
) -> Sweep:
    """Queue a job for each point of the grid, from a spec or from a job's checkpoint: all of them, or none."""
    request = NewSweep.parse(document)
    sweep = SweepRow(id=f"sweep-{secrets.token_hex(6)}", owner=caller.user, created_at=time.time())
    sweep.idempotency_key, sweep.submitted_digest = idempotency_key, digest_of(repr(request))
    with service.database.reading() as session:
        earlier = made_before(session, sweep)
    sweep = earlier or _make(service, caller, request, sweep)
    response.headers["Location"] = f"/sweeps/{sweep.id}"
    return read_sweep(service, sweep.id)


@router.get("")
def list_sweeps(service: ServiceDep, query: Annotated[SweepsQuery, Query()]) -> SweepPage:
    """Newest first. Pass `next` as `after` for the following page."""
    older = select(SweepRow).where(SweepRow.number < (2**63 - 1 if query.after is None else query.after))
    with service.database.reading() as session:
        rows = session.scalars(older.order_by(SweepRow.number.desc()).limit(query.limit + 1)).all()
        cursor = str(rows[-2].number) if len(rows) > query.limit else None
        return SweepPage(sweeps=[_shown(session, row) for row in rows[: query.limit]], next=cursor)


@router.get("/{sweep_id}")
def read_sweep(service: ServiceDep, sweep_id: str) -> Sweep:
    """Its jobs come lowest `val_loss` first, and those without one last."""
    with service.database.reading() as session:
        return _shown(session, get_sweep(session, sweep_id))


def _change(service: Service, caller: Caller, sweep_id: str, act: Callable[[Session, Caller, JobRow], None]) -> Sweep:
    """Each of its jobs whose state, limits and admin allow it. A refusal is raised only if no job has changed."""
    with service.database.writing() as session:
        caller.require_owner_of(sweep := get_sweep(session, sweep_id))
        refusals, has_changed = [], False
        for job in _jobs_of(session, sweep):
            try:
                act(session, caller, job)
            except Conflict:
                continue
            except Forbidden as refusal:
                refusals.append(refusal)
            else:
                has_changed = True
        if refusals and not has_changed:
            raise refusals[0]
    return read_sweep(service, sweep_id)


def _resume_if_paused(session: Session, caller: Caller, job: JobRow) -> None:
    if job.state != State.PAUSED:
        raise Conflict(f"the job is {job.state}")
    requests.resume(session, caller, job, JobSpec.restore(job.spec))


@router.post("/{sweep_id}/pause")
def pause_sweep(service: ServiceDep, caller: Writer, sweep_id: str) -> Sweep:
    return _change(service, caller, sweep_id, requests.pause)


@router.post("/{sweep_id}/resume")
def resume_sweep(service: ServiceDep, caller: Writer, sweep_id: str) -> Sweep:
    """Its paused jobs. A failed one is resumed by itself."""
    return _change(service, caller, sweep_id, _resume_if_paused)


@router.post("/{sweep_id}/cancel")
def cancel_sweep(service: ServiceDep, caller: Writer, sweep_id: str) -> Sweep:
    return _change(service, caller, sweep_id, requests.cancel)
