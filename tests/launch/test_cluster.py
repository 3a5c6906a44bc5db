"""Jobs on a Ray cluster that someone else started, with several nodes."""

import time

import psutil
import pytest

from tests.ray_cluster import Cluster
from tests.support import TIERCEL, assert_same_run, curve, reached, run_job, spec_file, wait_for
from tiercel.runs.folder import RunFolder

pytestmark = pytest.mark.ray

SLOW_RAMP = (
    "batch={seq_length: 128, micro_batch_size: 2, global_batch_size: 96, rampup_batch_size: [16, 8, 40000]}",
    "train={max_steps: 100000, val_every: 0, checkpoint_every: 5}",
    "optimizer.lr=1e-4",
)


@pytest.fixture(scope="module")
def cluster():
    started = Cluster()
    try:
        started.add_node()
        started.add_node()
        yield started
    finally:
        started.close()


def test_an_elastic_job_follows_its_nodes(cluster, tmp_path, text, record_property):
    third, run_dir = cluster.add_node(), tmp_path / "run"
    command = [*TIERCEL, "train", spec_file(tmp_path, text, *SLOW_RAMP, "workers.count=[2, 3]"), "--run-dir", run_dir]
    driver = psutil.Popen(
        command, env={**cluster.env, "RAY_ADDRESS": cluster.address}, stderr=(tmp_path / "log").open("w")
    )

    def goes_on_with(workers):
        changed_at = time.time()
        step = wait_for(
            lambda: next((r for r in curve(run_dir) if r["time"] > changed_at and r["workers"] == workers), None),
            f"{workers} workers",
        )
        record_property(f"seconds to attempt {step['attempt']}", round(step["time"] - changed_at))

    try:
        reached(run_dir, 7)
        cluster.kill_node(third)
        goes_on_with(2)
        third = cluster.add_node()
        goes_on_with(3)
        cluster.drain_node(third)
        goes_on_with(2)
    finally:
        driver.terminate()
    assert driver.wait(60) == 75
    cluster.kill_node(third)

    log = list(RunFolder(run_dir).events.read())
    assert [e.data["workers"] for e in log if e.kind == "start"] == [3, 2, 3, 2]
    assert [e.data["outcome"] for e in log if e.kind == "end"] == ["lost", "resized", "resized", "stopped"]
    assert {e.data["attempt"] for e in log if e.kind == "rewind"} <= {2}, "a resize lost steps"
    records = curve(run_dir)
    assert_same_run(records, run_job(tmp_path / "alone", text, *SLOW_RAMP, stop_at=len(records)), 1e-4)
