"""Trackers, with their real libraries: MLflow on its own store and through its server, and W&B offline and online."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.service.helpers import catch_up, submit
from tests.service.wandb_server import WandbServer
from tests.support import ROOT, SPIKY, TIERCEL, curve, events, reached, require, run_job, spec_file, tiercel, wait_for
from tiercel.errors import SpecError
from tiercel.runs.events import tracked_scalars
from tiercel.runs.manifest import Origin
from tiercel_service.db.queries import get_job
from tiercel_service.jobs.trackers import catch_trackers_up

SERVER = ROOT / ".tools" / "mlflow" / "bin" / "mlflow"
BOTH = "trackers=[{kind: mlflow, project: griffins}, {kind: wandb, project: griffins}]"


@pytest.fixture(autouse=True)
def _nothing_leaves(use_env, tmp_path):
    use_env(
        {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
    )
    use_env({"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:1"})
    use_env(dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path)))


def in_mlflow(uri):
    """Each run by its folder's name, with every point of every metric."""
    from mlflow import MlflowClient

    client, found = MlflowClient(uri), {}
    for run in client.search_runs([client.get_experiment_by_name("griffins").experiment_id]):
        points = (point for key in run.data.metrics for point in client.get_metric_history(run.info.run_id, key))
        name = run.data.tags["tiercel.run"]
        assert name not in found
        found[name] = run, sorted((point.step, point.key, point.value) for point in points)
    return found


def in_wandb(folder):
    """By each run's id: the points of all its files."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = {}
    for file in folder.glob("wandb/offline-run-*/*.wandb"):
        points = found.setdefault(file.stem, [])
        for history in (record.history for record in map(Record.FromString, _records(file.read_bytes()))):
            values = {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in history.item}
            points += [(values["_step"], key, value) for key, value in values.items() if not key.startswith("_")]
    return {name: sorted(points) for name, points in found.items()}


def _records(content):
    """LevelDB's log format, after a header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if (room := -at % 2**15) < 7 and room:
            at += room
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last part
            yield record
            record = b""


def true_points(run_dir):
    return sorted((record["step"], *pair) for record in curve(run_dir) for pair in tracked_scalars(record).items())


def test_a_tracker_that_cannot_work_is_refused_before_the_job_begins(tmp_path, text):
    with pytest.raises(SpecError, match=r"trackers\[0\]: .*MLFLOW_TRACKING_URI is not set"):
        run_job(tmp_path / "run", text, BOTH)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_job_that_is_rolled_back_is_one_run_in_wandb_with_each_step_once(tmp_path, spiky):
    run_job(run := tmp_path / "run", spiky, *SPIKY, "train.on_spike=rollback", "trackers=[{kind: wandb, project: a}]")
    assert events(run, "rewind")
    assert list(in_wandb(tmp_path).values()) == [true_points(run)]


@pytest.mark.slow
def test_the_layers_figures_and_the_samples_reach_both_trackers_and_tensorboard(tmp_path, text, use_env):
    use_env({"MLFLOW_TRACKING_URI": (uri := f"sqlite:///{tmp_path}/mlflow.db")})
    *_, last = run_job(tmp_path / "run", text, BOTH, "train.diagnostics_every=5", "train.sample_prompts=[7 times]")
    figure, sample = (10, "layers/grad_norm/2", last["layers"][2]["grad_norm"]), "7 times" + last["samples"][0]
    run, points = in_mlflow(uri)["run"]
    assert (figure in points, run.data.tags["samples/0"]) == (True, sample)
    (points,) = in_wandb(tmp_path).values()
    assert {figure, (10, "samples/0", sample)} <= set(points)
    (file,) = (tmp_path / "run" / "tensorboard").iterdir()
    assert all(each in file.read_bytes() for each in (b"layers/grad_norm/2", b"samples/0", b"    7 times"))


@pytest.mark.slow
def test_online_wandb_gets_each_step_once_across_a_pause_and_a_resume(tmp_path, text, use_env):
    run, key, warnings = tmp_path / "run", "trackers=[{kind: wandb, project: griffins}]", []
    with WandbServer() as server:
        use_env(server.env)
        spec = spec_file(tmp_path, text, key, longer := "train={max_steps: 100000, val_every: 0}")
        driver = psutil.Popen([*TIERCEL, "train", spec, "--no-ray", "--run-dir", run])
        wait_for(lambda: server.history, "the first steps")
        for process in (driver, *driver.children(recursive=True)):  # as Ray's job supervisor stops a job
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert driver.wait(120) == 75
        paused_at = len(curve(run))
        assert len(server.history) == paused_at
        run_job(run, text, key, longer, stop_at=paused_at + 3, warn=warnings.append)
    rows = [json.loads(line) for line in server.history]
    points = [(row["_step"], name, value) for row in rows for name, value in row.items() if not name.startswith("_")]
    assert (sorted(points), len(server.run_ids)) == (true_points(run), 1)
    assert not [warning for warning in warnings if "wandb" in warning]


