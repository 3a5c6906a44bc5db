"""A real Ray whose start, whose job supervisor or whose job's driver fails."""

from contextlib import suppress

import psutil
import pytest

from tests.service.running import RunningService
from tests.support import DRILL, assert_undisturbed, document, events, reached, wait_for

pytestmark = pytest.mark.ray


def reasons(service, job):
    return [event.data["reason"] or "" for event in service.client.events(job["id"]) if event.kind == "state"]


def test_a_ray_that_cannot_start_says_why(tmp_path, text):
    with RunningService(tmp_path / "home", text, env={"RAY_OVERRIDE_RESOURCES": "not JSON"}) as service:
        job = service.client.submit(document(text))
        reason = service.wait_until(job, lambda job: "cannot start" in (job["reason"] or ""))["reason"]
        assert "JSONDecodeError" in reason
        ready = service.http.get("/readyz")
        assert (ready.status_code, ready.json()["detail"]) == (503, reason)
        assert "JSONDecodeError" in service.command("cluster").stdout


@pytest.mark.thorough
def test_a_job_that_ray_never_starts_is_retried_and_fails_with_rays_reason(tmp_path, text):
    # A short timeout alone is a race: Ray first checks it after a second, and the supervisor can start sooner.
    # So Ray's own fault injection delays the creation of every actor by a minute (the bounds are microseconds).
    env = {
        "RAY_testing_asio_delay_us": "ActorInfoGcsService.grpc_server.CreateActor=60000000:60000000",
        "RAY_JOB_START_TIMEOUT_SECONDS": "5",
    }
    with RunningService(tmp_path / "home", text, env=env) as service:
        job = service.client.submit(document(text, "train.max_restarts=1"))
        told = reasons(service, job)
        ended = service.client.job(job["id"])
    assert (ended["state"], ended["attempt"]) == ("failed", 2), told
    assert "mount" not in "".join(told)
    assert told[-1].startswith("Ray could not start the job's driver (JOB_SUPERVISOR_ACTOR_START_TIMEOUT: "), told
    assert any(reason.endswith("; trying again") for reason in told)


@pytest.mark.thorough
def test_a_job_whose_supervisor_dies_at_once_succeeds_on_the_next_try(tmp_path, text):
    def supervisor():
        with suppress(psutil.Error):
            return next(
                (p for p in service.process.children(recursive=True) if "JobSupervisor" in "".join(p.cmdline())), None
            )

    with RunningService(tmp_path / "home", text) as service:
        job = service.client.submit(document(text))
        wait_for(supervisor, "Ray's job supervisor").kill()
        told = reasons(service, job)
        assert service.client.job(job["id"])["state"] == "succeeded"
    assert any("JOB_SUPERVISOR_ACTOR" in reason for reason in told), told


@pytest.mark.thorough
def test_a_frozen_driver_is_replaced_and_its_job_ends_bit_for_bit(tmp_path, text, gate, undisturbed):
    gate.close_after(7)
    with RunningService(tmp_path / "home", text, env=gate.env()) as service:
        job = service.client.submit(document(text, *DRILL))
        reached(run_dir := tmp_path / "home" / "runs" / job["id"], 7)
        psutil.Process(events(run_dir, "driver")[-1]["pid"]).suspend()
        gate.open()
        told = reasons(service, job)
        assert service.client.job(job["id"])["state"] == "succeeded"
    assert any("the driver was frozen for 60 s" in reason for reason in told), told
    assert_undisturbed(run_dir, undisturbed)
