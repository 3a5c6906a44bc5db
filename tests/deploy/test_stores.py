"""The drills of docs/recovery.md on a service, a head and two nodes that have nothing in common but the store."""

import json
import random
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from tests.ray_cluster import HEAD, Cluster
from tests.service.running import RunningService
from tests.stores import ACCESS_KEY, SECRET_KEY, Minio, bindfs, cached
from tests.support import (
    DRILL,
    assert_undisturbed,
    copy_run,
    document,
    events,
    results,
    run_job,
    wait_for,
    worker,
)
from tiercel.storage import locate

pytestmark = [pytest.mark.ray, pytest.mark.thorough, pytest.mark.timeout(1500)]

LONGER = (*DRILL, "workers.cpus=1", "train.max_steps=150", "train.checkpoint_every=20")


@pytest.fixture(params=["minio", "bindfs"])
def apart(request, tmp_path, use_env):
    """Each party has a file system of its own on one path. With bindfs that is its own cached view of the store."""
    (own := tmp_path / "own").mkdir()
    env = {"TIERCEL_HOME": f"{own}/home", "TIERCEL_TOKEN": "secret", "TMPDIR": "/var/tmp"}
    setup = f"mount -t tmpfs none {own} && mount -t tmpfs none /var/tmp && mkdir {own}/store"
    with ExitStack() as stack:
        if request.param == "minio":
            minio = stack.enter_context(Minio(host=None))
            use_env(minio.env)
            env.update(minio.env, AWS_ENDPOINT_URL=f"http://{HEAD}:{minio.port}")
            store = theirs = locate(minio.new_bucket())
        else:
            (tmp_path / "server").mkdir()
            stack.enter_context(cached(tmp_path / "server"))  # only to learn whether there is FUSE
            setup += f" && {bindfs(tmp_path / 'server', own / 'store')}"
            store, theirs = locate(tmp_path / "server"), locate(own / "store")
            stack.callback(end_mounts, own)
        (store / "data" / ".keep").write(b"")
        cluster = stack.enter_context(closing(Cluster(env, head_setup=setup)))
        cluster.add_node(setup)
        cluster.add_node(setup)
        env.update(cluster.service_env, TIERCEL_STORE=str(theirs), TIERCEL_DATA_ROOTS=str(theirs / "data"))
        private = ["unshare", "--mount", "--fork", "sh", "-c", f'{setup} && exec "$@"', "-"]
        service = stack.enter_context(RunningService(tmp_path / "logs", None, private, env=env))
        yield store, cluster, service, setup


def end_mounts(own):
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "bindfs" and str(own / "store") in (process.info["cmdline"] or ()):
            process.kill()


def test_a_job_is_killed_paused_and_branched_and_comes_out_the_same(apart, tmp_path, text):
    store, cluster, service, setup = apart
    copy_run(text, store / "data" / "text")
    run_job(calm := tmp_path / "calm", text, *LONGER)
    job = service.client.submit(document("text", *LONGER))
    run, client = store / "runs" / job["id"], service.client

    def running(step, attempt):
        service.wait_until(
            job, lambda job: job["state"] == "running" and job["step"] >= step and job["attempt"] == attempt
        )

    running(25, 1)
    worker(run, 1).kill()
    running(45, 2)
    psutil.Process(events(run, "driver")[-1]["pid"]).kill()
    running(65, 3)
    victim = worker(run, 0)
    cluster.kill_node(cluster.node_of(victim))
    cluster.add_node(setup)
    running(85, 4)
    client.pause(job["id"])
    paused_at = service.wait_until(job, lambda job: job["state"] == "paused")["step"]
    assert client.checkpoints(job["id"])[-1]["step"] == paused_at
    branch = client.branch(job["id"])
    service.wait_until(branch, lambda job: job["state"] == "succeeded")
    client.resume(job["id"])
    service.wait_until(job, lambda job: job["state"] == "succeeded")

    for each in (job, branch):
        assert_undisturbed(store / "runs" / each["id"], calm)
        assert results(client.metrics(each["id"])) == results(events(calm, "metrics"))
    assert client.samples(job["id"], 3)["data_hash"] == events(calm, "metrics")[2]["data_hash"]
    assert "succeeded at step 150" in client.logs(job["id"])
    client.export(job["id"], tmp_path / "model.tar")
    written = [
        service.log.encode(),
        json.dumps(client.job(job["id"])).encode(),
        *(file.place.read_bytes() for file in run.files()),
    ]
    assert not any(key.encode() in content for key in (ACCESS_KEY, SECRET_KEY) for content in written)
    client.delete(job["id"])
    assert not run.files()


def test_text_is_tokenized_on_the_nodes_and_goes_on_after_a_kill(apart, tokenizer):
    store, cluster, service, _ = apart
    chance, words = random.Random(0), ["times", "is", *map(str, range(999))]
    for number in range(12):
        (store / "data" / "text" / f"{number:02}.txt").write(" ".join(chance.choices(words, k=500_000)).encode())
    (store / "data" / "tokenizer.json").write(tokenizer.read_bytes())
    job = service.client.submit(document("text", "data.tokenizer=tokenizer.json"))

    def entries():
        """Each names its own token files, so one that was made again would differ."""
        files = (store / "cache" / "entries").files()
        return {file.place.read_bytes() for file in files if file.place.name.endswith(".json")}

    def tokenizing(root):
        with suppress(psutil.Error):
            return any("ray::tokenize" in "".join(process.cmdline()) for process in root.children(recursive=True))

    for node, _ in cluster.nodes.values():
        wait_for(lambda node=node: tokenizing(node), "a task on each node")
    early = wait_for(lambda: len(found := entries()) >= 2 and found, "two finished files")
    assert (len(early) < 12, tokenizing(cluster.head)) == (True, False)
    next(process for process in cluster.head.children(recursive=True) if "drive" in process.cmdline()).kill()
    assert service.wait_until(job, lambda job: job["state"] == "succeeded")["attempt"] == 2
    assert (len(entries()), early <= entries()) == (12, True)
    assert not [file for file in (store / "cache").files() if ".tiercel-" in file.place.address]
