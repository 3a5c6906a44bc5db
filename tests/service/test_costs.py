"""No request costs much more than its size warrants, and nothing piles up."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest

from tests.service.helpers import submit
from tests.support import document, run_job
from tiercel.ray_cluster.embedded import remove_closed_logs
from tiercel.spec.history import join
from tiercel.spec.job import JobSpec
from tiercel.spec.overrides import with_overrides
from tiercel_service.api import context, continuing
from tiercel_service.jobs.leftovers import remove_old_scratch

on_sqlite = pytest.mark.parametrize("service", ["sqlite"], indirect=True)


@on_sqlite
def test_a_bad_sweep_is_refused_after_a_few_points(api):
    sweep = {"spec": document("text", "model.misspelt=1"), "grid": {"seed": list(range(100))}}
    with patch.object(context, "validate_spec", wraps=context.validate_spec) as validate:
        (problem,) = api.post("/sweeps", json=sweep).json()["detail"]
    assert (problem["loc"][-2:], "seed=" in problem["msg"], validate.call_count) == (["model", "misspelt"], False, 4)


@on_sqlite
@pytest.mark.slow
def test_a_step_of_very_many_samples_is_not_shown(api, service, text):
    keys = (
        "batch.rampup_batch_size=null",
        "phases=[{until_step: 1}, {batch: {global_batch_size: 8194}}]",
    )
    name = submit(api, *keys).json()["id"]
    run_job(service.settings.run_dir(name), text, *keys, stop_at=1)
    assert len(api.get(f"/jobs/{name}/steps/1/samples").json()["samples"]) == 16
    assert "more than 8,192 samples" in api.get(f"/jobs/{name}/steps/2/samples").json()["detail"]


@pytest.mark.slow
def test_a_branch_of_a_thousand_sources_and_ten_phases_can_be_posted():
    def sources(weight):
        return [{"path": f"/data/corpus/shard-{number:04}", "weight": weight + number % 7} for number in range(1000)]

    phases = [{"until_step": step, "optimizer": {"lr": 1e-3 / step}} for step in range(1, 10)]
    written = document("unread", "train.max_steps=20") | {"data": {"sources": sources(1)}, "phases": [*phases, {}]}
    parent = JobSpec.parse(written).resolve(gpus_available=False)
    wanted = JobSpec.parse(with_overrides(parent.model_dump(mode="json"), {"data.sources": sources(2)}, 12))
    branch = join(parent, wanted.resolve(gpus_available=False), 12)
    body = json.dumps(branch.model_dump(mode="json"))
    assert (len(body) < context.MAX_BODY_BYTES, JobSpec.parse(json.loads(body))) == (True, branch)
    assert JobSpec.restore(json.loads(body)).phases == branch.phases


@on_sqlite
@pytest.mark.slow
def test_a_branch_whose_spec_could_not_be_posted_is_refused(api, service, text, monkeypatch):
    name = submit(api).json()["id"]
    run_job(service.settings.run_dir(name), text, stop_at=1)
    monkeypatch.setattr(continuing, "MAX_BODY_BYTES", len(json.dumps(api.post(f"/jobs/{name}/branch").json()["spec"])))
    refusal = api.post(f"/jobs/{name}/branch", json={"overrides": {"optimizer.lr": 1e-4}})
    assert (refusal.status_code, "can be posted" in refusal.text) == (422, True)


def test_only_old_scratch_folders_are_removed(tmp_path):
    for name in (".tiercel-old", ".tiercel-new", "runs"):
        (tmp_path / name / "inner").mkdir(parents=True)
    for name in (".tiercel-old", "runs"):
        os.utime(tmp_path / name, (0, 0))
    remove_old_scratch(tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == [".tiercel-new", "runs"]


def test_only_old_logs_that_nothing_writes_are_removed(tmp_path):
    for name in ("ended.log", "recent.log", "open.log"):
        (tmp_path / name).touch()
    with (tmp_path / "open.log").open("a") as log:
        writer = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stdout=log)
    for name in ("ended.log", "open.log"):
        os.utime(tmp_path / name, (0, 0))
    remove_closed_logs(tmp_path, 3600)
    writer.communicate(b"\n")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["open.log", "recent.log"]
