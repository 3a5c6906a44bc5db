"""Kills, hangs and bad disks, with local workers."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.support import DRILL, column, curve, reached, require, results, run_job, wait_for, weights, worker
from tiercel.runs.attempt import Attempt, RunFailed, WorkersLost
from tiercel.runs.checkpoints import find_damage
from tiercel.runs.folder import RunFolder
from tiercel.runs.heartbeats import Heartbeat, Pulse

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tmp_path, text):
    with ThreadPoolExecutor(1) as driver:
        yield lambda *overrides: driver.submit(run_job, tmp_path, text, *DRILL, *overrides)


def assert_undisturbed(run_dir, undisturbed):
    assert results(curve(run_dir)) == results(curve(undisturbed))
    assert_close(weights(run_dir), weights(undisturbed), atol=0, rtol=0)


def events(run_dir, kind):
    return [event.data for event in RunFolder(run_dir).events.read() if event.kind == kind]


@pytest.mark.parametrize(
    ("blow", "reason"), [("kill", "worker 1 was killed by SIGKILL"), ("suspend", "frozen: worker 1 (pid {pid} on ")]
)
def test_a_dead_or_frozen_worker_is_named_and_replaced(tmp_path, start, undisturbed, blow, reason):
    run = start("train.stall_timeout_s=3")
    reached(tmp_path, 14)
    getattr(victim := worker(tmp_path, 1), blow)()
    run.result()
    assert_undisturbed(tmp_path, undisturbed)
    assert reason.format(pid=victim.pid) in events(tmp_path, "end")[0]["reason"]
    assert (column(events(tmp_path, "end"), "outcome"), victim.is_running()) == (["lost", "succeeded"], False)
    assert events(tmp_path, "rewind")[0]["step"] in (5, 10, 15)  # a save may still have been under way


def test_a_kill_during_a_save_leaves_the_older_checkpoint(tmp_path, start, undisturbed):
    run = start()
    reached(tmp_path, 6)
    victim, draft = worker(tmp_path, 0), RunFolder(tmp_path).scratch / "1" / "step-00000010"
    while not draft.exists():
        assert not run.done()
        time.sleep(0.001)
    victim.kill()
    run.result()
    assert column(events(tmp_path, "start"), "step") == [0, 5]
    assert_undisturbed(tmp_path, undisturbed)
    assert [path.name for path in tmp_path.glob(".*")] == [".lock"]


def test_only_failures_with_no_new_checkpoint_use_up_the_restarts(tmp_path, start):
    run = start("train.max_restarts=1")
    for attempt, step in enumerate((2, 7, 7), 1):
        reached(tmp_path, step, attempt)
        wait_for(lambda step=step: step < 5 or RunFolder(tmp_path).checkpoint_steps(), "the checkpoint")
        worker(tmp_path, 0).kill()
    with pytest.raises(RunFailed, match=r"killed by SIGKILL; that is failure 2 with no new checkpoint"):
        run.result()
    assert column(events(tmp_path, "end"), "outcome") == ["lost", "lost", "failed"]


def test_a_worker_that_lives_but_hangs_is_named_too(tmp_path, undisturbed):
    spec = RunFolder(undisturbed).read_manifest().spec
    spec = spec.model_copy(update={"train": spec.train.model_copy(update={"stall_timeout_s": 1})})
    (attempt := Attempt(spec, RunFolder(tmp_path), 1, 2, 0, None)).open()
    with Heartbeat(attempt, 0) as ahead, Heartbeat(attempt, 1):
        ahead.advance(stepped=True)
        pulse = Pulse(attempt)
        assert "furthest behind: worker 1 (pid" in wait_for(lambda: pulse.listen() or pulse.stall(), "the stall")


def test_an_error_that_would_only_repeat_fails_at_once(tmp_path, text):
    huge = ("model.ffn_hidden_size=16777216", "model.hidden_size=65536", "workers.count=2")
    with pytest.raises(RunFailed, match=r"out of memory \(.*allocate.*recompute_granularity"):
        run_job(tmp_path, text, *huge, "model.block_pattern=[attention]", "model.num_attention_heads=4096")
    assert column(events(tmp_path, "end"), "outcome") == ["failed"]


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("harm", "name", "reason"),
    [
        (lambda file: os.truncate(file, 100), "__1_0.distcp", "__1_0.distcp has 100 bytes instead of"),
        (flip, "__0_0.distcp", "__0_0.distcp does not match its checksum"),
        (Path.unlink, ".metadata", ".metadata is missing"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(tmp_path, text, undisturbed, harm, name, reason):
    folder = RunFolder(shutil.copytree(undisturbed, tmp_path / "run"))
    harm(folder.checkpoint(20) / name)
    run_job(folder.path, text, *DRILL)
    (damaged,) = events(folder.path, "damaged")
    assert (damaged["step"], reason in damaged["reason"]) == (20, True)
    assert_undisturbed(folder.path, undisturbed)


def test_harm_to_any_file_is_found(tmp_path, undisturbed):
    checkpoint = shutil.copytree(RunFolder(undisturbed).checkpoint(20), tmp_path / "copy")
    for file in list(checkpoint.iterdir()):
        content = file.read_bytes()
        for harm in (flip, Path.unlink):
            harm(file)
            assert find_damage(checkpoint), file
        file.write_bytes(content)
    assert find_damage(checkpoint) is None


@pytest.mark.parametrize("harm", [lambda checkpoint: flip(checkpoint / "common.pt"), shutil.rmtree])
def test_a_run_with_no_whole_checkpoint_never_starts_from_scratch(tmp_path, text, undisturbed, harm):
    folder = RunFolder(shutil.copytree(undisturbed, tmp_path / "run"))
    for step in folder.checkpoint_steps():
        harm(folder.checkpoint(step))
    for _ in range(2):
        with pytest.raises(RunFailed, match=r"every checkpoint in .* is damaged"):
            run_job(folder.path, text, *DRILL)
    assert curve(folder.path) == curve(undisturbed)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 16 MB, mounted where only a helper process and this path see it."""
    script = 'mount -t tmpfs -o size=16m none "$0" && echo mounted && read _'
    command = ["unshare", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        require(holder.stdout.readline(), "mounting needs root or user namespaces")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_full_disk_is_explained_and_the_run_resumes_once_there_is_room(small_disk, text, undisturbed):
    folder, filler = RunFolder(small_disk / "run"), small_disk / "filler"
    run_job(folder.path, text, *DRILL, stop_at=5)
    filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - 200_000))
    with pytest.raises(RunFailed, match=r"disk is full .*make room, then resume"):
        run_job(folder.path, text, *DRILL)
    assert (folder.checkpoint_steps(), find_damage(folder.checkpoint(5))) == ([5], None)
    assert column(events(folder.path, "end"), "outcome") == ["stopped", "failed"]
    filler.unlink()
    run_job(folder.path, text, *DRILL)
    assert_undisturbed(folder.path, undisturbed)


def test_a_stale_attempt_can_change_nothing(tmp_path, undisturbed):
    folder = RunFolder(shutil.copytree(undisturbed, tmp_path / "run"))
    stale, newer = (Attempt(folder.read_manifest().spec, folder, number, 2, 0, None) for number in (2, 3))
    stale.open()
    newer.open()
    newer.record("start", step=20)
    with pytest.raises(WorkersLost, match="attempt 2 has been replaced"):
        stale.record("metrics", step=21)
    with pytest.raises(FileNotFoundError):
        folder.prune_checkpoints(1, through=stale.scratch)
    folder.events.append("metrics", step=21, attempt=2)  # it froze between its check and its write
    assert curve(folder.path) == curve(undisturbed)
    assert folder.checkpoint_steps() == RunFolder(undisturbed).checkpoint_steps()
