"""Jobs through POST /jobs, the embedded Ray and Ray Train workers."""

import json
import signal
import threading

import pytest

from tests.service.running import RunningService
from tests.support import (
    RAMP_SAMPLES,
    RAMP_SIZES,
    assert_same_run,
    column,
    curve,
    document,
    results,
    run_job,
    spec_file,
    tiercel,
    wait_for,
)
from tests.tracing import assert_only_loopback, traced
from tiercel.runs.folder import RunFolder

pytestmark = pytest.mark.ray

TWO = ("workers.count=2", "workers.cpus=0.5")
LONG = ("train.max_steps=100000", "train.val_every=0")


@pytest.fixture(scope="module")
def service(tmp_path_factory, text):
    """Traced from its start to its end, through every job of this module."""
    folder = tmp_path_factory.mktemp("service")
    with RunningService(folder / "a home's path", text.parent, prefix=traced(folder / "trace")) as running:
        yield running
        assert running.stop() == 0
    assert "Traceback" not in running.log, running.log
    assert_only_loopback(folder / "trace")


def test_two_workers_stream_the_ramp_live_and_one_worker_agrees(service, text, tmp_path):
    response = service.http.post("/jobs", json=document(text.name, *TWO))
    job = response.json()
    assert (response.status_code, response.headers["Location"]) == (201, f"/jobs/{job['id']}")

    events, logged_by_then = [], []
    for event in service.client.events(job["id"]):
        events.append(event)
        if event.kind == "metrics":
            logged_by_then.append(len(curve(service.home / "runs" / job["id"])))
    streamed = [event.data for event in events if event.kind == "metrics"]
    assert [e.data["state"] for e in events if e.kind == "state"] == ["queued", "starting", "running", "succeeded"]
    assert (column(streamed, "global_batch_size"), column(streamed, "consumed_samples")) == (RAMP_SIZES, RAMP_SAMPLES)
    assert {(record["attempt"], record["workers"]) for record in streamed} == {(1, 2)}
    assert logged_by_then[0] < 10, "the first step arrived only after the last"
    assert [event.data["step"] for event in events if event.kind == "checkpoint"] == [4, 6, 8, 10]
    assert list(service.client.metrics(job["id"])) == streamed
    assert list(service.client.events(job["id"], after=events[6].id)) == events[7:]
    job = service.client.job(job["id"])
    assert (job["step"], job["consumed_samples"], job["global_batch_size"], job["attempt"]) == (10, 88, 16, 1)
    assert job["spec"]["precision"]["mode"] == "32"

    watched = service.command("submit", spec_file(tmp_path, text), "--watch", "--set", r'name="[bold]one\e"')
    assert watched.returncode == 0, watched.stderr
    assert "batch 16  samples 88" in watched.stderr
    one_worker = watched.stdout.strip()
    assert_same_run(json.loads(service.command("metrics", one_worker).stdout), streamed, 1e-5)
    assert json.loads(service.command("status", one_worker, "--json").stdout)["state"] == "succeeded"
    assert r"[bold]one\x1b" in service.command("jobs").stdout
    assert "saved step 10" in service.command("logs", one_worker).stdout


def test_cancel_saves_and_makes_room(service, text):
    wait_for(lambda: service.http.get("/readyz").is_success, "Ray")
    too_big = service.client.submit(document(text, "workers.count=4096", "priority=9"))
    job = service.wait_until(service.client.submit(document(text, *LONG)), lambda job: job["step"] >= 3)
    assert "the cluster has only" in service.client.job(too_big["id"])["reason"]
    assert service.client.cancel(too_big["id"])["state"] == "cancelled"

    assert json.loads(service.command("cancel", job["id"], "--json").stdout)["state"] == "stopping"
    job = service.wait_until(job, lambda job: job["state"] == "cancelled")
    assert RunFolder(service.home / "runs" / job["id"]).checkpoint_steps()[-1] == job["step"]
    assert service.http.post(f"/jobs/{job['id']}/cancel").status_code == 409
    assert service.command("watch", job["id"]).returncode == 1


def test_a_failed_job_gives_its_real_cause(service, text):
    (text.parent / "short.txt").write_text("short")
    causes = {
        "short.txt has 6 tokens": service.client.submit(document("short.txt", "workers.cpus=0.5")),
        "gradients were not finite": service.client.submit(
            document(text, "optimizer.lr=1e30", "train.max_skipped_steps=2", "workers.cpus=0.5")
        ),
    }
    for cause, job in causes.items():
        assert cause in service.wait_until(job, lambda job: job["state"] == "failed")["reason"]


def test_a_job_outlives_a_stopped_and_a_killed_service(tmp_path, text):
    with RunningService(tmp_path / "home", text) as first:
        job = first.wait_until(first.client.submit(document(text, *LONG)), lambda job: job["step"] >= 10)
        watched = []
        watcher = threading.Thread(target=lambda: watched.extend(first.client.events(job["id"])), daemon=True)
        watcher.start()
        assert first.stop(signal.SIGINT) == 0
    folder, port = RunFolder(first.home / "runs" / job["id"]), first.url.rpartition(":")[2]
    saved = folder.checkpoint_steps()[-1]
    assert len(curve(folder.path)) == saved

    with RunningService(first.home, text, port=port) as second:
        second.wait_until(job, lambda job: job["step"] >= saved + 3)
        second.stop(signal.SIGKILL)
    with RunningService(first.home, text, port=port) as third:
        third.wait_until(job, lambda job: job["attempt"] == 3 and job["state"] == "running")
        third.client.cancel(job["id"])
        job = third.wait_until(job, lambda job: job["state"] == "cancelled")
        records = list(third.client.metrics(job["id"]))
        watcher.join(60)
        assert watched == list(third.client.events(job["id"]))
    assert results(records) == results(run_job(tmp_path / "straight", text, *LONG, stop_at=job["step"]))


def test_the_demo_learns():
    run = tiercel("demo")
    assert run.returncode == 0, run.stderr
    assert "batch 24" in run.stderr
    first, last = (float(word) for word in run.stdout.split()[4:7:2])
    assert last < 2 < 5 < first
