"""Resizing a job, and the commands that wait for a change."""

import json
import random
from contextlib import nullcontext
from types import SimpleNamespace

import httpx
import pytest

from tests.service import test_scheduler
from tests.service.helpers import as_user, submit
from tests.service.running import RunningService
from tests.support import DRILL, column, document, events, record, tiercel_here
from tiercel.data.preparation import find_tokenizer, with_tokenizer
from tiercel.runs.manifest import Manifest
from tiercel_service import Client
from tiercel_service.api import branches
from tiercel_service.cli import jobs as commands
from tiercel_service.jobs.scheduler import Scheduler

on_sqlite = pytest.mark.parametrize("service", ["sqlite"], indirect=True)


class Cluster:
    """The real scheduler, over the model of Ray with two nodes of two CPUs."""

    def __init__(self, api, service):
        self.api, self.service = api, service
        self.world = test_scheduler.World(random.Random(0), service.settings, has_autoscaler=False)
        self.world.nodes, self.world.error_rate = 2, 0
        self.scheduler = Scheduler(service.settings, service.database, self.world)
        self.scheduler.background_tasks.start = lambda _, task: task()

    def job(self, name):
        return self.api.get(f"/jobs/{name}").json()

    def tick(self):
        self.scheduler.tick(self.world)

    def settle(self):
        """Have every driver begin or stop as it was told, and each that has begun take a step."""
        for _ in range(4):
            self.tick()
            for driver in self.world.living():
                had_begun = driver.has_begun
                self.world.advance(driver, may_finish=False)
                if driver.has_begun and not had_begun:
                    counts = {"global_batch_size": 4, "consumed_samples": 4, "tokens_per_second": 1.0}
                    record(driver.folder.place, ("metrics", {"step": driver.attempt, "loss": 1.0, **counts}))
        self.tick()

    def start(self, *keys, **options):
        name = submit(self.api, *keys, **options).raise_for_status().json()["id"]
        self.settle()
        assert self.job(name)["state"] == "running"
        return name

    def resize(self, name, workers, **options):
        return self.api.post(f"/jobs/{name}/resize", json={"workers": workers}, **options)

    def restarts(self, name):
        return [mark for mark in self.api.get(f"/jobs/{name}/history").json()["marks"] if mark["kind"] == "restart"]


@pytest.fixture
def cluster(api, service, monkeypatch):
    def resolved_manifest(spec, *_):
        spec = with_tokenizer(spec, find_tokenizer(spec)).resolve(gpus_available=False)
        return Manifest(spec, {"sources": [], "validation": []}, None)

    monkeypatch.setattr(test_scheduler, "Manifest", resolved_manifest)  # as a real driver stores it
    return Cluster(api, service)


def test_a_running_job_saves_and_goes_on_with_the_new_count_which_is_no_failure(api, cluster):
    name = cluster.start("train.max_restarts=0")
    for count, held in ((3, 3), ([1, 8], 4), (1, 1)):
        stopping = cluster.resize(name, count).json()
        assert (stopping["state"], stopping["spec"]["workers"]["count"]) == ("stopping", count)
        cluster.settle()
        job = cluster.job(name)
        assert (job["state"], job["workers"], job["spec"]["workers"]["count"]) == ("running", held, count)
    assert cluster.resize(name, 1).json()["state"] == "running"  # a repeated request stops nothing
    changes = api.get(f"/jobs/{name}/changes").json()["changes"]
    assert column(changes, "action") == ["submit", "resize", "resize", "resize"]
    assert changes[2]["detail"] == {"before": 3, "workers": [1, 8]}
    assert (cluster.job(name)["attempt"], cluster.restarts(name)) == (4, [])


@on_sqlite
def test_the_start_of_the_driver_that_is_being_stopped_does_not_undo_a_resize(api, cluster):
    name = submit(api).json()["id"]
    cluster.tick()
    (driver,) = cluster.world.living()
    cluster.resize(name, 2).raise_for_status()
    driver.begin()
    cluster.settle()
    assert (cluster.job(name)["state"], cluster.job(name)["workers"]) == ("running", 2)


