"""A Ray cluster that someone else started: a head, and two nodes in network namespaces of their own.

The commands, ports and environment come out of the rendered manifests, with their paths and host names moved here.
"""

import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.deploy.manifests import find, rendered
from tests.gate import Gate
from tests.postgres import FAR_ADDRESS, Postgres, link_cut
from tests.ray_cluster import HEAD, Cluster
from tests.service.running import RunningService
from tests.support import (
    DRILL,
    ROOT,
    TIERCEL,
    assert_undisturbed,
    column,
    curve,
    document,
    events,
    reached,
    results,
    run_job,
    spec_file,
    tiercel,
    wait_for,
    worker,
)
from tiercel.runs.folder import RunFolder
from tiercel_service import Client

pytestmark = [pytest.mark.ray, pytest.mark.integration]


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    """The nodes outlast a test, and so must their gate."""
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def cluster(gate):
    started = Cluster(gate.env())
    try:
        started.add_node()
        started.add_node()
        yield started
    finally:
        started.close()


@pytest.fixture(scope="module")
def here(tmp_path_factory, text):
    """Moves a manifest's paths and host names to this machine."""
    volume = tmp_path_factory.mktemp("volume")
    shutil.copytree(text, volume / "data")
    moves = {
        "/etc/tiercel/": f"{volume}/",
        "/tiercel/": f"{volume}/",
        "tiercel-ray-head-svc": HEAD,
        "@tiercel-postgres": "@127.0.0.1",
    }

    def move(value):
        text = json.dumps(value)
        for old, new in moves.items():
            text = text.replace(old, new)
        return json.loads(text)

    return move


@pytest.fixture(scope="module")
def ray_job(cluster, here):
    """The RayJob, stopped once on its way. Gives its spec, its curve and the second submission's output."""
    objects = here(rendered("rayjob"))
    job, text = find(objects, "RayJob")["spec"], find(objects, "ConfigMap")["data"]["job.yaml"]
    _, _, spec_path, _, run_dir = job["entrypoint"].split()
    Path(spec_path).write_text(text)
    first = cluster.submit("first", job["entrypoint"], yaml.safe_load(job["runtimeEnvYAML"]))
    wait_for(lambda: events(run_dir, "joined") or first.poll() is not None, "the workers")
    cluster.stop_job("first")
    saved = RunFolder(Path(run_dir)).checkpoint_steps()
    assert saved[-1] == len(curve(Path(run_dir))) < 40, first.communicate()[0]
    output = cluster.submit("second", job["entrypoint"], yaml.safe_load(job["runtimeEnvYAML"])).communicate()[0]
    return yaml.safe_load(text), curve(Path(run_dir)), output


def test_ray_job_stop_saves_and_submitting_again_resumes_across_two_nodes(ray_job):
    _, records, output = ray_job
    assert (column(records, "step"), set(column(records, "attempt"))) == (list(range(1, 41)), {1, 2}), output
    assert "step 40/40" in output
    assert "Job 'second' succeeded" in output


