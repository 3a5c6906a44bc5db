"""A job with everything in a bucket, while the bucket misbehaves."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.stores import BadLink
from tests.support import DRILL, assert_undisturbed, column, copy_run, events, reached, run_job
from tiercel.stores import locate

pytestmark = pytest.mark.slow


@pytest.fixture
def job_in(text, monkeypatch):
    def run(bucket, *overrides):
        copy_run(text, bucket / "text")
        monkeypatch.setenv("TIERCEL_STORE", str(bucket))
        return run_job(bucket / "run", bucket / "text", *DRILL, "train.max_restarts=0", *overrides)

    return run


def test_one_request_in_ten_gets_a_503(minio, use_env, job_in, undisturbed):
    with BadLink(minio, failing=0.1) as link:
        use_env(link.env)
        job_in(bucket := locate(minio.new_bucket()))
        assert_undisturbed(bucket / "run", undisturbed)
    assert link.refusals > 50


@pytest.mark.thorough
@pytest.mark.parametrize("seconds", [30, 70])  # the second is longer than a request's time-out and the lease
def test_the_store_freezes(minio, bucket, job_in, text, tmp_path, seconds):
    run_job(tmp_path, text, *DRILL, longer := "train.max_steps=60")
    with ThreadPoolExecutor(1) as driver:
        run = driver.submit(job_in, bucket, longer)
        assert reached(bucket / "run", 2)["step"] < 40
        with minio.frozen():
            time.sleep(seconds)
            assert not run.done()
        run.result()
    assert_undisturbed(bucket / "run", tmp_path)
    assert column(events(bucket / "run", "end"), "outcome") == ["succeeded"]
