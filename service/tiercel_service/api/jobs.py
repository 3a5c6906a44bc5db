"""Routes that submit, list, get, pause, resume and cancel jobs."""

from copy import deepcopy
from typing import Annotated

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response, status

from tiercel.spec.documents import anchor_paths, merge_overrides, parse_document
from tiercel.spec.errors import SpecError
from tiercel.spec.job import JobSpec
from tiercel.spec.resuming import forbidden_changes
from tiercel.spec.text import decode_text
from tiercel.spec.validation import validate_spec
from tiercel_service.api.context import Caller, ServiceDep
from tiercel_service.api.schemas import Job, JobPage, JobsQuery, Resume
from tiercel_service.jobs.lifecycle import after_cancel, after_pause, after_resume
from tiercel_service.jobs.records import create_job, resume_job, set_status, status_of
from tiercel_service.store.queries import get_job, newest_jobs

MAX_BODY_BYTES = 2**20

router = APIRouter(prefix="/jobs", tags=["jobs"])

# The body is read by hand, because it may be YAML; this describes it.
_SPEC_SCHEMA = {"schema": {"$ref": "#/components/schemas/JobSpec"}}
_SPEC_BODY = {
    "required": True,
    "content": dict.fromkeys(("application/json", "application/yaml"), _SPEC_SCHEMA),
}


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"a spec may have at most {MAX_BODY_BYTES} bytes")
    return bytes(body)


@router.post("", status_code=status.HTTP_201_CREATED, openapi_extra={"requestBody": _SPEC_BODY})
def submit_job(
    service: ServiceDep,
    caller: Caller,
    body: Annotated[bytes, Depends(_body)],
    response: Response,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=256)] = None,
) -> Job:
    """Queue a job. A bad spec gets all its problems in one 422."""
    document = parse_document(decode_text(body, "the request body"), "the request body")
    anchor_paths(document, service.data_roots[0])
    spec = validate_spec(document, service.data_roots)
    with service.database.writing() as session:
        job = create_job(session, spec, caller, idempotency_key)
    response.headers["Location"] = f"/jobs/{job.id}"
    return Job.model_validate(job)


@router.get("")
def list_jobs(service: ServiceDep, query: Annotated[JobsQuery, Query()]) -> JobPage:
    """Newest first. Pass `next` as `after` for the following page."""
    with service.database.reading() as session:
        rows = newest_jobs(session, limit=query.limit + 1, before=query.after, state=query.state, name=query.name)
    page = rows[: query.limit]
    cursor = str(page[-1].number) if len(rows) > query.limit else None
    return JobPage(jobs=[Job.model_validate(row) for row in page], next=cursor)


@router.get("/{job_id}")
def read_job(service: ServiceDep, job_id: str) -> Job:
    with service.database.reading() as session:
        return Job.model_validate(get_job(session, job_id))


@router.post("/{job_id}/cancel")
def cancel_job(service: ServiceDep, job_id: str) -> Job:
    """A running job saves at its next step boundary, and is `stopping` until then."""
    with service.database.writing() as session:
        job = get_job(session, job_id)
        set_status(session, job, after_cancel(status_of(job)))
    return Job.model_validate(job)


@router.post("/{job_id}/pause")
def pause_job(service: ServiceDep, job_id: str) -> Job:
    """A running job saves at its next step boundary, and is `stopping` until then."""
    with service.database.writing() as session:
        job = get_job(session, job_id)
        set_status(session, job, after_pause(status_of(job)))
    return Job.model_validate(job)


@router.post("/{job_id}/resume")
def resume(service: ServiceDep, job_id: str, body: Resume | None = None) -> Job:
    """Queue a paused or failed job again. The overrides may change only what leaves its result alone."""
    with service.database.reading() as session:
        job = get_job(session, job_id)
    after_resume(status_of(job))
    merge_overrides(document := deepcopy(job.spec), body.overrides if body else {})
    anchor_paths(document, service.data_roots[0])
    spec = validate_spec(document, service.data_roots)
    if problems := list(forbidden_changes(JobSpec.model_validate(job.spec), spec)):
        raise SpecError(problems)
    with service.database.writing() as session:
        resume_job(session, job := get_job(session, job_id), spec)
    return Job.model_validate(job)
