"""`tiercel train`, `metrics` and `doctor` as real processes."""

import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import (
    SPIKY,
    TIERCEL,
    assert_all_end,
    assert_same_run,
    column,
    curve,
    events,
    results,
    run_job,
    spec_file,
    tiercel,
    wait_for,
)
from tests.tracing import addresses, assert_only_loopback, traced
from tiercel.runs.folder import RunFolder

TWO = ("workers.count=2", "workers.cpus=0.5")
LONG = ("train.max_steps=100000", "train.val_every=0")


@pytest.fixture(scope="module")
def expected(tmp_path_factory, text):
    return run_job(tmp_path_factory.mktemp("expected"), text, *TWO)


@pytest.fixture
def without_ray_or_server(tmp_path):
    """An environment in which those packages cannot be imported."""
    blocked = ["ray", "fastapi", "starlette", "uvicorn", "sqlalchemy", "alembic", "httpx", "pydantic_settings"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({blocked}))")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.fixture
def start(tmp_path, text):
    """Starts a long run and waits for its first steps. Whatever it started must be gone after the test."""
    started = []

    def start(*flags, prefix=()):
        command = [
            *prefix,
            *TIERCEL,
            "train",
            spec_file(tmp_path, text, *TWO, *LONG),
            "--run-dir",
            tmp_path / "run",
            *flags,
        ]
        driver = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
        started.append(driver)
        wait_for(lambda: len(curve(tmp_path / "run")) >= 3 or driver.poll() is not None, "the first steps")
        started.extend(driver.children(recursive=True))
        return driver

    yield start
    assert_all_end(started)


@pytest.mark.slow
def test_no_ray_needs_neither_ray_nor_the_server(tmp_path, text, expected, without_ray_or_server):
    command = ("train", spec_file(tmp_path, text), "--run-dir", "run", "--no-ray", "--set", "workers.count=2")
    first = tiercel(*command, "--stop-at", 5, env=without_ray_or_server, cwd=tmp_path)
    assert (first.returncode, first.stdout) == (0, "stopped at step 5 of 10; the run is in run\n"), first.stderr
    second = tiercel(*command, env=without_ray_or_server, cwd=tmp_path)
    assert second.returncode == 0, second.stderr
    assert {line.split()[0] for line in second.stderr.splitlines()} == {"attempt", "step", "saved"}

    as_json, as_csv = (
        tiercel("metrics", "run", "--format", name, env=without_ray_or_server, cwd=tmp_path) for name in ("json", "csv")
    )
    assert results(json.loads(as_json.stdout)) == results(expected)
    rows = list(csv.DictReader(as_csv.stdout.splitlines()))
    assert [float(row["val_loss"]) if row["val_loss"] else None for row in rows] == column(expected, "val_loss")


@pytest.mark.thorough
@pytest.mark.slow
def test_torchrun(tmp_path, text, expected):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    train = ["-m", "tiercel_service", "train", spec_file(tmp_path, text, *TWO), "--run-dir", tmp_path / "run"]
    for _ in range(2):  # the second finds nothing left to do, and rank 1 must learn that too
        subprocess.run([*torchrun, *train, "--no-ray"], check=True)
        assert results(curve(tmp_path / "run")) == results(expected)


@pytest.mark.thorough
def test_torchrun_rolls_a_spike_back_and_passes_over_a_damaged_checkpoint(tmp_path, spiky):
    keys = (*SPIKY, *TWO, "batch.micro_batch_size=2", "train.on_spike=rollback", "train.keep_checkpoints=2")
    expected, run_dir = run_job(tmp_path / "local", spiky, *keys), tmp_path / "run"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    train = [*torchrun, *TIERCEL[1:], "train", spec_file(tmp_path, spiky, *keys), "--no-ray", "--run-dir", run_dir]
    subprocess.run([*train, "--stop-at=45"], check=True, timeout=200)
    file = next(file for file in RunFolder(run_dir).checkpoint(45).files if "rank-00001" in file.place.name)
    file.place.write(bytes(file.size))
    subprocess.run(train, check=True, timeout=200)
    assert column(events(run_dir, "end"), "outcome") == ["rolled_back", "stopped", "damaged", "succeeded"]
    assert results(curve(run_dir)) == results(expected)


@pytest.mark.thorough
@pytest.mark.ray
def test_on_its_own_ray_a_job_stays_on_loopback_and_saves_at_ctrl_c(tmp_path, text, start):
    tracer = start(prefix=traced(tmp_path / "trace"))
    tracer.children()[0].send_signal(signal.SIGINT)
    errors = tracer.communicate()[1]
    assert tracer.returncode == 75, errors
    assert {line.split()[0] for line in errors.splitlines()} == {"warning:", "attempt", "step", "saved"}, errors
    assert_only_loopback(tmp_path / "trace")
    records = curve(tmp_path / "run")
    assert RunFolder(tmp_path / "run").checkpoint_steps()[-1] == len(records)
    assert results(records) == results(run_job(tmp_path / "local", text, *TWO, *LONG, stop_at=len(records)))


