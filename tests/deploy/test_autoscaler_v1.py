"""Ray's first autoscaler, which its cluster launcher and older KubeRay manifests still start."""

from contextlib import closing

import pytest

from tests.deploy.manifests import shrunk
from tests.ray_cluster import AutoscaledCluster
from tests.service.running import RunningService
from tests.support import document

pytestmark = [pytest.mark.ray, pytest.mark.thorough]


def test_a_job_gets_its_node_behind_one_that_never_can(tmp_path, text):
    with (
        closing(AutoscaledCluster(shrunk(most=2), version=1)) as cluster,
        RunningService(tmp_path / "home", text, env=cluster.service_env) as service,
    ):
        too_big, job = (service.client.submit(document(text, f"workers={{count: {count}}}")) for count in (3, 1))
        service.wait_until(job, lambda job: job["state"] == "succeeded")
        service.wait_until(too_big, lambda job: "limits do not allow" in job["reason"])
        service.client.cancel(too_big["id"])
        cluster.wait_until_empty()
