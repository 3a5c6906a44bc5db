"""Ray's head is replaced under a running job."""

from contextlib import closing

import pytest

from tests.ray_cluster import HEAD, Cluster
from tests.service.running import RunningService
from tests.support import column, curve, document, reached, wait_for
from tiercel.runs.folder import RunFolder

pytestmark = [pytest.mark.ray, pytest.mark.thorough]

ENDLESS = "train={max_steps: 100000, val_every: 0}"


def replace_head(cluster, service, job, **env):
    cluster.kill_head()
    wait_for(lambda: "Ray does not answer" in service.http.get("/readyz").json().get("cluster", ""), "the news")
    cluster.start_head(**env)
    cluster.add_node()
    reached(service.home / "runs" / job["id"], 1, attempt=2)
    assert service.client.cluster()["reason"] is None
    service.client.cancel(job["id"])
    service.wait_until(job, lambda job: job["state"] == "cancelled")
    steps = column(service.client.metrics(job["id"]), "step")
    assert steps == list(range(1, len(steps) + 1))


def test_an_evicted_head_has_its_jobs_save_first(tmp_path, text):
    with closing(Cluster()) as cluster, RunningService(tmp_path / "home", text, env=cluster.service_env) as service:
        cluster.add_node()
        job = service.client.submit(document(text, ENDLESS, "train.max_restarts=0"))
        folder = RunFolder(service.home / "runs" / job["id"])
        reached(folder.place, 9)
        assert cluster.drain(HEAD, "--seconds", "90").returncode == 0
        assert folder.checkpoint_steps()[-1] == len(curve(folder.place))
        replace_head(cluster, service, job)
    assert "rewind" not in [event.kind for event in folder.events.read()]


def test_a_head_that_remembers_jobs_whose_logs_have_gone(tmp_path, text):
    """With Ray's fault tolerance, the next head lists the old jobs, and fails to give their output."""
    env = {"RAY_gcs_storage": "rocksdb", "RAY_gcs_storage_path": str(tmp_path)}
    with (
        closing(Cluster(**env)) as cluster,
        RunningService(tmp_path / "home", text, env=cluster.service_env) as service,
    ):
        cluster.add_node()
        job = service.client.submit(document(text, ENDLESS))
        reached(service.home / "runs" / job["id"], 9)
        replace_head(cluster, service, job, **env)
        assert f"{job['id']}-1" in cluster.start_ray("job", "list", f"--address={cluster.url}").communicate()[0]
