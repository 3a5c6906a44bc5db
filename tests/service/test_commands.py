"""The client commands against a real service. Nothing listens at its Ray's address, so jobs stay queued."""

import json
import shutil

import pytest

from tests.service.running import RunningService
from tests.support import DRILL, spec_file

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
    assert served.command("delete", job).returncode == 0
    assert (served.command("status", job).returncode, branch["id"] in served.command("jobs").stdout) == (2, True)


def test_tokens(served):
    made = answer(served, "token", "create", "monitoring", "--role", "viewer")
    as_viewer = {"Authorization": f"Bearer {made['token']}"}
    assert [(token["user"], token["role"]) for token in answer(served, "token", "list")] == [("monitoring", "viewer")]
    assert served.http.get("/jobs", headers=as_viewer).status_code == 200
    assert served.command("token", "revoke", made["id"]).returncode == 0
    assert served.http.get("/jobs", headers=as_viewer).status_code == 401
