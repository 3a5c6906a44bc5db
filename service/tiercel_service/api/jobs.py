"""Routes that make, list, change and delete jobs."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response, status
from sqlalchemy import Row

from tiercel.data.preparation import stored_tokenizer, with_tokenizer
from tiercel.runs.branches import create_branch
from tiercel.runs.folder import RunFolder
from tiercel.spec.branching import branch_spec, with_overrides
from tiercel.spec.errors import InputError, SpecError
from tiercel.spec.job import JobSpec
from tiercel.spec.resuming import forbidden_changes
from tiercel_service.api.context import Caller, Document, Service, ServiceDep, Writer, described_body
from tiercel_service.api.schemas import SPEC_EXAMPLE, Branch, Job, JobPage, JobsQuery, Resume, page_of
from tiercel_service.jobs.ingest import ingest
from tiercel_service.jobs.lifecycle import ON_CLUSTER, Conflict, Status, after_cancel, after_pause, after_resume
from tiercel_service.jobs.records import enqueue, erase, made_before, new_job, resume_job, set_status, status_of
from tiercel_service.store.queries import get_job, newest_jobs
from tiercel_service.store.tables import JobRow

router = APIRouter(prefix="/jobs", tags=["jobs"])

_Key = Annotated[str | None, Header(min_length=1, max_length=256, pattern=r"^[ -~]+$")]

_INGEST_WHILE_ASKED_S = 1  # the scheduler brings in the rest of a long inherited curve


def _created(job: JobRow, response: Response) -> Job:
    response.headers["Location"] = f"/jobs/{job.id}"
    return Job.model_validate(job)


def _read(service: Service, job_id: str) -> JobRow:
    with service.database.reading() as session:
        return get_job(session, job_id)


@router.post("", status_code=status.HTTP_201_CREATED, openapi_extra=described_body("JobSpec", SPEC_EXAMPLE))
def submit_job(
    service: ServiceDep, caller: Writer, document: Document, response: Response, idempotency_key: _Key = None
) -> Job:
    """Queue a job. A bad spec gets all its problems in one 422."""
    spec = service.validate(document)
    job = new_job(caller.user, idempotency_key, spec.model_dump(mode="json"))
    with service.database.writing() as session:
        job = enqueue(session, job, spec)
    return _created(job, response)


def _listed(job: Row[Any]) -> str:
    """Parsing the specs only to write them again would be most of a page's cost."""
    others = json.dumps({key: getattr(job, key) for key in Job.model_fields if key != "spec"})
    return f'{others[:-1]}, "spec": {job.spec}}}'


@router.get("", response_model=JobPage)
def list_jobs(service: ServiceDep, query: Annotated[JobsQuery, Query()]) -> Response:
    """Newest first. Pass `next` as `after` for the following page. A `label` is key=value, and may be repeated."""
    columns = query.model_dump(include={"state", "name", "owner", "parent"}, exclude_none=True)
    labels = [(key, value) for key, _, value in (label.partition("=") for label in query.label)]
    with service.database.reading() as session:
        rows = newest_jobs(session, query.limit + 1, query.after, columns, labels)
    page = rows[: query.limit]
    cursor = str(page[-1].number) if len(rows) > query.limit else None
    return page_of("jobs", map(_listed, page), cursor)


@router.get("/{job_id}")
def read_job(service: ServiceDep, job_id: str) -> Job:
    return Job.model_validate(_read(service, job_id))


def _change(service: Service, caller: Caller, job_id: str, after: Callable[[Status], Status]) -> Job:
    with service.database.writing() as session:
        caller.require_owner_of(job := get_job(session, job_id))
        set_status(session, job, after(status_of(job)))
    return Job.model_validate(job)


@router.post("/{job_id}/cancel")
def cancel_job(service: ServiceDep, caller: Writer, job_id: str) -> Job:
    """A running job saves at its next step boundary, and is `stopping` until then."""
    return _change(service, caller, job_id, after_cancel)


@router.post("/{job_id}/pause")
def pause_job(service: ServiceDep, caller: Writer, job_id: str) -> Job:
    """A running job saves at its next step boundary, and is `stopping` until then."""
    return _change(service, caller, job_id, after_pause)


@router.post(
    "/{job_id}/resume", openapi_extra=described_body("Resume", {"overrides": {"workers.count": 16}}, required=False)
)
def resume(service: ServiceDep, caller: Writer, job_id: str, document: Document) -> Job:
    """Queue a paused or failed job again. The overrides may change only what leaves its result alone."""
    caller.require_owner_of(job := _read(service, job_id))
    after_resume(status_of(job))
    if job.step and not (folder := RunFolder(service.settings.run_dir(job.id))).exists():
        raise Conflict(f"the run folder {folder} has been deleted; restore it, or submit a new job")
    stored = JobSpec.restore(job.spec)
    spec = service.validate(with_overrides(job.spec, Resume.parse(document).overrides), stored if job.step else None)
    if problems := list(forbidden_changes(stored, spec)):
        raise SpecError(problems)
    with service.database.writing() as session:
        resume_job(session, job := get_job(session, job_id), spec)
    return Job.model_validate(job)


@router.post(
    "/{job_id}/branch",
    status_code=status.HTTP_201_CREATED,
    openapi_extra=described_body("Branch", {"step": 500, "overrides": {"optimizer": {"lr": 1e-4}}}, required=False),
)
def branch_job(
    service: ServiceDep,
    caller: Writer,
    job_id: str,
    document: Document,
    response: Response,
    idempotency_key: _Key = None,
) -> Job:
    """Queue a job of your own that starts from a checkpoint of this one, on the same batches, with its curve so far."""
    request, parent = Branch.parse(document), _read(service, job_id)
    job = new_job(caller.user, idempotency_key, [parent.id, request.step, repr(request.overrides)])
    with service.database.reading() as session:
        if earlier := made_before(session, job):
            return _created(earlier, response)
    origin, folder = (RunFolder(service.settings.run_dir(row.id)) for row in (parent, job))
    try:
        step = origin.checkpoint(request.step).step
    except InputError as error:
        raise Conflict(str(error).replace(str(origin), "the job")) from None
    stored = origin.read_manifest().spec
    spec = service.validate(with_overrides(parent.spec, request.overrides), stored)
    spec = with_tokenizer(spec, stored_tokenizer(origin), stored)
    spec = branch_spec(stored, spec, step).resolve(gpus_available=False, previous=stored)
    queued = None
    try:
        job.parent, job.parent_step, job.attempt = parent.id, step, create_branch(origin, step, folder, spec)
        job.step, job.consumed_samples = step, spec.batch.batch_schedule().samples_after(step)
        with service.database.writing() as session:
            queued = enqueue(session, job, spec)
    finally:
        if queued is not job:
            with suppress(OSError):
                folder.place.delete_all()
    with suppress(OSError):
        ingest(service.database, queued, RunFolder(service.settings.run_dir(queued.id)), for_s=_INGEST_WHILE_ASKED_S)
    return _created(_read(service, queued.id), response)


@router.delete("/{job_id}")
def delete_job(service: ServiceDep, caller: Writer, job_id: str) -> Job:
    """Remove a job that holds no workers, with its curve and its run folder. Its branches stay whole."""
    with service.database.writing() as session:
        caller.require_owner_of(job := get_job(session, job_id))
        if job.state in ON_CLUSTER:
            raise Conflict(f"the job is {job.state}; cancel it, and delete it once it has stopped")
        session.delete(job)
    erase(service.database, job.id, service.settings.run_dir(job.id))
    return Job.model_validate(job)
