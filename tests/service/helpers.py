from tests.support import document, record
from tiercel.runs.folder import RunFolder
from tiercel_service.db.queries import get_job
from tiercel_service.jobs.ingest import ingest


def as_user(api, user, role):
    token = api.post("/tokens", json={"user": user, "role": role}).json()
    return token, {"headers": {"Authorization": f"Bearer {token['token']}"}}


def submit(api, *overrides, **options):
    return api.post("/jobs", json=document("text", *overrides), **options)


def catch_up(service, job_id):
    with service.database.reading() as session:
        job = get_job(session, job_id)
    ingest(service.database, job, RunFolder(service.settings.run_dir(job_id)))


def record_steps(service, job_id, losses, attempt=1):
    """As a worker would; `losses` is by step."""
    counts = {"attempt": attempt, "global_batch_size": 4, "tokens_per_second": 1.0}
    steps = [{"step": step, "loss": loss, "consumed_samples": 4 * step, **counts} for step, loss in losses.items()]
    record(service.settings.run_dir(job_id), *(("metrics", step) for step in steps))
    catch_up(service, job_id)