@pytest.mark.thorough
@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_the_service_catches_a_tracker_up_and_a_branch_names_its_parent(api, service, tmp_path, text, use_env):
    keys = ("trackers=[{kind: mlflow, project: griffins}]", f"data.sources=[{{path: {text}, name: '../a#b'}}]")
    use_env({"MLFLOW_TRACKING_URI": "http://127.0.0.1:1"})
    job, warnings = submit(api, *keys).json()["id"], []
    run_job(run := service.settings.run_dir(job), text, *keys, warn=warnings.append)
    assert "mlflow has not got all steps" in warnings[-1]
    catch_up(service, job)
    api.post(f"/jobs/{job}/cancel")
    use_env({"MLFLOW_TRACKING_URI": (uri := f"sqlite:///{tmp_path}/mlflow.db")})
    catch_trackers_up(service.database, service.settings)
    with service.database.reading() as session:
        assert get_job(session, job).track_at is None

    for more, options in (
        (["train.max_steps=12"], {"origin": Origin(str(run), 10)}),
        (["train.max_steps=14"], {"amend": True}),
    ):
        run_job(tmp_path / "branch", text, *keys, *more, **options)
    (parent, points), (child, more_points) = (in_mlflow(uri)[name] for name in (job, "branch"))
    assert (len(points), len(more_points)) == (len(true_points(run)), len(true_points(tmp_path / "branch")))
    assert (child.data.tags["tiercel.parent"], child.data.tags["mlflow.parentRunId"]) == (job, parent.info.run_id)
    assert (child.data.params["train.max_steps"], child.data.tags["now.train.max_steps"]) == ("12", "14")


@contextmanager
def mlflow_server(folder, port):
    command = [SERVER, "server", "--port", str(port), "--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/db"]
    server = psutil.Popen(command, cwd=folder, env={**os.environ, "MLFLOW_TRACKING_URI": ""}, stderr=subprocess.DEVNULL)

    def answers():
        with suppress(httpx.HTTPError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    try:
        wait_for(answers, "MLflow")
        yield
    finally:
        for process in (*server.children(recursive=True), server):
            process.kill()
        server.wait()


@pytest.mark.thorough
def test_a_job_that_is_killed_and_rolled_back_while_the_server_is_down_ends_as_one_true_run(
    tmp_path, spiky, gate, use_env
):
    require(SERVER.exists(), "MLflow's server is not installed; `make test-thorough` fetches it")
    with socket.create_server(("127.0.0.1", 0)) as free:
        use_env({"MLFLOW_TRACKING_URI": (uri := f"http://127.0.0.1:{(port := free.getsockname()[1])}")})
    spec, run = spec_file(tmp_path, spiky, *SPIKY, "train.on_spike=rollback", BOTH), tmp_path / "run"
    train = ("train", spec, "--no-ray", "--run-dir", run)
    with mlflow_server(tmp_path, port):
        tiercel(*train, "--stop-at", 12, check=True)
        assert in_mlflow(uri)["run"][1] == true_points(run)
    down_since = time.monotonic()
    gate.close_after(20)
    with subprocess.Popen([*TIERCEL, *train], stderr=subprocess.DEVNULL, env=os.environ | gate.env()) as driver:
        reached(run, 20, 2)
        driver.kill()
    finished = tiercel(*train, check=True)
    assert ("succeeded" in finished.stdout, "`tiercel track`" in finished.stderr) == (True, True)
    assert (len(events(run, "spike")), len(events(run, "start"))) == (1, 4)
    assert tiercel("track", run).returncode == 1
    time.sleep(max(0, down_since + 60 - time.monotonic()))
    with mlflow_server(tmp_path, port):
        tiercel("track", run, check=True)
        ((found, points),) = in_mlflow(uri).values()
    assert (found.info.status, found.data.params["optimizer.lr"], points) == ("FINISHED", "0.01", true_points(run))
    assert list(in_wandb(tmp_path).values()) == [true_points(run)]