@pytest.mark.thorough
def test_two_replicas_on_postgresql_share_that_cluster(cluster, here, ray_job, tmp_path):
    """Its jobs outlive a replica, make way for a higher priority, and give the RayJob's metrics."""
    spec, expected, _ = ray_job
    (container,) = here(find(rendered("overlays/cpu"), "Deployment")["spec"]["template"]["spec"]["containers"])
    port, log = container["ports"][0]["containerPort"], (tmp_path / "log").open("w")
    with Postgres(5432) as postgres, ExitStack() as stack:
        postgres.new_database("tiercel")
        secret = {
            "postgres_password": postgres.password,
            "admin_token": "admin-secret",
            "hf_token": "hub-secret",
            "auth_token": cluster.auth["RAY_AUTH_TOKEN"],
        }
        env = {e["name"]: e.get("value") or secret[e["valueFrom"]["secretKeyRef"]["key"]] for e in container["env"]}

        def replica(port, *options):
            process = psutil.Popen(
                [*container["command"], *options], env={"PATH": cluster.env["PATH"], **env}, stderr=log
            )
            stack.callback(lambda: process.poll() is None and process.kill())
            probes = [
                f"http://127.0.0.1:{port}{container[probe]['httpGet']['path']}"
                for probe in ("livenessProbe", "readinessProbe")
            ]
            wait_for(lambda: all(map(answers, probes)), "the replica")
            return process, Client(f"127.0.0.1:{port}", secret["admin_token"])

        def until(job, condition):
            return wait_for(lambda: condition(now := client.job(job["id"])) and now, f"{job['name']}: see {log.name}")

        def command(*arguments):
            return tiercel(
                *arguments, env={"TIERCEL_URL": f"127.0.0.1:{port + 1}", "TIERCEL_TOKEN": secret["admin_token"]}
            )

        leader, _ = replica(port)
        _, client = replica(port + 1, "--port", str(port + 1))
        long = client.submit({**spec, "name": "long", "train": {"max_steps": 10**5, "val_every": 0}})
        until(long, lambda job: job["step"] > 3)
        leader.kill()
        assert (
            "the cluster has only room for 2"
            in until(client.submit({**spec, "workers": {"count": 3}}), lambda job: "only" in (job["reason"] or ""))[
                "reason"
            ]
        )

        (tmp_path / "urgent.json").write_text(json.dumps({**spec, "priority": 1, "name": "[bold]urgent\x1b"}))
        watched = command("submit", tmp_path / "urgent.json", "--watch")
        assert (watched.returncode, "batch 16  samples 568" in watched.stderr) == (0, True), watched.stderr
        assert results(json.loads(command("metrics", watched.stdout.strip()).stdout)) == results(expected)
        assert r"[bold]urgent\x1b" in command("jobs").stdout

        preempted_at = client.checkpoints(long["id"])[-1]["step"]
        until(long, lambda job: job["step"] > preempted_at)
        assert json.loads(command("pause", long["id"], "--json").stdout)["state"] == "stopping"
        paused_at = until(long, lambda job: job["state"] == "paused")["step"]
        assert client.checkpoints(long["id"])[-1]["step"] == paused_at
        assert column(client.metrics(long["id"]), "attempt") == [1] * preempted_at + [2] * (paused_at - preempted_at)

        Path(env["TIERCEL_DATA_ROOTS"], "more.txt").write_text("more")
        assert command("resume", long["id"], "--set", "model.recompute_granularity=full").returncode == 0
        assert "has changed since the run began" in until(long, lambda job: job["state"] == "failed")["reason"]
        written = Path(log.name).read_text() + client.logs(long["id"]) + json.dumps(client.job(long["id"]))
        assert not any(value in written for value in secret.values())


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.thorough
def test_an_elastic_job_follows_its_nodes(cluster, tmp_path, text, record_property):
    keys = (
        "batch={seq_length: 128, micro_batch_size: 2, global_batch_size: 96, rampup_batch_size: [16, 8, 40000]}",
        "train={max_steps: 100000, val_every: 0, checkpoint_every: 5}",
        "optimizer.lr=1e-4",
    )
    third, run_dir, env = cluster.add_node(), tmp_path / "run", {**cluster.env, "RAY_ADDRESS": cluster.address}
    command = [*TIERCEL, "train", spec_file(tmp_path, text, *keys, "workers.count=[2, 3]"), "--run-dir", run_dir]
    driver = psutil.Popen(command, env=env, stderr=(tmp_path / "log").open("w"))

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
        driver.terminate()
        assert driver.wait(60) == 75
    finally:
        driver.poll() is None and driver.kill()
        cluster.kill_node(third)

    log = list(RunFolder(run_dir).events.read())
    assert [e.data["workers"] for e in log if e.kind == "start"] == [3, 2, 3]
    assert [e.data["outcome"] for e in log if e.kind == "end"] == ["lost", "resized", "stopped"]
    assert {e.data["attempt"] for e in log if e.kind == "rewind"} <= {2}, "a resize lost steps"
    run_job(tmp_path / "alone", text, *keys, stop_at=len(curve(run_dir)))
    assert_undisturbed(run_dir, tmp_path / "alone")


