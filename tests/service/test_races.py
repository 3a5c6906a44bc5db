"""Requests that overlap: each change is checked against the row that it read."""

import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest

from tests.service.helpers import submit
from tests.support import column, run_job, wait_for
from tiercel.checkpoints.format import new_reader_mark
from tiercel.runs import branches as run_branches
from tiercel.runs.folder import RunFolder
from tiercel_service.api import branches, continuing, export, sweeps

on_sqlite = pytest.mark.parametrize("service", ["sqlite"], indirect=True)


def test_a_slow_resume_does_not_undo_an_amendment_that_was_accepted_meanwhile(api, monkeypatch):
    route = f"/jobs/{submit(api).json()['id']}"
    api.post(f"{route}/pause")
    continuation = branches.continuation

    def overtaken(*arguments):
        monkeypatch.setattr(branches, "continuation", continuation)
        api.post(f"{route}/resume", json={"overrides": {"optimizer.lr": 0.0123}}).raise_for_status()
        api.post(f"{route}/pause").raise_for_status()
        return continuation(*arguments)

    monkeypatch.setattr(branches, "continuation", overtaken)
    assert api.post(f"{route}/resume").status_code == 409
    assert api.get(route).json()["spec"]["optimizer"]["lr"] == 0.0123


@pytest.fixture
def parent(api, service, text):
    """A job with a checkpoint of step 1, which later ones would replace."""
    keys = ("train={max_steps: 10, checkpoint_every: 1, keep_checkpoints: 1, val_every: 0}", "optimizer.decay=constant")
    name = submit(api, *keys).raise_for_status().json()["id"]
    run_job(folder := service.settings.run_dir(name), text, *keys, stop_at=1)
    return SimpleNamespace(id=name, folder=RunFolder(folder), train=partial(run_job, folder, text, *keys))


@on_sqlite
@pytest.mark.slow
def test_a_sweep_keeps_its_checkpoint_while_the_job_trains_on(api, parent, monkeypatch):
    specs_of = sweeps.specs_of

    def slowly(*arguments):
        parent.train(stop_at=8)
        kept = api.get(f"/jobs/{parent.id}/checkpoints").json()["checkpoints"]
        assert (kept[0]["step"], kept[0]["reasons"]) == (1, ["in_use"])
        assert "being exported or branched" in api.delete(f"/jobs/{parent.id}/checkpoints/1").json()["detail"]
        return specs_of(*arguments)

    monkeypatch.setattr(sweeps, "specs_of", slowly)
    sweep = api.post("/sweeps", json={"job": parent.id, "grid": {"optimizer.lr": [1e-3, 2e-3]}}).json()
    assert column(sweep["jobs"], "parent_step") == [1, 1]
    parent.train(stop_at=9)
    assert 1 not in parent.folder.checkpoint_steps()


@on_sqlite
@pytest.mark.slow
def test_an_export_keeps_its_checkpoint_while_it_waits_for_its_turn(api, parent):
    export._one_at_a_time.submit((turn := threading.Event()).wait)
    with ThreadPoolExecutor(1) as client:
        try:
            download = client.submit(api.get, f"/jobs/{parent.id}/export")
            wait_for(lambda: parent.folder.checkpoint(1).is_protected, "the export's mark")
            parent.train(stop_at=8)
        finally:
            turn.set()
        names = tarfile.open(fileobj=io.BytesIO(download.result().content)).getnames()  # noqa: SIM115
    assert f"{parent.id}-step-1/model.safetensors" in names
    wait_for(lambda: not parent.folder.checkpoint(1).is_protected, "the mark to go")


@on_sqlite
@pytest.mark.slow
@pytest.mark.parametrize("deleted_before", ["continuation", "create_branch", "_inherit_log"])
def test_a_branch_that_races_a_delete_finds_no_job_and_leaves_nothing(api, parent, monkeypatch, deleted_before):
    module = {"continuation": branches, "create_branch": continuing, "_inherit_log": run_branches}[deleted_before]
    function = getattr(module, deleted_before)

    def overtaken(*arguments):
        api.delete(f"/jobs/{parent.id}").raise_for_status()
        return function(*arguments)

    monkeypatch.setattr(module, deleted_before, overtaken)
    assert api.post(f"/jobs/{parent.id}/branch").status_code == 404
    assert (api.get("/jobs").json()["jobs"], parent.folder.place.parent.files()) == ([], [])


@on_sqlite
@pytest.mark.slow
def test_a_branch_copies_no_mark_that_another_reader_is_writing(api, parent):
    checkpoint = parent.folder.checkpoint(1)
    with new_reader_mark(checkpoint.folder, checkpoint.attempt)._draft(b""):
        assert parent.folder.checkpoint(1).without_marks == checkpoint.without_marks
