"""From format 1: on the stored fixture, and on what the first release itself writes."""

import itertools
import json
import os
import shutil
import signal
import subprocess

import pytest

from tests.support import (
    DRILL,
    FIXTURES,
    TIERCEL,
    assert_goes_on_alike,
    column,
    copy_run,
    events,
    reached,
    run_job,
    spec_file,
    tiercel,
    unpack,
    unpack_release,
    wait_for,
    weights,
)
from tiercel.errors import Damaged
from tiercel.runs import compaction as packing
from tiercel.runs.capacity import advise
from tiercel.runs.folder import RunFolder
from tiercel.runs.manifest import Origin
from tiercel.storage import OnDisk


@pytest.fixture
def old(tmp_path):
    """The run with experts."""
    unpack(FIXTURES / "stored" / "format-1.tar.xz", tmp_path)
    return next(run for run in (tmp_path / "home" / "runs").iterdir() if RunFolder(run).read_manifest().spec.moe)


def migrate(run_dir):
    with RunFolder(run_dir).writing():
        pass


def contents(run_dir):
    folder = RunFolder(run_dir)
    written_then = [event for event in folder.events.read() if event.kind not in ("driver", "released")]
    return written_then, folder.read_manifest(), folder.checkpoint_steps(), advise(folder)


class Killed(BaseException):
    pass


def test_a_migration_that_is_killed_at_any_point_can_be_run_again(old, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SEALED_FROM", 2000)
    expected = contents(old)
    for moment in itertools.count():
        run_dir, deeds = shutil.copytree(old, tmp_path / str(moment)), itertools.count()
        with monkeypatch.context() as patch:
            for name in ("write", "delete", "delete_all"):
                deed = getattr(OnDisk, name)

                def fatal(*arguments, deed=deed, deeds=deeds, moment=moment):
                    if next(deeds) == moment:
                        raise Killed
                    return deed(*arguments)

                patch.setattr(OnDisk, name, fatal)
            try:
                migrate(run_dir)
                break
            except Killed:
                pass
        assert contents(run_dir) == expected
        migrate(run_dir)
        assert contents(run_dir) == expected
        assert not {"events.jsonl", "handover.json"} & {file.name for file in run_dir.iterdir()}
    assert moment > 10


def test_each_event_keeps_its_cursor_and_what_format_1_passed_over_stays_out(old):
    with (old / "events.jsonl").open("a") as log:
        log.write('{"event": "start", "attempt": 2, "step": 3}\n\0\0\0"step": 9}\n')
        log.write('{"event": "metrics", "attempt": 1, "step": 7}\n{"event": "waiting", "attempt": 2}\n{"event": "metr')
    before = contents(old)
    assert [event.kind for event in before[0][-3:]] == ["end", "start", "waiting"]
    migrate(old)
    assert (contents(old), json.loads((old / "run.json").read_text())) == (before, {"format": 3})


def test_it_opens_in_a_bucket_too_and_its_checkpoints_are_still_checked(old, bucket):
    folder = copy_run(old, bucket / "run")
    assert contents(folder.place) == contents(old)
    assert all(
        ours.equal(theirs) for ours, theirs in zip(*(weights(run).values() for run in (old, folder.place)), strict=True)
    )
    for file in folder.checkpoint().files:
        file.place.write((content := file.place.read_bytes())[::-1])
        with pytest.raises(Damaged):
            weights(folder.place)
        file.place.write(content)


@pytest.mark.thorough
def test_a_job_that_the_first_release_was_killed_in_resumes_and_branches_into_the_same_steps(tmp_path, text, gate):
    env, keys = {"PYTHONPATH": unpack_release("0.1.0", tmp_path)}, (*DRILL, "moe.num_experts=2")
    train = ("train", spec_file(tmp_path, text, *keys), "--no-ray", "--run-dir")
    tiercel(*train, calm := tmp_path / "calm", env=env, check=True)
    command = [*TIERCEL, *train, run_dir := tmp_path / "run"]
    gate.close_after(8)
    with subprocess.Popen(command, env=os.environ | gate.env(env["PYTHONPATH"]), start_new_session=True) as driver:
        reached(run_dir, 8)
        wait_for(lambda: events(run_dir, "checkpoint"), "the checkpoint of step 5")
        os.killpg(driver.pid, signal.SIGKILL)
    assert (run_dir / "events.jsonl").exists()

    run_job(run_dir, text, *keys)
    assert_goes_on_alike(run_dir, calm)
    assert (column(events(run_dir, "start"), "step"), len(RunFolder(run_dir).all_checkpoints())) == ([0, 5], 3)
    assert "upgrade Tiercel" in tiercel("metrics", run_dir, env=env).stderr
    run_job(tmp_path / "branch", text, *keys, origin=Origin(str(calm), 15))
    assert_goes_on_alike(tmp_path / "branch", calm)


@pytest.mark.thorough
def test_a_branch_that_the_first_release_stored_resumes_as_it_did(tmp_path, text):
    env = {"PYTHONPATH": unpack_release("0.1.0", tmp_path)}
    keys = ("batch.global_batch_size=32", "optimizer.lr=1e-3", "train.max_steps=13")

    def released(name, *options):
        tiercel(
            "train", spec_file(tmp_path, text), "--no-ray", "--run-dir", tmp_path / name, *options, env=env, check=True
        )

    released("parent")
    branch = ("--from", f"{tmp_path}/parent@6", *(part for key in keys for part in ("--set", key)))
    released("whole", *branch)
    released("stopped", *branch, "--stop-at", 8)
    stored = RunFolder(shutil.copytree(tmp_path / "stopped", tmp_path / "copy")).read_manifest().spec
    assert stored.batch.schedule
    run_job(tmp_path / "stopped", text, *keys)
    as_stored = (f"{key}={json.dumps(value)}" for key, value in stored.model_dump(mode="json").items())
    run_job(tmp_path / "copy", text, *as_stored, amend=True)  # as the service starts it
    for name in ("stopped", "copy"):
        assert_goes_on_alike(tmp_path / name, tmp_path / "whole")
