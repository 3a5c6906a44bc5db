"""Routes that go on from a job's checkpoint with other settings: resumes, branches, and previews of both."""

from contextlib import suppress
from typing import Any, NamedTuple

from fastapi import APIRouter, Response, status

from tiercel.data.preparation import find_tokenizer, stored_tokenizer, with_tokenizer
from tiercel.plan.phases import rate_jumps
from tiercel.plan.preview import Preview, preview
from tiercel.runs.branches import create_branch
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Manifest
from tiercel.spec.errors import InputError
from tiercel.spec.history import join
from tiercel.spec.job import JobSpec
from tiercel.spec.overrides import with_overrides
from tiercel_service.api.context import Document, Service, ServiceDep, Writer, described_body
from tiercel_service.api.jobs import IdempotencyKey, created, stored_job
from tiercel_service.api.schemas import Branch, ChangedJob, Job, Resume
from tiercel_service.jobs.ingest import ingest
from tiercel_service.jobs.lifecycle import Conflict, after_resume
from tiercel_service.jobs.records import enqueue, made_before, new_job, resume_job, status_of
from tiercel_service.store.queries import get_job
from tiercel_service.store.tables import JobRow

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"])

_INGEST_WHILE_ASKED_S = 1  # the scheduler brings in the rest of a long inherited curve
_BRANCH_BODY = described_body("Branch", {"step": 500, "overrides": {"optimizer": {"lr": 1e-4}}}, required=False)


class _Change(NamedTuple):
    earlier: JobSpec
    spec: JobSpec
    step: int
    manifest: Manifest | None


def _folder(service: Service, job: JobRow) -> RunFolder:
    return RunFolder(service.settings.run_dir(job.id))


def _checkpoint_step(folder: RunFolder, step: int | None) -> int:
    try:
        return folder.checkpoint(step).step
    except InputError as error:
        raise Conflict(str(error).replace(str(folder), "the job")) from None


def _changed(service: Service, job: JobRow, overrides: dict[str, Any], step: int) -> _Change:
    folder, document = _folder(service, job), with_overrides(job.spec, overrides, step)
    if not folder.exists():
        earlier = JobSpec.restore(job.spec)
        return _Change(earlier, join(earlier, service.validate(document), 0), 0, None)
    earlier = (manifest := folder.read_manifest()).spec
    spec = with_tokenizer(service.validate(document, earlier), stored_tokenizer(folder), earlier)
    spec = spec.also_skipping(manifest.rollbacks).resolve(gpus_available=False, previous=earlier)
    return _Change(earlier, join(earlier, spec, step), step, manifest)


def _newest_step(folder: RunFolder) -> int:
    return max(folder.checkpoint_steps(), default=0) if folder.exists() else 0


def _with_warnings(job: Job) -> ChangedJob:
    course = JobSpec.restore(job.spec).course
    return ChangedJob(**job.model_dump(), warnings=list(rate_jumps(course, job.parent_step or 0)))


@router.post("/preview", openapi_extra=_BRANCH_BODY)
def preview_change(service: ServiceDep, job_id: str, document: Document) -> Preview:
    """What a branch or a resume with these overrides would do to the rate, the batch, the mix and the epochs."""
    request, folder = Branch.parse(document), _folder(service, job := stored_job(service, job_id))
    step = _checkpoint_step(folder, request.step) if request.step else _newest_step(folder)
    earlier, spec, step, manifest = _changed(service, job, request.overrides, step)
    tokenizer = stored_tokenizer(folder) if manifest else find_tokenizer(spec)
    earlier, spec = (earlier, spec) if manifest else (with_tokenizer(each, tokenizer) for each in (earlier, spec))
    return preview(earlier, spec, step, manifest, tokenizer)


@router.post("/resume", openapi_extra=described_body("Resume", {"overrides": {"workers.count": 16}}, required=False))
def resume(service: ServiceDep, caller: Writer, job_id: str, document: Document) -> ChangedJob:
    """Queue a paused or failed job again. Overrides that change its result begin a phase at its newest checkpoint."""
    caller.require_owner_of(job := stored_job(service, job_id))
    after_resume(status_of(job))
    if not (folder := _folder(service, job)).exists() and job.step:
        raise Conflict(f"the run folder {folder} has been deleted; restore it, or submit a new job")
    step = min(_newest_step(folder), job.total_steps - 1)  # it may have failed after its last save
    spec = _changed(service, job, Resume.parse(document).overrides, step).spec
    with service.database.writing() as session:
        resume_job(session, job := get_job(session, job_id), spec)
    return ChangedJob(**Job.model_validate(job).model_dump(), warnings=list(rate_jumps(spec.course, step)))


@router.post("/branch", status_code=status.HTTP_201_CREATED, openapi_extra=_BRANCH_BODY)
def branch_job(
    service: ServiceDep,
    caller: Writer,
    job_id: str,
    document: Document,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> ChangedJob:
    """Queue a job of your own that starts from a checkpoint of this one, with its curve so far."""
    request, parent = Branch.parse(document), stored_job(service, job_id)
    job = new_job(caller.user, idempotency_key, [parent.id, request.step, repr(request.overrides)])
    with service.database.reading() as session:
        if earlier := made_before(session, job):
            return _with_warnings(created(earlier, response))
    origin, folder = _folder(service, parent), _folder(service, job)
    spec = _changed(service, parent, request.overrides, step := _checkpoint_step(origin, request.step)).spec
    queued = None
    try:
        job.parent, job.parent_step, job.attempt = parent.id, step, create_branch(origin, step, folder, spec)
        job.step, job.consumed_samples = step, spec.course.after(step).samples
        with service.database.writing() as session:
            queued = enqueue(session, job, spec)
    finally:
        if queued is not job:
            with suppress(OSError):
                folder.place.delete_all()
    with suppress(OSError):
        ingest(service.database, queued, _folder(service, queued), for_s=_INGEST_WHILE_ASKED_S)
    return _with_warnings(created(stored_job(service, queued.id), response))