@pytest.mark.ray  # for the sealed network
def test_the_trace_sees_what_is_not_loopback(tmp_path):
    script = "import socket; s = socket.create_server(('', 0)); socket.socket().connect_ex(s.getsockname())"
    subprocess.run([*traced(tmp_path / "trace"), sys.executable, "-c", script], check=True)
    assert list(addresses(tmp_path / "trace")) == [("listen", "0.0.0.0"), ("connect", "0.0.0.0")]
    with pytest.raises(AssertionError):
        assert_only_loopback(tmp_path / "trace")


@pytest.mark.slow
@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.thorough), signal.SIGTERM])
def test_a_signal_saves_and_loses_no_step(tmp_path, text, start, number):
    driver = start("--no-ray")
    os.killpg(driver.pid, number)  # as a terminal or a batch system does
    errors = driver.communicate()[1]
    assert driver.returncode == 75, errors
    reached = len(curve(tmp_path / "run"))
    resumed = run_job(tmp_path / "run", text, *LONG, stop_at=reached + 2)
    assert column(resumed, "attempt") == [1] * reached + [2] * 2
    assert_same_run(resumed, run_job(tmp_path / "straight", text, *LONG, stop_at=reached + 2), 1e-4)


@pytest.mark.slow
def test_a_signal_that_another_thread_receives_stops_the_run_too(tmp_path, start):
    driver = start("--no-ray")
    _, other, *_ = psutil.Process(driver.pid).threads()
    os.kill(other.id, signal.SIGTERM)  # Linux may choose any thread, and prefers the one whose id is given
    errors = driver.communicate(timeout=60)[1]
    assert driver.returncode == 75, errors
    assert RunFolder(tmp_path / "run").checkpoint().step == len(curve(tmp_path / "run"))


@pytest.mark.slow
def test_workers_die_with_their_driver_and_leave_no_folder(tmp_path, text, start, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # short enough for a socket's name
        monkeypatch.setenv("TMPDIR", scratch)
        driver = start("--no-ray")
        assert {folder.name[:5] for folder in Path(scratch).iterdir()} >= {"pymp-", "tierc"}
        driver.kill()
        driver.communicate()  # returns when the workers, which share its standard error, are gone too
        wait_for(lambda: not [*Path(scratch).glob("pymp-*"), *Path(scratch).glob("tiercel-*")], "the sweep", 10)
        monkeypatch.delenv("TMPDIR")
    step = len(curve(tmp_path / "run")) + 1
    assert column(run_job(tmp_path / "run", text, *LONG, stop_at=step), "step") == list(range(1, step + 1))


def test_bad_input_exits_with_2_and_leaves_nothing(tmp_path):
    spec = spec_file(tmp_path, "absent.txt", "optimiser.lr=1")
    run = tiercel("train", spec, "--run-dir", tmp_path / "run", "--no-ray")
    assert (run.returncode, run.stdout) == (2, "")
    assert run.stderr.splitlines() == [
        "error: the spec has 2 problems:",
        "  optimiser: unknown key; did you mean optimizer?",
        f"  data.sources[0]: {tmp_path}/absent.txt does not exist; name a text, JSONL, Parquet or Arrow file, a "
        "folder, a glob or a .bin/.idx prefix",
    ]
    assert not (tmp_path / "run").exists()
    assert "is not a run folder" in tiercel("metrics", tmp_path).stderr


@pytest.mark.thorough
def test_the_doctor(without_ray_or_server):
    run = tiercel("doctor", "--json", env=without_ray_or_server)
    assert run.returncode == 0, run.stdout + run.stderr
    report = json.loads(run.stdout)
    assert "gloo" in report["found"]["collectives"]
    assert {"RG-LRU", "local attention", "train, save, resume"} <= {check["check"] for check in report["checks"]}


def test_the_doctor_fails_on_a_wrong_kernel(monkeypatch):
    from tiercel.doctor.checkup import run_checks
    from tiercel.kernels.on_cpu import rglru

    right = rglru.forward
    monkeypatch.setattr(rglru, "forward", lambda *inputs: tuple(found * 1.001 for found in right(*inputs)))
    finding = next(finding for finding in run_checks() if finding.device == "cpu")
    assert (finding.check, finding.passed) == ("RG-LRU", False)
