"""One user's flood, and a silent store, change no job's state. `benchmarks.stress` times the same scene."""

import pytest

from tests.service.stress import EXPORTS, LONGER, STREAMS, stressed_service
from tests.support import assert_undisturbed, run_job, wait_for

pytestmark = [pytest.mark.thorough, pytest.mark.ray]


def test_no_job_changes_state_wrongly(tmp_path, text, use_env):
    run_job(tmp_path / "undisturbed", text, *LONGER)
    with stressed_service(tmp_path / "home", text, waiting=2) as scene:
        client, (cancelled, waiting) = scene.service.client, scene.queued
        with scene.flood() as replies:
            assert scene.service.http.get("/readyz").status_code == 200
            assert client.cancel(cancelled["id"])["state"] == "cancelled"
            wait_for(lambda: None not in replies("events") + replies("export"), "a reply to each", 60)
            assert replies("events") == {(200, False): 512, (503, True): STREAMS - 512}
            exports = replies("export")  # a user who happens to get two slots is refused the rest with 429
            assert 0 < exports[503, True] == EXPORTS - exports[429, True]
            assert [client.job(job["id"])["state"] for job in (scene.training, waiting)] == ["running", "queued"]
        for job in (scene.training, waiting):
            states = [event.data["state"] for event in client.events(job["id"]) if event.kind == "state"]
            assert list(dict.fromkeys(states)) == ["queued", "starting", "running", "succeeded"]
            assert client.job(job["id"])["attempt"] == 1
        use_env(scene.env)
        assert_undisturbed(f"{scene.store}/runs/{scene.training['id']}", tmp_path / "undisturbed")
    assert "Traceback" not in scene.service.log
