"""Phases, amendments, previews and pins through the API."""

from contextlib import nullcontext

import pytest
from torch.testing import assert_close

from tests.service.helpers import catch_up, submit
from tests.service.running import RunningService
from tests.support import ROOT, column, curve, events, reached, results, run_job, tiercel, wait_for, weights, worker
from tiercel.driver.driver import train
from tiercel.driver.inputs import begun_spec
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.resolving.paths import read_document
from tiercel.resolving.validation import validate_spec

KEYS = ("train.max_steps=12", "train.keep_checkpoints=2")


@pytest.fixture
def paused(api, service, text):
    job = submit(api, *KEYS).json()["id"]
    api.post(f"/jobs/{job}/pause")
    run_job(service.settings.run_dir(job), text, *KEYS, stop_at=7)
    catch_up(service, job)
    return job


@pytest.mark.slow
def test_a_resume_is_previewed_and_becomes_a_phase(api, text, paused):
    (text.parent / "more.txt").write_text("more " * 400)
    sources = [{"path": text.name, "weight": 3}, {"path": "more.txt", "weight": 1}]
    body = {
        "overrides": {
            "optimizer.lr": 0.03,
            "batch.global_batch_size": 8,
            "batch.rampup_batch_size": None,
            "data.sources": sources,
        }
    }
    seen = api.post(f"/jobs/{paused}/preview", json=body).json()
    assert set(column(seen["keys"], "key")) == {"optimizer.lr", "batch.global_batch_size", "data.sources"}
    (after,) = seen["after"]
    assert (seen["before"]["global_batch_size"], after["global_batch_size"], after["from_step"]) == ([4, 12], [8, 8], 8)
    assert (column(after["sources"], "share"), after["sources"][1]["epochs"]) == ([0.75, 0.25], pytest.approx(10 / 58))
    assert api.get(f"/jobs/{paused}").json()["state"] == "paused"

    job = api.post(f"/jobs/{paused}/resume", json=body).json()
    assert (job["state"], job["spec"]["optimizer"]["lr"], job["warnings"]) == ("queued", 0.03, seen["warnings"])
    assert "The learning rate jumps" in job["warnings"][0]
    past, now = job["spec"]["phases"]
    assert (past["until_step"], past["optimizer"], now) == (7, {"lr": 3e-3, "lr_decay_steps": 12}, {})


@pytest.mark.slow
def test_a_length_in_epochs_is_estimated_when_queued_and_counted_when_run(api, service, text, paused):
    keys = ("train={max_epochs: 0.05, val_samples: 7}",)
    job = submit(api, *keys).json()
    steps = len(run_job(service.settings.run_dir(job["id"]), text, *keys))
    assert job["total_steps"] == pytest.approx(steps, abs=1)

    (text.parent / "once.txt").write_text("more " * 1000)
    overrides = {"data.sources": ["once.txt"], "train.max_epochs": 1}
    branch = api.post(f"/jobs/{paused}/branch", json={"overrides": overrides}).json()
    run_dir = service.settings.run_dir(branch["id"])
    spec = validate_spec(branch["spec"], begun=begun_spec(run_dir))
    result = train(spec, run_dir, nullcontext(LocalLauncher(inline=True)))
    assert branch["total_steps"] == pytest.approx(result.total_steps, abs=1)
    trained = curve(run_dir)[-1]["consumed_samples"] - branch["consumed_samples"]
    assert 148 - 16 < trained <= 148  # of 156 samples, 8 are held out


@pytest.mark.slow
def test_a_pinned_checkpoint_outlasts_pruning(api, service, text, paused):
    path = f"/jobs/{paused}/checkpoints"
    assert "it has 6, 7" in api.put(f"{path}/5/pin").json()["detail"]
    assert column(api.put(f"{path}/6/pin").json()["checkpoints"], "pinned") == [True, False]
    run_job(service.settings.run_dir(paused), text, *KEYS)
    listed = api.get(path).json()["checkpoints"]
    assert [(each["step"], each["reasons"][-1]) for each in listed] == [(6, "pinned"), (8, "recent"), (12, "recent")]
    branch = api.post(f"/jobs/{paused}/branch", json={"step": 6}).json()["id"]
    assert column(api.get(f"/jobs/{branch}/checkpoints").json()["checkpoints"], "pinned") == [False]
    api.put(f"{path}/6/pin").raise_for_status()
    assert api.delete(f"{path}/6/pin").json()["checkpoints"][0]["reasons"] == []
    api.delete(f"{path}/6/pin").raise_for_status()
    actions = column(api.get(f"/jobs/{paused}/changes").json()["changes"], "action")
    assert [action for action in actions if action.endswith("pin")] == ["pin", "unpin"]  # repeats are not recorded


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.timeout(1200)
def test_the_example_outlives_a_kill_in_each_phase_and_on_each_boundary(tmp_path, gate):
    file, small = ROOT / "examples" / "phases.yaml", "workers.cpus=0.5"
    for name, count in (("calm", 2), ("three", 3)):
        options = ("--run-dir", tmp_path / name, "--no-ray", "--set", small, "--set", f"workers.count={count}")
        assert tiercel("train", file, *options).returncode == 0
    with RunningService(tmp_path / "home", ROOT, env=gate.env()) as service:
        job = service.client.submit(read_document(file, [small, "train.max_restarts=9"]))
        run_dir = service.home / "runs" / job["id"]

        def lost():
            return column(events(run_dir, "end"), "outcome").count("lost")

        for kills, step in enumerate((25, 40, 48, 60, 62), 1):
            gate.close_after(step)
            attempt = len(events(run_dir, "end")) + 1
            if step in (40, 60):  # as the next phase's workers load the checkpoint of the boundary
                starts = wait_for(lambda at=step: [e for e in events(run_dir, "start") if e["step"] == at], "a phase")
                wait_for(lambda s=starts: events(run_dir, "joined")[-1]["attempt"] == s[0]["attempt"], "its workers")
            else:
                reached(run_dir, step, attempt)
            worker(run_dir, kills % 2).kill()
            wait_for(lambda count=kills: lost() == count, "the loss")
        gate.open()
        service.wait_until(job, lambda job: job["state"] == "succeeded")
        records = list(service.client.metrics(job["id"]))
        assert results(records) == results(curve(tmp_path / "calm"))
        assert column(records, "phase") == ["main"] * 40 + ["anneal"] * 20 + ["long"] * 10
        assert column(records, "data_hash") == column(curve(tmp_path / "three"), "data_hash")
        assert_close(weights(run_dir), weights(tmp_path / "calm"), atol=0, rtol=0)

        run = service.command(
            "branch", job["id"], "--step", 40, "--set", "optimizer.lr=1e-3", "--set", "batch.global_batch_size=8"
        )
        assert "optimizer.lr: 0.003 -> 0.001" in run.stderr, run.stderr
        service.wait_until(branch := service.client.job(run.stdout.strip()), lambda job: job["state"] == "succeeded")
        sizes = column(service.client.metrics(branch["id"]), "global_batch_size")
        assert sizes[39:] == [16, *[8] * 20, *[4] * 10]
