"""Deleting and pruning through the API, and the bytes that jobs take."""

import pytest

from tests.service.helpers import as_user, catch_up, submit
from tests.support import column, document, run_job

KEYS = ("train={max_steps: 3, checkpoint_every: 1, val_every: 0}",)


@pytest.fixture
def job(api, service, text):
    job_id = submit(api, *KEYS).json()["id"]
    run_job(service.settings.home / "runs" / job_id, text, *KEYS)
    catch_up(service, job_id)
    return job_id


@pytest.mark.slow
def test_a_job_with_a_pin_is_deleted_only_by_force(api, service, job):
    api.put(f"/jobs/{job}/checkpoints/2/pin")
    refused = api.delete(f"/jobs/{job}")
    assert (refused.status_code, "pinned checkpoint of step 2" in refused.text) == (409, True)
    assert column(api.get(f"/jobs/{job}/checkpoints").json()["checkpoints"], "step") == [1, 2, 3]
    assert api.delete(f"/jobs/{job}", params={"force": True}).status_code == 200
    assert not (service.settings.home / "runs" / job).exists()


@pytest.mark.slow
def test_prune_frees_the_bytes_that_usage_shows(api, service, job):
    def stored():
        on_disk = sum(file.size for file in service.settings.run_dir(job).files())
        assert api.get("/usage").json()["usage"][0]["bytes"] == on_disk
        return on_disk

    before, path = stored(), f"/jobs/{job}/checkpoints"
    assert api.delete(path, **as_user(api, "other", "user")[1]).status_code == 403
    assert [api.delete(f"{path}/{step}").status_code for step in (3, 7, 1)] == [409, 404, 200]  # it is queued
    (left,) = api.delete(path).json()["checkpoints"]
    assert (left["step"], stored()) == (3, pytest.approx(before - 2 * left["bytes"], rel=0.01))
    assert [mark["step"] for mark in api.get(f"/jobs/{job}/history").json()["marks"]] == [3]
    assert len(api.get(f"/jobs/{job}/metrics").json()["metrics"]) == 3


@pytest.mark.slow
def test_a_sweep_is_deleted_whole_or_not_at_all(api, job):
    made = api.post("/sweeps", json={"job": job, "step": 2, "grid": {"optimizer.lr": [1e-3, 1e-4]}}).json()
    api.put(f"/jobs/{made['jobs'][1]['id']}/checkpoints/2/pin")
    assert (api.delete(path := f"/sweeps/{made['id']}").status_code, len(api.get(path).json()["jobs"])) == (409, 2)
    assert api.delete(path, params={"force": True}).status_code == 200
    assert (api.get(path).status_code, column(api.get("/jobs").json()["jobs"], "id")) == (404, [job])


def test_only_its_owner_deletes_a_sweep(api):
    made = api.post("/sweeps", json={"spec": document("text"), "grid": {"seed": [1, 2]}}).json()
    assert api.delete(f"/sweeps/{made['id']}", **as_user(api, "other", "user")[1]).status_code == 403