@pytest.mark.thorough
def test_the_pre_stop_hook_drains_its_node_and_loses_no_step(cluster, tmp_path, text):
    (group,) = find(rendered("overlays/cpu"), "RayCluster")["spec"]["workerGroupSpecs"]
    hook = group["template"]["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    third, run_dir, env = cluster.add_node(), tmp_path / "run", {**cluster.env, "RAY_ADDRESS": cluster.address}
    keys = ("train={max_steps: 100000, val_every: 0}", "workers.count=[2, 3]")
    with psutil.Popen([*TIERCEL, "train", spec_file(tmp_path, text, *keys), "--run-dir", run_dir], env=env) as driver:
        try:
            reached(run_dir, 3)
            assert hook[:2] == ["tiercel", "drain"]
            assert cluster.drain(third, *hook[2:]).returncode == 0
            cluster.kill_node(third)
            assert reached(run_dir, 3, attempt=2)["workers"] == 2
        finally:
            driver.terminate()
    assert not [event for event in RunFolder(run_dir).events.read() if event.kind == "rewind"]


@pytest.mark.thorough
def test_a_node_that_outstays_its_drain_repeats_no_step(cluster, gate, tmp_path, text, undisturbed):
    """Its worker is frozen, so it cannot save. Left to itself, Ray Train would then run the old attempt again."""
    run_dir, env = tmp_path / "run", {**cluster.env, "RAY_ADDRESS": cluster.address}
    spec = spec_file(tmp_path, text, *DRILL, "workers.cpus=1", "train.max_restarts=0")
    gate.close_after(7)
    with psutil.Popen([*TIERCEL, "train", spec, "--run-dir", run_dir], env=env) as driver:
        try:
            reached(run_dir, 7)
            (frozen := worker(run_dir, 1)).suspend()
            gate.open()
            doomed = cluster.node_of(frozen)
            assert cluster.drain(doomed, "--seconds", "3").returncode == 1
            time.sleep(10)
            cluster.kill_node(doomed)
            cluster.add_node()
            assert driver.wait(240) == 0
        finally:
            gate.open()
            driver.poll() is None and driver.kill()
    log = list(RunFolder(run_dir).events.read())
    written = [(e.data["attempt"], e.data["step"]) for e in log if e.kind == "metrics"]
    assert len(written) == len(set(written))
    assert results(curve(run_dir)) == results(curve(undisturbed))
    assert "went before the job had saved" in next(e.data["reason"] for e in log if e.kind == "end")


@pytest.mark.thorough
def test_another_replica_schedules_within_a_minute_of_a_cut_link(cluster, tmp_path, text, record_property):
    with Postgres() as postgres, ExitStack() as stack:
        url = postgres.new_database()

        def replica(url):
            env = {**cluster.service_env, "TIERCEL_DATABASE_URL": url}
            return stack.enter_context(RunningService(tmp_path / "home", text, env=env))

        first = replica(url.replace("127.0.0.1", FAR_ADDRESS))
        wait_for(lambda: "Ray is ready" in first.log, "the first replica to lead")
        second = replica(url)
        with link_cut():
            cut_at, job = time.monotonic(), second.client.submit(document(text))
            wait_for(lambda: second.client.job(job["id"])["state"] != "queued", "the takeover", 60)
            record_property("seconds to take over", round(time.monotonic() - cut_at))
        assert second.wait_until(job, lambda job: job["state"] == "succeeded")["attempt"] == 1
        assert column(first.client.metrics(job["id"]), "step") == list(range(1, 11))
        assert job["id"] not in first.log


@pytest.mark.thorough
def test_a_head_that_really_lacks_the_volume_is_told_to_mount_it(cluster, tmp_path, text):
    home, env = tmp_path / "home", {**cluster.service_env, "TIERCEL_TOKEN": "secret"}
    private = ["unshare", "--mount", "--fork", "sh", "-c", f'mount -t tmpfs none {home} && exec "$@"', "-"]
    with RunningService(home, text, private, env=env) as service:
        job = service.wait_until(service.client.submit(document(text)), lambda job: job["state"] == "failed")
    assert (job["attempt"], "mount TIERCEL_STORE or TIERCEL_HOME on every node" in job["reason"]) == (1, True), job[
        "reason"
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("hidden", ["run", "home"])
def test_tiercel_travels_with_a_job_to_a_node_that_cannot_see_its_files(cluster, tmp_path, text, hidden):
    """That the node is named shows that Tiercel ran there, though it is not installed."""
    (tmp_path / hidden).mkdir()
    blind = cluster.add_node(
        " && ".join(f"mount -t tmpfs none {path}" for path in (ROOT / "workers", tmp_path / hidden))
    )
    try:
        packages = [str(ROOT / "workers" / "tiercel"), str(ROOT / "service" / "tiercel_service")]
        entrypoint = (
            f"python -m tiercel_service train {spec_file(tmp_path, text, 'workers.count=3')} --run-dir {tmp_path}/run"
        )
        runtime_env = {"py_modules": packages, "env_vars": {"TIERCEL_HOME": str(tmp_path / "home")}}
        output = cluster.submit(f"blind-{hidden}", entrypoint, runtime_env).communicate()[0]
    finally:
        cluster.kill_node(blind)
    assert f"({blind}) cannot see the {'run folder' if hidden == 'run' else 'token cache'}" in output
