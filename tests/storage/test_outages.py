"""A job with everything in a bucket, while the bucket misbehaves."""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import cycle

import pytest

from tests.stores import DOCUMENTED, LOST_REPLY, UNAVAILABLE, BadLink
from tests.support import DRILL, assert_undisturbed, column, copy_run, events, reached, run_job
from tiercel.storage import locate

pytestmark = pytest.mark.slow


@pytest.fixture
def job_in(text, monkeypatch):
    def run(bucket, *overrides):
        copy_run(text, bucket / "text")
        monkeypatch.setenv("TIERCEL_STORE", str(bucket))
        return run_job(bucket / "run", bucket / "text", *DRILL, "train.max_restarts=0", *overrides)

    return run


def test_a_job_ends_bit_for_bit_behind_a_link_that_fails_and_slows(minio, use_env, job_in, undisturbed):
    with BadLink(minio, failing=0.05, errors=DOCUMENTED) as link, ThreadPoolExecutor(1) as driver:
        use_env(link.env)
        run = driver.submit(job_in, bucket := locate(minio.new_bucket()))
        for link.bits_per_s in cycle([20e6, None]):
            if wait([run], 1).done:
                break
        run.result()
        assert_undisturbed(bucket / "run", undisturbed)
    assert set(link.refusals) == set(DOCUMENTED)
    assert link.slowed_bytes > 100_000


@pytest.mark.thorough
def test_a_large_file_goes_through_a_slow_link_that_fails(minio, use_env):
    """Its twelve parts share 20 Mbit/s, so each takes 80 s."""
    pieces = [os.urandom(2**24)] * 12
    with BadLink(minio, failing=0.35, errors=[LOST_REPLY, UNAVAILABLE]) as link:
        use_env(link.env)
        link.bits_per_s = 20e6
        (large := locate(minio.new_bucket()) / "large").write(pieces)
        assert link.refusals
        assert link.slowed_bytes < 1.5 * 12 * 2**24  # only the parts that failed were sent again
        link.bits_per_s, link.failing = None, 0
        assert large.read_bytes() == b"".join(pieces)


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