@on_sqlite
@pytest.mark.parametrize(
    ("count", "status", "message"),
    [
        (3, 422, "3 must be a multiple of parallel.tensor x parallel.pipeline"),
        (0, 422, "expected a number of workers from 1"),
        ("many", 422, "expected a number of workers from 1"),
        (None, 422, "this key is required"),
        ([4, 2], 422, "write the range as [min, max]"),
        (8, 403, "8 is over ada's max_workers of 6"),
        (6, 409, "the cluster has only room for 4; ask for fewer"),
        (4, 409, "would be waiting for room for 4 workers with 1 CPU each; give a range such as [2, 4]"),
    ],
)
def test_a_count_that_cannot_be_had_is_refused_and_the_job_runs_on(api, cluster, service, count, status, message):
    _, as_ada = as_user(api, "ada", "user")
    api.put("/limits/ada", json={"max_workers": 6})
    cluster.start()
    name = cluster.start("workers.count=2", "parallel.tensor=2", **as_ada)
    before = cluster.job(name)
    refusal = cluster.resize(name, count, **as_ada)
    assert (refusal.status_code, message in refusal.text) == (status, True), refusal.text
    assert cluster.job(name) == before
    assert cluster.resize(name, [2, 4], **as_ada).status_code == 200


@on_sqlite
def test_a_resize_may_preempt_and_may_wait_for_an_autoscaler_but_keeps_within_its_owners_limit(api, cluster):
    low, high = cluster.start(), cluster.start("priority=1")
    cluster.resize(high, 4).raise_for_status()
    cluster.settle()
    cluster.settle()
    assert (cluster.job(high)["state"], cluster.job(low)["state"]) == ("running", "queued")
    cluster.resize(high, 1).raise_for_status()
    cluster.settle()

    cluster.world.has_autoscaler = True
    api.put("/limits/admin", json={"max_workers": 7})
    cluster.tick()
    assert "waiting for room within admin's limit of 7 workers" in cluster.resize(low, 7).text
    assert cluster.resize(low, 6).json()["state"] == "stopping"


@on_sqlite
@pytest.mark.parametrize(
    ("verbs", "statuses", "state", "count"),
    [
        (("resize", "pause"), [200, 200], "paused", 2),
        (("pause", "resize"), [200, 200], "paused", 2),
        (("resize", "cancel"), [200, 200], "cancelled", 2),
        (("cancel", "resize"), [200, 409], "cancelled", 1),
    ],
)
def test_a_pause_or_a_cancellation_outranks_a_resize(api, cluster, verbs, statuses, state, count):
    name = cluster.start()
    replies = [cluster.resize(name, 2) if verb == "resize" else api.post(f"/jobs/{name}/{verb}") for verb in verbs]
    cluster.settle()
    job = cluster.job(name)
    assert [reply.status_code for reply in replies] == statuses
    assert (job["state"], job["spec"]["workers"]["count"]) == (state, count)


@on_sqlite
def test_a_slow_resize_is_refused_if_the_layout_has_changed_meanwhile(api, monkeypatch):
    route = f"/jobs/{submit(api).json()['id']}"
    api.post(f"{route}/pause")
    continuation = branches.continuation

    def overtaken(*arguments):
        monkeypatch.setattr(branches, "continuation", continuation)
        api.post(f"{route}/resume", json={"overrides": {"parallel.tensor": 2, "workers.count": 2}}).raise_for_status()
        return continuation(*arguments)

    monkeypatch.setattr(branches, "continuation", overtaken)
    assert api.post(f"{route}/resize", json={"workers": 3}).status_code == 409
    assert api.get(route).json()["spec"]["workers"]["count"] == 2


@on_sqlite
def test_a_queued_or_paused_job_keeps_its_state_and_only_who_may_resume_it_resizes_it(api, cluster):
    (_, as_ada), (_, as_bob), (_, as_viewer) = (
        as_user(api, *each) for each in (("ada", "user"), ("bob", "user"), ("eve", "viewer"))
    )
    name = submit(api, **as_ada).json()["id"]
    assert [cluster.resize(name, 2, **who).status_code for who in (as_bob, as_viewer)] == [403, 403]
    assert cluster.resize(name, 2, **as_ada).json()["state"] == "queued"
    api.post(f"/jobs/{name}/pause")
    assert cluster.resize(name, 3, **as_ada).status_code == 403
    assert cluster.resize(name, 3).json()["state"] == "paused"
    api.post(f"/jobs/{name}/resume")
    cluster.settle()
    assert cluster.job(name)["workers"] == 3


@on_sqlite
def test_a_resume_after_a_pause_is_no_restart_but_one_after_a_preemption_is(api, cluster):
    name = cluster.start()
    for verb in ("pause", "resume"):
        api.post(f"/jobs/{name}/{verb}").raise_for_status()
        cluster.settle()
    assert (cluster.job(name)["state"], cluster.restarts(name)) == ("running", [])
    urgent = submit(api, "priority=1", "workers.count=4").json()["id"]
    cluster.settle()
    api.post(f"/jobs/{urgent}/cancel")
    cluster.settle()
    cluster.settle()
    assert column(cluster.restarts(name), "reason") == [f"preempted by {urgent}, which has a higher priority"]


