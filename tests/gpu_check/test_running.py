"""The check as a real process, over parts that misbehave."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from gpu_check import schedule
from gpu_check.parts import PARTS, Part
from gpu_check.report import Report
from gpu_check.schedule import in_rounds, run_rounds
from tests.support import ROOT, assert_all_end, wait_for

HANGS_AND_SOUND = [Part(name, f"tests.gpu_check.odd_parts:{name}") for name in ("hangs", "sound")]


class Check:
    def __init__(self, out, *arguments):
        self.out = out
        command = [sys.executable, "-m", "tests.gpu_check.odd_parts", "--out", out, *arguments]
        self.process = subprocess.Popen(command, cwd=ROOT)

    def report(self):
        file = self.out / "report.json"
        return json.loads(file.read_text()) if file.exists() else {"parts": {}}

    def processes_of(self, name):
        ids = wait_for(lambda: self.report()["parts"].get(name, {}).get("passed", {}).get("first"), "a first result")
        return [psutil.Process(int(pid)) for pid in ids.split()]

    def finish(self, code):
        assert self.process.wait(120) == code
        return self.report()["parts"]


@pytest.fixture
def check(tmp_path):
    started = []
    yield lambda *arguments: started.append(Check(tmp_path, *arguments)) or started[-1]
    for each in started:
        each.process.terminate()
        each.process.wait()


def parts_in(report):
    return json.loads(report.path.read_text())["parts"]


def statuses(parts):
    return {name: part["status"] for name, part in parts.items()}


def test_the_report_is_written_as_it_goes(check, tmp_path):
    run = check("hangs", "skipped", "sound")
    processes = run.processes_of("hangs")
    early = run.report()
    assert (early["verdict"], early["parts"]["hangs"]["not_reached"]) == ("unfinished", ["second"])
    assert statuses(early["parts"]) == {"hangs": "running", "skipped": "not reached", "sound": "not reached"}
    time.sleep(0.5)  # it looks for a part's children five times a second
    (tmp_path / "go on").touch()
    assert statuses(run.finish(0)) == {"hangs": "passed", "skipped": "skipped", "sound": "passed"}
    assert run.report()["verdict"] == "rehearsed on the CPU"
    assert "wrong" in run.report()["not_asked_for"]
    assert_all_end(processes, 5)


def test_a_part_that_is_killed(check):
    run = check("hangs", "sound")
    processes = run.processes_of("hangs")
    time.sleep(0.5)
    processes[0].kill()
    parts = run.finish(1)
    assert statuses(parts) == {"hangs": "crashed", "sound": "passed"}
    assert parts["hangs"]["reason"].startswith("killed by signal 9")
    assert (list(parts["hangs"]["passed"]), parts["hangs"]["not_reached"]) == (["first"], ["second"])
    assert_all_end(processes, 5)


def test_parts_that_hang_or_freeze_leave_time_for_the_rest(check, tmp_path):
    run = check("hangs", "freezes", "sound", "--minutes", "0.4")  # the last share must outlast two slow kills
    processes = run.processes_of("hangs") + run.processes_of("freezes")
    assert statuses(run.finish(1)) == {"hangs": "out of time", "freezes": "out of time", "sound": "passed"}
    assert " in hangs" in (tmp_path / "log.txt").read_text(), "the stack shows where it hung"
    assert_all_end(processes, 5)


def test_the_time_limit(tmp_path, monkeypatch):
    slept = []
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append))
    monkeypatch.chdir(ROOT)
    report = Report(tmp_path, ["hangs", "sound"], [])
    run_rounds(in_rounds(HANGS_AND_SOUND, at_once=1), 3.6, report, tmp_path, threading.Event())
    assert statuses(parts := parts_in(report)) == {"hangs": "out of time", "sound": "not reached"}
    assert 2 <= parts["hangs"]["seconds"] < 3.6


def test_failures_of_every_kind_fail_it(check):
    run = check("raises", "wrong", "silent", "forgetful")
    parts = run.finish(1)
    assert statuses(parts) == {"raises": "crashed", "wrong": "failed", "silent": "failed", "forgetful": "failed"}
    assert parts["raises"]["last_output"][-1] == "ValueError: no such kernel"
    assert (parts["wrong"]["failed"], run.report()["verdict"]) == ({"first": "off by one"}, "failed")


def test_a_stop_signal_ends_the_parts_and_the_report(check):
    run = check("hangs", "sound")
    processes = run.processes_of("hangs")
    run.process.terminate()
    assert statuses(run.finish(1)) == {"hangs": "interrupted", "sound": "not reached"}
    assert_all_end(processes, 5)


def test_a_part_ends_with_a_check_that_is_killed(check, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # nobody is left to clean up
    run = check("hangs")
    *group, outside = run.processes_of("hangs")
    outside.kill()
    run.process.kill()
    assert statuses(run.finish(-signal.SIGKILL)) == {"hangs": "running"}
    wait_for(lambda: all(map(has_ended, group)), "the part to end", 10)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_part_that_hangs_does_not_hold_up_one_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    report, stopping = Report(tmp_path, ["hangs", "sound"], []), threading.Event()
    rounds = in_rounds(HANGS_AND_SOUND, at_once=2)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(run_rounds, rounds, time.monotonic() + 60, report, tmp_path, stopping)
        wait_for(lambda: statuses(parts_in(report)) == {"hangs": "running", "sound": "passed"}, "the sound part", 60)
        stopping.set()
        run.result()
    assert statuses(parts_in(report)) == {"hangs": "interrupted", "sound": "passed"}


@pytest.mark.parametrize("at_once", [0, 3, 15])
def test_a_timed_part_runs_alone(at_once):
    rounds = in_rounds(PARTS, at_once)
    assert [part for parts in rounds for part in parts] == list(PARTS)
    assert all(len(parts) == 1 for parts in rounds if any(part.is_timed for part in parts))
    assert max(map(len, rounds)) == min(max(1, at_once), 4)  # the first call's checks


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("--call 1 dense", "either a call or parts"),
        ("kernals", "choose among machine, kernels"),
        ("--minutes 0", "above 0"),
        ("--out Makefile/x", "another folder"),
    ],
)
def test_bad_arguments(arguments, cure):
    command = [sys.executable, "-m", "gpu_check", *arguments.split()]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, cure in run.stderr) == (2, True), run.stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_wrong_kernel_fails_it(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    part = check("wrong_kernel").finish(1)["wrong_kernel"]
    assert (part["status"], "not_reached" in part) == ("failed", False)
    assert {label.partition(",")[0] for label in part["failed"]} == {"convolution"}
    assert not [label for label in part["passed"] if label.startswith("convolution")]


@pytest.mark.thorough
@pytest.mark.timeout(1900)
def test_the_whole_rehearsal(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={tmp_path}", "MINUTES=30"]
    assert subprocess.run(command, cwd=ROOT, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}).returncode == 0
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert {name for name, part in parts.items() if part["status"] != "passed"} == {"compiled", "engine"}
    for name in ("dense", "dense_fp8", "moe", "moe_bf16"):
        figures = parts[name]["figures"]
        assert figures["speed"]["peak_memory_gib"] > figures["speed"]["plan_memory_gib"] > 0
        assert (tmp_path / figures["profile"]["trace"]).exists()
