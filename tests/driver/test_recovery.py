"""Kills, hangs and bad disks, with local workers, in a folder and in a bucket."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from tests.support import (
    DRILL,
    assert_undisturbed,
    column,
    copy_run,
    curve,
    events,
    reached,
    run_job,
    wait_for,
    worker,
)
from tests.tampering import in_workers
from tiercel.driver.recorder import Recorder
from tiercel.errors import Damaged, RunFailed
from tiercel.runs.folder import RunFolder

pytestmark = pytest.mark.slow
in_each_store = pytest.mark.parametrize(
    "store", ["folder", *(pytest.param(kind, marks=pytest.mark.thorough) for kind in ("s3", "cached"))], indirect=True
)


@pytest.fixture
def start(store, text, gate):
    with in_workers(gate.install), ThreadPoolExecutor(1) as driver:
        yield lambda *overrides: driver.submit(run_job, store, text, *DRILL, *overrides)
        gate.open()


def saved(store, step):
    wait_for(lambda: step in column(events(store, "checkpoint"), "step"), f"the checkpoint of step {step}")


@in_each_store
@pytest.mark.parametrize(
    ("blow", "timeout_s", "reason"),
    [("kill", 600, "worker 1 was killed by SIGKILL"), ("suspend", 10, "frozen: worker 1 (pid {pid} on ")],
)
def test_a_dead_or_frozen_worker_is_named_and_replaced(store, start, gate, undisturbed, blow, timeout_s, reason):
    gate.close_after(12)
    run = start(f"train.stall_timeout_s={timeout_s}")
    reached(store, 12)
    saved(store, 10)
    getattr(victim := worker(store, 1), blow)()
    gate.open()
    run.result()
    assert_undisturbed(store, undisturbed)
    assert reason.format(pid=victim.pid) in events(store, "end")[0]["reason"]
    assert (column(events(store, "end"), "outcome"), victim.is_running()) == (["lost", "succeeded"], False)
    assert column(events(store, "start"), "step") == [0, 10]


@in_each_store
def test_a_kill_during_a_save_leaves_the_older_checkpoint(store, start, gate, undisturbed, monkeypatch):
    """The first part of step 10 to be reported ends both workers, and the other goes unheard."""
    hear = Recorder.handle_message

    def kill_at_the_first_part(recorder, kind, body):
        if (kind, body.get("step")) != ("saved", 10) or len(events(store, "start")) > 1:
            return hear(recorder, kind, body)
        with suppress(psutil.NoSuchProcess):
            worker(store, 0).kill()
        return gate.open()

    monkeypatch.setattr(Recorder, "handle_message", kill_at_the_first_part)
    gate.close_after(11)
    start().result()
    assert column(events(store, "start"), "step") == [0, 5]
    assert_undisturbed(store, undisturbed)
    assert [(save.step, save.attempt) for save in RunFolder(store).all_checkpoints()] == [(15, 2), (19, 2), (20, 2)]


@in_each_store
def test_only_failures_with_no_new_checkpoint_use_up_the_restarts(store, start, gate):
    gate.close_after(2)
    run = start("train.max_restarts=1", "train.checkpoint_every=12")
    reached(store, 2)
    worker(store, 0).kill()
    gate.close_after(13)
    for attempt in (2, 3):
        reached(store, 13, attempt)
        saved(store, 12)
        worker(store, 0).kill()
    with pytest.raises(RunFailed, match=r"killed by SIGKILL; that is failure 2 with no new checkpoint"):
        run.result()
    assert column(events(store, "end"), "outcome") == ["lost", "lost", "failed"]


def test_an_error_that_would_only_repeat_fails_at_once(tmp_path, text):
    huge = ("model.ffn_hidden_size=16777216", "model.hidden_size=65536", "workers.count=2")
    with pytest.raises(RunFailed, match=r"out of memory \(.*allocate.*recompute_granularity"):
        run_job(tmp_path, text, *huge, "model.block_pattern=[attention]", "model.num_attention_heads=4096")
    assert column(events(tmp_path, "end"), "outcome") == ["failed"]


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write(bytes(content))


def file_of(checkpoint, words):
    return next(file.place for file in checkpoint.files if words in file.place.name)


@in_each_store
@pytest.mark.parametrize(
    ("harm", "words", "reason"),
    [
        (lambda file: file.write(bytes(100)), "rank-00001", "has 100 bytes instead of"),
        (flip, "rank-00001", "does not match its checksum"),
        pytest.param(lambda file: file.delete(), "rank-00000", "is missing", marks=pytest.mark.thorough),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_and_kept(store, text, undisturbed, harm, words, reason):
    """In the middle of a run, so that it is a worker that finds a wrong bit."""
    (folder := copy_run(undisturbed, store)).checkpoint(20).remove()
    harm(file := file_of(folder.checkpoint(19), words))
    run_job(store, text, *DRILL, "train.max_restarts=0")
    (damaged,) = events(store, "damaged")
    assert (damaged["step"], damaged["reason"].startswith(f"{file.name} {reason}")) == (19, True)
    assert_undisturbed(store, undisturbed)
    assert [save.attempt for save in folder.all_checkpoints() if save.step == 19] == [1, folder.checkpoint(19).attempt]


def test_harm_to_any_file_is_found(tmp_path, undisturbed):
    folder = copy_run(undisturbed, tmp_path / "run")
    for file in [file.place for file in folder.checkpoint(20).files]:
        content = file.read_bytes()
        flip(file)
        with pytest.raises(Damaged):
            folder.checkpoint(20).verify()
        file.write(content)
    folder.checkpoint(20).verify()


@pytest.mark.parametrize(
    "harm",
    [lambda saved: flip(saved.index_file), lambda saved: flip(file_of(saved, "rank")), lambda saved: saved.remove()],
)
def test_a_run_with_no_whole_checkpoint_never_starts_from_scratch(tmp_path, text, undisturbed, harm):
    folder = copy_run(undisturbed, tmp_path / "run")
    for checkpoint in folder.checkpoints():
        harm(checkpoint)
    for _ in range(2):
        with pytest.raises(RunFailed, match=r"every checkpoint in .* is (damaged|gone)"):
            run_job(folder.place, text, *DRILL, "workers.count=1")
    assert curve(folder.place) == curve(undisturbed)

    shutil.copytree(undisturbed / "checkpoints", tmp_path / "run" / "checkpoints", dirs_exist_ok=True)  # the cure
    assert run_job(folder.place, text, *DRILL) == curve(undisturbed)


def test_a_full_disk_is_explained_and_the_run_resumes_once_there_is_room(small_disk, text, undisturbed):
    folder, filler = RunFolder(small_disk / "run"), small_disk / "filler"
    run_job(folder.place, text, *DRILL, stop_at=5)
    filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - 300_000))
    with pytest.raises(RunFailed, match=r"disk is full .*make room, then resume"):
        run_job(folder.place, text, *DRILL)
    folder.checkpoint().verify()
    assert (folder.checkpoint_steps(), len(folder.all_checkpoints())) == ([5], 1)
    assert column(events(folder.place, "end"), "outcome") == ["stopped", "failed"]
    filler.unlink()
    run_job(folder.place, text, *DRILL)
    assert_undisturbed(folder.place, undisturbed)


@in_each_store
def test_a_run_that_is_deleted_under_its_job_fails_as_that(store, start):
    run = start("train.max_steps=100000")
    reached(store, 2)
    store.delete_all()
    with pytest.raises(RunFailed, match="was deleted while the job ran"):
        run.result()
