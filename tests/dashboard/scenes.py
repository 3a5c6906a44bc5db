"""Jobs in the states that the pages have to show."""

import json
import random
import time

from tests.service.helpers import catch_up, submit
from tests.support import record, run_job
from tiercel_service.db.queries import get_job
from tiercel_service.jobs.lifecycle import State, Status
from tiercel_service.jobs.records import set_status


def move(service, job, state, reason=None):
    """Put a job into a state, as the scheduler would."""
    with service.database.writing() as session:
        set_status(session, get_job(session, job), Status(State(state), reason))


def trained(api, service, text, *keys, job=None, **options):
    """Train a job without Ray, and have the service read its events."""
    job = job or submit(api, *keys).json()["id"]
    move(service, job, "starting")
    run_job(service.settings.run_dir(job), text, *keys, **options)
    catch_up(service, job)
    move(service, job, "paused" if "stop_at" in options else "succeeded")
    return job


def long_run(api, service, text, steps, odd):
    """Fake a running job: train two steps, and repeat the second with noise. `odd` overrides some steps' metrics."""
    keys = (f"train={{max_steps: {steps + 1}, val_every: 0}}", "batch.rampup_batch_size=null")
    job = trained(api, service, text, *keys, stop_at=2)
    rng = random.Random(0)
    real = api.get(f"/jobs/{job}/metrics").json()["metrics"][1]
    began = time.time() - 600 - steps

    def at(step):
        counts = {"step": step, "time": began + step, "consumed_samples": 16 * step, "consumed_tokens": 512 * step}
        noisy = {"loss": 2 + rng.gauss(0, 0.02), "grad_norm": rng.uniform(0.9, 1.1)}
        return "metrics", real | counts | noisy | odd.get(step, {})

    record(service.settings.run_dir(job), *map(at, range(3, steps + 1)))
    catch_up(service, job)
    move(service, job, "running")
    return job


def tuned(api, service, text, folder):
    """Train a job with phases, two sources, a task, and records that have a loss mask."""
    records = ({"prompt": f"{n} twice is ", "completion": str(2 * n)} for n in range(400))
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, records)))
    (folder / "quiz.jsonl").write_text(json.dumps({"context": "2 times 2 is ", "choices": ["4", "x"], "answer": 0}))
    sources = f"[{{path: {text}, weight: 1}}, {{path: {folder}/sums.jsonl, kind: completion, weight: 1}}]"
    phases = "phases=[{name: first, until_step: 6}, {name: anneal, optimizer: {lr: 1e-3}}]"
    return trained(
        api, service, text, f"data.sources={sources}", f"data.tasks=[{folder}/quiz.jsonl]", phases, "train.val_every=2"
    )


def swept(api, service, text, rates):
    """Submit a sweep over learning rates, and train its jobs."""
    model = submit(api, "name=rates").json()["id"]
    spec = api.get(f"/jobs/{model}").json()["spec"]
    api.delete(f"/jobs/{model}")
    sweep = api.post("/sweeps", json={"spec": spec, "grid": {"optimizer.lr": rates}}).json()
    for job, point in sweep["points"].items():
        trained(api, service, text, "name=rates", f"optimizer.lr={point['optimizer.lr']}", job=job)
    return sweep
