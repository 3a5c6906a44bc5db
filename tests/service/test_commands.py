"""The client commands against a real service. Nothing listens at its Ray's address, so jobs stay queued."""

import json
import shutil

import pytest

from tests.service.running import RunningService
from tests.support import DRILL, curve, spec_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory, text):
    with RunningService(tmp_path_factory.mktemp("home"), text, env={"TIERCEL_RAY_ADDRESS": "127.0.0.1:1"}) as running:
        yield running


def answer(served, *arguments):
    run = served.command(*arguments, "--json")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_a_job_from_submit_to_delete(served, tmp_path, text, undisturbed):
    job = answer(served, "submit", spec_file(tmp_path, text, *DRILL), "--set", "name=first")["id"]
    assert answer(served, "status", job)["name"] == "first"
    assert answer(served, "cluster")["jobs"]["queued"] == 1
    assert [answer(served, verb, job)["state"] for verb in ("pause", "resume", "cancel")] == [
        "paused",
        "queued",
        "cancelled",
    ]
    assert served.command("watch", job).returncode == 1
    assert served.command("logs", job).returncode == 0
    assert served.command("branch", job).returncode == 2

    shutil.copytree(undisturbed, served.home / "runs" / job, dirs_exist_ok=True)
    branch = answer(served, "branch", job, "--step", 15, "--set", "optimizer.lr=1e-4")
    assert (branch["parent"], branch["parent_step"], branch["spec"]["optimizer"]["lr"]) == (job, 15, 1e-4)
    assert served.client.provenance(branch["id"])["spans"][0]["to_step"] == 15
    assert "from step 1: workers.count=2 " in served.command("status", branch["id"]).stdout
    assert answer(served, "resize", branch["id"], "--workers", "[1, 4]")["spec"]["workers"]["count"] == [1, 4]
    assert served.command("delete", job).returncode == 0
    assert (served.command("status", job).returncode, branch["id"] in served.command("jobs").stdout) == (2, True)


def test_tokens(served):
    made = answer(served, "token", "create", "monitoring", "--role", "viewer")
    as_viewer = {"Authorization": f"Bearer {made['token']}"}
    assert [(token["user"], token["role"]) for token in answer(served, "token", "list")] == [("monitoring", "viewer")]
    assert served.http.get("/jobs", headers=as_viewer).status_code == 200
    assert served.command("token", "revoke", made["id"]).returncode == 0
    assert served.http.get("/jobs", headers=as_viewer).status_code == 401


def test_several_jobs_and_a_sweep_are_deleted_at_once_but_for_one_with_a_pin(served, tmp_path, text, undisturbed):
    spec = spec_file(tmp_path, text, *DRILL)
    submitted = served.command("submit", spec, "--set", "optimizer.warmup_steps=99")
    assert "warning: The job ends at step 20, within its 99 warm-up steps." in submitted.stderr
    plain, pinned = submitted.stdout.strip(), served.client.submit(json.loads(spec.read_text()))["id"]
    sweep = served.client.submit_sweep({"seed": [1, 2]}, spec=json.loads(spec.read_text()))["id"]
    shutil.copytree(undisturbed, served.home / "runs" / pinned, dirs_exist_ok=True)
    served.client.pin(pinned, 15)
    assert [each["step"] for each in answer(served, "prune", pinned)] == [15, 20]
    assert answer(served, "evaluate", pinned)[0]["loss"] == pytest.approx(curve(undisturbed)[-1]["val_loss"], rel=1e-5)

    run = served.command("delete", pinned, plain, sweep)
    assert (run.returncode, run.stdout) == (2, f"deleted {plain}\ndeleted {sweep}\n")
    assert f"{pinned} has a pinned checkpoint of step 15" in run.stderr
    assert answer(served, "delete", pinned, "--force")["id"] == pinned
