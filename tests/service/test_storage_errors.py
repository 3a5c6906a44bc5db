"""What the service makes of a store that fails, with Ray played by the scheduler tests' model of it."""

import errno
import random
import shutil
import threading
from unittest.mock import Mock

import pytest
from fastapi.testclient import TestClient
from sqlalchemy import event

from tests.service.helpers import catch_up, submit
from tests.service.test_scheduler import World
from tests.support import column, document, run_job, wait_for
from tiercel.errors import InputError
from tiercel.runs.drivers import ResumeState
from tiercel.storage import OnDisk, retry
from tiercel_service.api import branches, continuing
from tiercel_service.api.app import create_app
from tiercel_service.api.context import Service
from tiercel_service.cluster.ray_jobs import Phase, Submission
from tiercel_service.db.queries import get_job
from tiercel_service.jobs import leftovers
from tiercel_service.jobs.lifecycle import Conflict, State, Status
from tiercel_service.jobs.records import set_status
from tiercel_service.jobs.scheduler import Scheduler
from tiercel_service.settings import Settings

on_sqlite = pytest.mark.parametrize("service", ["sqlite"], indirect=True)


class Team:
    def __init__(self, api, service):
        self.api, self.world = api, World(random.Random(0), service.settings, has_autoscaler=False)
        self.world.nodes, self.world.error_rate = 4, 0
        self.scheduler = Scheduler(service.settings, service.database, self.world)

    def job(self, name):
        return self.api.get(f"/jobs/{name}").json()

    def until(self, condition, what):
        return wait_for(lambda: self.scheduler.tick(self.world) or condition(), what, 30)

    def start(self, *overrides):
        name = submit(self.api, *overrides).json()["id"]
        self.until(lambda: f"{name}-1" in self.world.drivers, "its driver")
        (driver := self.world.drivers[f"{name}-1"]).begin()
        return name, driver

    def finish(self, name, driver):
        driver.end("succeeded", Phase.SUCCEEDED)
        self.until(lambda: self.job(name)["state"] == "succeeded", "its end")


@pytest.fixture
def team(api, service, monkeypatch):
    monkeypatch.setattr(retry, "_retry_for_s", 0)
    yield (made := Team(api, service))
    wait_for(lambda: not made.scheduler.background_tasks._running, "the background tasks")


@pytest.fixture
def small(small_disk, tmp_path_factory, text):
    settings = Settings(home=tmp_path_factory.mktemp("home"), store=str(small_disk), data_roots=str(text.parent))
    service = Service.open(settings)
    with TestClient(create_app(service), headers={"Authorization": f"Bearer {service.token}"}) as api:
        yield api, service
    service.database.close()


def fill(disk):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free))


@on_sqlite
@pytest.mark.parametrize("fault", ["stale", "hung", "no descriptor"])
def test_a_passing_fault_of_one_jobs_folder_fails_nobody_and_holds_up_no_other(team, monkeypatch, fault):
    (sick, driver), over, look = team.start("workers.count=[1, 2]"), threading.Event(), OnDisk.has_appeared
    met = []

    def troubled(place):
        if sick in place.address and not over.is_set():
            met.append(place)
            if fault == "stale":
                raise OSError(errno.ESTALE, "Stale file handle")
            if fault == "no descriptor":
                raise OSError(errno.EMFILE, "Too many open files")
            over.wait()
        return look(place)

    driver.end("succeeded", Phase.SUCCEEDED)
    monkeypatch.setattr(OnDisk, "has_appeared", troubled)
    try:
        team.until(lambda: met, "the fault")
        team.finish(*team.start())
        assert team.job(sick)["finished_at"] is None
    finally:
        over.set()
    team.until(lambda: team.job(sick)["state"] == "succeeded", "the first job")


def test_an_elastic_job_on_a_full_disk_does_not_stall_the_queue(small, small_disk):
    team = Team(*small)
    _, driver = team.start("workers.count=[1, 8]")
    fill(small_disk)
    urgent = submit(team.api, "priority=1", "workers.count=8").json()["id"]
    team.until(lambda: driver.must_stop, "the preemption")
    driver.submission = Submission(Phase.STOPPED)
    team.until(lambda: "store is full" in (team.job(urgent)["reason"] or ""), "the next job")
    assert team.job(urgent)["state"] == "starting"
    (small_disk / "filler").unlink()
    team.until(lambda: f"{urgent}-1" in team.world.drivers, "its driver")


def test_a_delete_during_an_outage_is_accepted_and_finished_later(team, service, monkeypatch):
    name = submit(team.api).json()["id"]
    ((folder := service.settings.run_dir(name)) / "file").write(b"left")

    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(leftovers, "RETRY_S", 0)
    with monkeypatch.context() as outage:
        outage.setattr(OnDisk, "delete_all", fail)
        assert team.api.delete(f"/jobs/{name}").status_code == 200
    assert (team.api.get(f"/jobs/{name}").status_code, len(folder.files())) == (404, 1)
    team.until(lambda: not folder.files(), "the folder's removal")