@pytest.fixture
def command(api, cluster, monkeypatch):
    """Run a command against the application. The cluster moves on whenever the command waits."""

    def forward(request):
        reply = api.request(request.method, str(request.url), content=request.content)
        return httpx.Response(reply.status_code, content=reply.content)

    client = Client("http://127.0.0.1:1", "unused")
    client._http = httpx.Client(base_url="http://testserver", transport=httpx.MockTransport(forward))
    monkeypatch.setattr(commands, "connected", lambda: nullcontext(client))
    monkeypatch.setattr(commands, "time", SimpleNamespace(sleep=lambda _: cluster.settle()))
    return lambda *arguments: json.loads(tiercel_here(*arguments, "--json").stdout)


@on_sqlite
def test_commands_wait_until_their_change_has_taken_effect(cluster, command):
    name = cluster.start()
    resized = command("resize", name, "--workers", "2,3", "--wait")
    assert (resized["state"], resized["workers"]) == ("running", 3)
    assert command("pause", name, "--wait")["state"] == "paused"
    assert command("resize", name, "--workers", "2", "--wait")["state"] == "paused"
    assert command("resume", name, "--wait")["state"] == "running"
    assert command("cancel", name, "--wait")["state"] == "cancelled"
    with pytest.raises(commands.CommandFailed, match="write a count such as 8, or a range"):
        command("resize", name, "--workers", "2-3")


@on_sqlite
def test_commands_wait_for_each_job_of_a_sweep(api, cluster, command):
    spec = document("text")
    sweep = api.post("/sweeps", json={"spec": spec, "grid": {"seed": [1, 2]}}).json()["id"]
    cluster.settle()
    for verb, state in (("pause", "paused"), ("resume", "running"), ("cancel", "cancelled")):
        assert column(command(verb, sweep, "--wait")["jobs"], "state") == [state, state]


@on_sqlite
def test_a_wait_fails_if_the_job_ends_up_elsewhere(api, cluster, command, monkeypatch):
    name = cluster.start()
    monkeypatch.setattr(commands.time, "sleep", lambda _: (api.post(f"/jobs/{name}/cancel"), cluster.settle()))
    with pytest.raises(commands.CommandFailed, match=f"not running: {name} is cancelled: cancelled on") as raised:
        command("resize", name, "--workers", "2", "--wait")
    assert raised.value.status == 1


@pytest.mark.ray
def test_a_job_on_ray_is_resized_without_losing_a_step_and_reports_its_goodput(tmp_path, text):
    keys = (*DRILL, "workers.count=1", "train={max_steps: 100000, val_every: 0, max_restarts: 0}")
    with RunningService(tmp_path / "home", text) as service:
        job = service.client.submit(document(text, *keys))
        name, run_dir = job["id"], service.home / "runs" / job["id"]
        service.wait_until(job, lambda now: now["step"] >= 3)
        too_many = service.command("resize", name, "--workers", 4096)
        assert (too_many.returncode, "the cluster has only room for" in too_many.stderr) == (2, True), too_many.stderr
        for arguments in (("resize", name, "--workers", 2), ("cancel", name)):
            run = service.command(*arguments, "--wait")
            assert run.returncode == 0, run.stderr

        job, records = service.client.job(name), list(service.client.metrics(name))
        assert column(records, "step") == list(range(1, job["step"] + 1))
        assert (events(run_dir, "rewind"), column(events(run_dir, "end"), "outcome")) == ([], ["stopped", "stopped"])
        assert "restart" not in column(service.client.history(name)["marks"], "kind")
        switch = column(records, "workers").index(2)
        spans = [(span["from_step"], span["workers"]) for span in service.client.provenance(name)["spans"]]
        assert spans == [(1, 1), (switch + 1, 2)]
        in_steps = sum(
            each["workers"] * 128 * each["global_batch_size"] / each["tokens_per_second"] for each in records
        )
        assert job["goodput"] == pytest.approx(in_steps / 3600 / job["worker_hours"], rel=1e-6)
        assert 0 < job["goodput"] < 1
        shown = service.command("status", name).stdout
        assert (f"{job['goodput']:.1%}" in shown, f"from step {switch + 1}: workers.count=2" in shown) == (True, True)
