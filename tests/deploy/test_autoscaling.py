"""Ray's real autoscaler, configured from our manifests. Each test begins with no worker node, and ends with none."""

import sys
from contextlib import closing

import pytest
import yaml

from tests.deploy.manifests import find, rendered, shrunk
from tests.ray_cluster import AutoscaledCluster
from tests.service.running import RunningService
from tests.support import RAMP_SIZES, assert_same_run, column, curve, document, run_job, spec_file, wait_for
from tiercel.runs.folder import RunFolder

pytestmark = [pytest.mark.ray, pytest.mark.integration]

TWO = "workers={count: 2}"  # which leaves the accelerator to be found
ENDLESS = "train={max_steps: 100000, val_every: 0}"


@pytest.fixture(scope="module")
def head():
    with closing(AutoscaledCluster(shrunk())) as started:
        yield started


@pytest.fixture
def cluster(head):
    head.configure(shrunk())
    head.set_quota(99)
    assert not head.workers()
    yield head
    head.wait_until_empty()


@pytest.fixture
def service(cluster, tmp_path, text):
    with RunningService(tmp_path / "home", text, env=cluster.service_env) as running:
        yield running
        for job in running.client.jobs():
            if not job["finished_at"]:
                running.client.cancel(job["id"])
        cluster.wait_until_empty()  # while the service runs


@pytest.fixture(scope="module")
def local_curve(tmp_path_factory, text):
    return run_job(tmp_path_factory.mktemp("local"), text)


def says(service, job, words):
    return service.wait_until(job, lambda job: words in (job["reason"] or ""))["reason"]


def succeeds(service, job):
    return service.wait_until(job, lambda job: job["state"] == "succeeded")


def runs_with(service, job, workers):
    run_dir = service.home / "runs" / job["id"]
    service.wait_until(job, lambda _: column(curve(run_dir), "workers")[-1:] == [workers])


def test_a_posted_job_gets_its_nodes_behind_one_that_never_can(service, text, local_curve):
    too_big, job = (service.client.submit(document(text, workers)) for workers in ("workers={count: 4}", TWO))
    assert succeeds(service, job)["spec"]["workers"]["accelerator"] == "cpu"
    records = list(service.client.metrics(job["id"]))
    assert (column(records, "global_batch_size"), column(records, "workers")) == (RAMP_SIZES, [2] * 10)
    assert_same_run(records, local_curve, 1e-5)
    reason = says(service, too_big, "the autoscaler's limits do not allow")
    assert ("4 workers" in reason, "cancel" in reason) == (True, False)
    assert "an autoscaler" in service.command("cluster").stdout


@pytest.mark.thorough
def test_the_ray_job_asks_for_its_own_nodes(cluster, tmp_path, text, local_curve):
    cluster.configure(shrunk("rayjob", most=2))
    runtime_env = yaml.safe_load(find(rendered("rayjob"), "RayJob")["spec"]["runtimeEnvYAML"])
    runtime_env["env_vars"]["TIERCEL_HOME"] = str(tmp_path)
    cluster.set_quota(1)
    entrypoint = f"tiercel train {spec_file(tmp_path, text, TWO)} --run-dir {tmp_path}/run"
    submission = cluster.submit("from-zero", entrypoint, runtime_env)

    def reasons():
        return " ".join(e.data["reason"] for e in RunFolder(tmp_path / "run").events.read() if e.kind == "waiting")

    wait_for(lambda: "keeps failing to add a node" in reasons(), "the job to say why it waits")
    cluster.set_quota(2)
    output = submission.communicate()[0]
    assert ("waiting for room for 2 workers" in output, submission.returncode) == (True, 0), output
    assert_same_run(curve(tmp_path / "run"), local_curve, 1e-5)


@pytest.mark.thorough
def test_an_elastic_job_takes_nodes_as_they_come(cluster, service, text):
    cluster.set_quota(1)
    job = service.client.submit(document(text, ENDLESS, "workers.count=[1, 8]"))
    runs_with(service, job, 1)
    cluster.set_quota(99)
    runs_with(service, job, 3)  # which is maxReplicas
    service.client.pause(job["id"])
    service.wait_until(job, lambda job: job["state"] == "paused")
    steps = list(service.client.metrics(job["id"]))
    assert column(steps, "step") == list(range(1, len(steps) + 1))
    log = list(RunFolder(service.home / "runs" / job["id"]).events.read())
    assert "rewind" not in [event.kind for event in log]
    assert [event.data["workers"] for event in log if event.kind == "start"] in ([1, 3], [1, 2, 3])


@pytest.mark.thorough
def test_an_elastic_job_without_the_service_asks_for_its_most(cluster, tmp_path, text):
    entrypoint = f"tiercel train {spec_file(tmp_path, text, ENDLESS, 'workers.count=[1, 2]')} --run-dir {tmp_path}/run"
    submission = cluster.submit("elastic", entrypoint, {"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "60"}})
    try:
        wait_for(lambda: 2 in column(curve(tmp_path / "run"), "workers"), "two workers")
    finally:
        cluster.stop_job("elastic")
    assert "stopped at step" in submission.communicate()[0]


@pytest.mark.thorough
def test_auto_finds_gpus_that_do_not_exist_yet(cluster, service, text):
    """The nodes only claim to have one, so the job gets no further than its start."""
    cluster.configure(shrunk("overlays/gpu"))
    job = service.client.submit(document(text, "workers={count: 1}"))
    service.wait_until(job, lambda job: job["spec"]["workers"]["accelerator"] == "gpu")
    assert [node["resources_total"]["GPU"] for node in cluster.workers()] == [1]


@pytest.mark.thorough
def test_without_the_service_auto_finds_them_too_beside_a_job_that_can_never_start(cluster, tmp_path, text):
    cluster.configure(shrunk("overlays/gpu"))

    def submit(name, count):
        spec = spec_file(tmp_path, text, f"workers={{count: {count}}}").rename(tmp_path / f"{name}.json")
        return cluster.submit(name, f"tiercel train {spec} --run-dir {tmp_path / name}")

    def logged(name, kind):
        return [event.data for event in RunFolder(tmp_path / name).events.read() if event.kind == kind]

    submissions = {"too-big": submit("too-big", 4)}
    try:
        wait_for(lambda: any("limits do not allow" in e["reason"] for e in logged("too-big", "waiting")), "a refusal")
        submissions["fits"] = submit("fits", 1)
        wait_for(lambda: logged("fits", "joined"), "a worker on a new node")
        assert [logged(name, "start")[0]["accelerator"] for name in submissions] == ["gpu", "gpu"]
        assert not logged("too-big", "end")
    finally:
        for name, submission in submissions.items():
            cluster.stop_job(name)
            submission.communicate()


@pytest.mark.thorough
def test_other_peoples_jobs_count(cluster, service, text, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "import ray, time\nray.init()\nray.get(ray.util.placement_group([{'CPU': 1}] * 2).ready())\ntime.sleep(900)"
    )
    theirs = cluster.submit("theirs", f"{sys.executable} {tmp_path}/theirs.py")
    try:
        wait_for(lambda: service.client.cluster()["resources"].get("CPU", {}).get("used_by_others") == 2, "theirs")
        two, one = (service.client.submit(document(text, workers)) for workers in (TWO, "workers.count=1"))
        succeeds(service, one)
        assert "jobs from outside this service hold some" in says(service, two, "later jobs go first")
    finally:
        cluster.stop_job("theirs")
        theirs.communicate()
    assert succeeds(service, two)["attempt"] == 1