@on_sqlite
@pytest.mark.slow
def test_the_folder_of_a_branch_that_a_crash_cut_short_is_removed_and_no_other(api, service, text, monkeypatch):
    name = submit(api).json()["id"]
    run_job(folder := service.settings.run_dir(name), text, stop_at=1)
    monkeypatch.setattr(continuing, "LONGEST_BRANCHING_S", 0)
    monkeypatch.setattr(continuing, "remove_leftover", lambda *_: None)  # a killed service runs no `finally`
    stored = api.post(f"/jobs/{name}/branch").json()["id"]
    monkeypatch.setattr(branches.requests, "submit", Mock(side_effect=Conflict("killed before the job was stored")))
    assert api.post(f"/jobs/{name}/branch").status_code == 409
    assert len(list(folder.parent.path.iterdir())) == 3
    leftovers.remove_due_leftovers(service.database, service.settings)
    assert {run.name for run in folder.parent.path.iterdir()} == {name, stored}


@on_sqlite
def test_resuming_a_sweep_revives_the_jobs_that_failed_before_their_first_step(api, service):
    sweep = api.post("/sweeps", json={"spec": document("text"), "grid": {"seed": [1, 2]}}).json()
    with service.database.writing() as session:
        for name, step in zip(sweep["points"], (0, 5), strict=True):
            (job := get_job(session, name)).step = step
            set_status(session, job, Status(State.FAILED, "a fault"))
    assert column(api.post(f"/sweeps/{sweep['id']}/resume").json()["jobs"], "state") == ["queued", "failed"]


@on_sqlite
def test_what_a_killed_driver_printed_decides_nothing(team):
    name, driver = team.start()
    driver.files.keep_output(b"error: only a library's remark\n")
    driver.submission = Submission(Phase.FAILED, "error: only a library's remark", exit_code=-9)
    team.until(lambda: f"{name}-2" in team.world.drivers, "a second driver")
    assert team.api.get(f"/jobs/{name}/logs", params={"tail": 7}).text == "remark\n"


@pytest.mark.slow
def test_a_branch_on_a_full_disk_is_a_507_and_leaves_nothing(small, small_disk, text):
    api, service = small
    name = submit(api).json()["id"]
    run_job(service.settings.run_dir(name), text, stop_at=1)
    fill(small_disk)
    refusal = api.post(f"/jobs/{name}/branch")
    assert (refusal.status_code, "make room" in refusal.json()["detail"]) == (507, True)
    assert (
        [run.name for run in (small_disk / "runs").iterdir()] == column(api.get("/jobs").json()["jobs"], "id") == [name]
    )
    (small_disk / "filler").unlink()
    assert api.post(f"/jobs/{name}/branch").status_code == 201


@on_sqlite
@pytest.mark.slow
def test_a_deleted_run_is_not_resumed_from_step_0(api, service, text):
    name = submit(api).json()["id"]
    run_job(folder := service.settings.run_dir(name), text, stop_at=1)
    catch_up(service, name)
    api.post(f"/jobs/{name}/pause")
    folder.delete_all()
    assert "has been deleted" in api.post(f"/jobs/{name}/resume").json()["detail"]
    with pytest.raises(InputError, match="has been deleted"):
        run_job(folder, text, resume_state=ResumeState(has_begun=True))


@on_sqlite
@pytest.mark.slow
def test_a_long_inherited_curve_arrives_after_the_branch_is_made(team, service, text, monkeypatch):
    monkeypatch.setattr(branches, "_INGEST_WHILE_ASKED_S", 0)
    team.world.nodes, name = 0, submit(team.api).json()["id"]
    run_job(service.settings.run_dir(name), text, stop_at=7)
    branch = team.api.post(f"/jobs/{name}/branch", json={"step": 6}).json()
    assert (branch["step"], branch["consumed_samples"], branch["loss"]) == (6, 32, None)
    team.until(lambda: team.job(branch["id"])["loss"], "the curve")
    assert column(team.api.get(f"/jobs/{branch['id']}/metrics").json()["metrics"], "step") == [1, 2, 3, 4, 5, 6]
    assert team.api.get(f"/jobs/{branch['id']}/history").json()["marks"] == [{"kind": "checkpoint", "step": 6}]


def test_a_database_that_can_only_be_read_is_not_ready(api, service, monkeypatch):
    monkeypatch.setattr(Scheduler, "why_not_ready", None)
    assert api.get("/readyz").status_code == 200
    read_only = "SET default_transaction_read_only = on" if service.database.is_shared else "PRAGMA query_only = on"
    event.listen(
        service.database.engine, "connect", lambda connection, _: (connection.execute(read_only), connection.commit())
    )
    service.database.engine.dispose()
    assert (api.get("/jobs").status_code, api.get("/readyz").status_code) == (200, 503)


def test_jobs_from_before_a_store_was_set_stay_where_they_are(tmp_path):
    (tmp_path / "runs" / "job-old").mkdir(parents=True)
    settings = Settings(home=tmp_path, store="s3://bucket/team/")
    assert [str(settings.run_dir(job)) for job in ("job-old", "job-new")] == [
        f"{tmp_path}/runs/job-old",
        "s3://bucket/team/runs/job-new",
    ]
