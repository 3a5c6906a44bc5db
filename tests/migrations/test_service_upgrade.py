"""Programs and services of earlier releases."""

import json
import os
import subprocess
import sys

import pytest

from tests.service.running import RunningService
from tests.support import DRILL, RELEASES, assert_goes_on_alike, document, reached, tiercel, unpack_release

OLD_CLIENT = """
import json, sys
from tiercel_service import Client
assert not hasattr(Client, "provenance")
client = Client(*sys.argv[1:3])
job = client.submit(json.loads(sys.argv[3]))["id"]
print(sum(event.kind == "metrics" for event in client.events(job)), client.job(job)["state"], client.job(job)["owner"])
"""


@pytest.mark.ray
@pytest.mark.thorough
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("release", RELEASES)
def test_a_service_of_an_earlier_release_is_upgraded_with_jobs_in_every_state(tmp_path, text, gate, release):
    old, runs = {"PYTHONPATH": unpack_release(release, tmp_path)}, tmp_path / "home" / "runs"
    spec = document(text, *DRILL, f"workers.cpus={len(os.sched_getaffinity(0)) // 2}")  # one job at a time
    has_sweeps = release != "0.1.0"

    def state_of(service):
        kept = ("id", "name", "owner", "parent", "created_at")
        jobs = [{key: job[key] for key in kept} for job in service.client.jobs()]
        tokens = service.client.tokens()
        saved = [[each["step"] for each in service.client.checkpoints(job["id"])] for job in (finished, paused, branch)]
        sweeps = [(each["id"], each["grid"], each["points"]) for each in service.client.sweeps()] if has_sweeps else []
        return jobs, tokens, saved, sweeps, [list(service.client.metrics(job["id"])) for job in (finished, paused)]

    with RunningService(runs.parent, text, env=gate.env(old["PYTHONPATH"])) as first:
        token = first.client.create_token("one")["token"]
        finished = first.wait_until(first.client.submit(spec), lambda job: job["state"] == "succeeded")
        gate.slow_down()
        reached(runs / (paused := first.client.submit(spec))["id"], 3)
        first.client.pause(paused["id"])
        first.wait_until(paused, lambda job: job["state"] == "paused")
        running, queued = first.client.submit(spec), first.client.submit(spec)
        branch = first.client.branch(finished["id"], 15)
        swept = first.client.submit_sweep({"train.checkpoint_every": [4, 10]}, spec=spec)["jobs"] if has_sweeps else []
        reached(runs / running["id"], 3)
        before = state_of(first)
        assert [job["state"] for job in first.client.jobs()][:2] == ["queued", "queued"]
        assert first.stop() == 0

    with RunningService(runs.parent, text) as second:
        assert state_of(second) == before
        assert second.client.usage()[0]["tokens"] > second.client.job(finished["id"])["consumed_samples"] * 128
        as_before = {**old, "TIERCEL_URL": second.url, "TIERCEL_TOKEN": second.token}
        tiercel("resume", paused["id"], env=as_before, check=True)
        watcher = as_before if release == "0.1.0" else as_before | {"PYTHONPATH": ""}  # 0.2.0's fails on new spec keys
        for job in (paused, running, queued, branch, *swept):
            assert tiercel("watch", job["id"], env=watcher).returncode == 0
            assert_goes_on_alike(runs / job["id"], runs / finished["id"])
        program = [sys.executable, "-P", "-c", OLD_CLIENT, second.url, token, json.dumps(document(text))]
        assert subprocess.check_output(program, env=os.environ | old, text=True) == "10 succeeded one\n"
