"""Jobs through POST /jobs, the embedded Ray and Ray Train workers."""

import os
import signal
import subprocess
import threading
from contextlib import suppress
from itertools import groupby

import psutil
import pytest
from torch.testing import assert_close

from tests.service.running import RunningService
from tests.support import (
    DRILL,
    RAMP_SAMPLES,
    RAMP_SIZES,
    TIERCEL,
    assert_all_end,
    assert_same_run,
    assert_undisturbed,
    column,
    curve,
    document,
    events,
    reached,
    results,
    run_job,
    spec_file,
    tiercel,
    weights,
    worker,
)
from tests.tracing import assert_only_loopback, traced

pytestmark = pytest.mark.ray

TWO = ("workers.count=2", "workers.cpus=0.5")
LONG = ("train.max_steps=100000", "train.val_every=0")


@pytest.fixture
def traced_service(tmp_path, text, gate):
    home = tmp_path / "a home's path"
    with RunningService(home, text.parent, prefix=traced(tmp_path / "trace"), env=gate.env()) as running:
        yield running
        assert running.stop() == 0
    assert "Traceback" not in running.log, running.log
    assert_only_loopback(tmp_path / "trace")


def test_two_workers_stream_the_ramp_live_on_loopback_alone(traced_service, gate, text, tmp_path):
    service = traced_service
    gate.close_after(1)
    response = service.http.post("/jobs", json=document(text.name, *TWO))
    job = response.json()
    assert (response.status_code, response.headers["Location"]) == (201, f"/jobs/{job['id']}")

    seen, logged_by_then = [], []
    for event in service.client.events(job["id"]):
        seen.append(event)
        if event.kind == "metrics":
            logged_by_then.append(len(curve(service.home / "runs" / job["id"])))
            gate.open()
    streamed = [event.data for event in seen if event.kind == "metrics"]
    states = groupby(e.data["state"] for e in seen if e.kind == "state")  # a new reason repeats the state
    assert [state for state, _ in states] == ["queued", "starting", "running", "succeeded"]
    assert (column(streamed, "global_batch_size"), column(streamed, "consumed_samples")) == (RAMP_SIZES, RAMP_SAMPLES)
    assert {(record["attempt"], record["workers"]) for record in streamed} == {(1, 2)}
    assert logged_by_then[0] == 1, "the first step arrived only after later ones"
    assert [event.data["step"] for event in seen if event.kind == "checkpoint"] == [4, 6, 8, 10]
    assert list(service.client.metrics(job["id"])) == streamed
    assert list(service.client.events(job["id"], after=seen[6].id)) == seen[7:]
    job = service.client.job(job["id"])
    assert (job["step"], job["consumed_samples"], job["global_batch_size"], job["attempt"]) == (10, 88, 16, 1)
    assert job["spec"]["precision"]["mode"] == "32"

    assert_same_run(streamed, run_job(tmp_path / "one worker", text), 1e-5)


def test_workers_go_on_into_the_next_phase_and_a_killed_one_is_replaced(tmp_path, text, gate, undisturbed):
    run_dir, spec = tmp_path / "run", spec_file(tmp_path, text, *DRILL, "phases=[{until_step: 5}, {}]")
    gate.close_after(7)
    with subprocess.Popen([*TIERCEL, "train", spec, "--run-dir", run_dir], env=os.environ | gate.env()) as driver:
        reached(run_dir, 7)
        victim = worker(run_dir, 1)
        assert victim.cmdline()[0].startswith("ray::RayTrainWorker")
        victim.kill()
        gate.open()
    assert driver.returncode == 0
    ends = [(end["outcome"], end["reason"]) for end in events(run_dir, "end")]
    assert ends == [("next_phase", "phase 1 begins"), ("lost", "worker 1 died"), ("succeeded", None)]
    first, second, third = ({pid for _, pid in joined["processes"]} for joined in events(run_dir, "joined"))
    assert (first == second, first & third) == (True, set())
    assert_undisturbed(run_dir, undisturbed)


@pytest.mark.thorough
def test_a_job_outlives_the_death_of_every_part(tmp_path, text, gate, undisturbed):
    """Each dies at step 14 of 20, in a ramp, until the service itself is killed and then stopped."""

    def named(title):
        for process in first.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if title in " ".join(process.cmdline()):
                    return process
        return pytest.fail(f"no process is named {title}")

    gate.close_after(14)
    with RunningService(tmp_path / "home", text, env=gate.env()) as first:
        job = first.client.submit(document(text, *DRILL, "train.max_restarts=5", "train.stall_timeout_s=10"))
        run_dir, port, watched = first.home / "runs" / job["id"], first.url.rpartition(":")[2], []
        watcher = threading.Thread(target=lambda: watched.extend(first.client.events(job["id"])), daemon=True)
        watcher.start()
        blows = [
            lambda: worker(run_dir, 1).kill,
            lambda: worker(run_dir, 0).suspend,
            lambda: named("ray::RayTrainWorker").kill,
            lambda: named("-m tiercel_service drive").kill,
            lambda: named("gcs_server").kill,
        ]
        seen = set()
        for attempt, aim in enumerate(blows, 1):
            reached(run_dir, 1, attempt)
            strike = aim()
            seen.update(first.process.children(recursive=True))
            reached(run_dir, 14, attempt)
            strike()
        reached(run_dir, 1, 6)
        first.stop(signal.SIGKILL)
    assert_all_end(list(seen))

    with RunningService(first.home, text, port=port) as second:
        second.wait_until(job, lambda job: job["attempt"] == 7)
        second.stop(signal.SIGINT)
    with RunningService(first.home, text, port=port) as third:
        third.wait_until(job, lambda job: job["state"] == "succeeded")
        assert results(third.client.metrics(job["id"])) == results(curve(undisturbed))
        watcher.join(60)
        assert watched == list(third.client.events(job["id"]))
    assert_close(weights(run_dir), weights(undisturbed), atol=0, rtol=0)
    reasons = "\n".join(event.data["reason"] or "" for event in watched if event.kind == "state")
    for cause in ("worker 1 died", "frozen: worker 0", "driver died"):
        assert cause in reasons
    assert {event.data["step"] for event in watched if event.kind == "rewind"} <= {5, 10, 15}


@pytest.mark.thorough
def test_the_demo_learns():
    run = tiercel("demo")
    assert run.returncode == 0, run.stderr
    assert "batch 24" in run.stderr
    first, last = (float(word) for word in run.stdout.split()[4:7:2])
    assert last < 2 < 5 < first
