"""The control channel, and what a driver concludes from it."""

import json
import re
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from multiprocessing.connection import answer_challenge, deliver_challenge
from types import SimpleNamespace

import pytest

from benchmarks.storage.channel import many_ranks
from tests.support import document, events, wait_for
from tiercel.control import channel, stalls
from tiercel.control.attempt import Attempt
from tiercel.control.channel import ControlClient, ControlServer
from tiercel.control.stalls import Member, StallDetector
from tiercel.driver.launchers.local import LocalLauncher
from tiercel.driver.recorder import Recorder
from tiercel.driver.watchdog import DriverContext, Watchdog
from tiercel.errors import WorkersLost
from tiercel.runs.folder import RunFolder
from tiercel.spec.job import JobSpec


@contextmanager
def watched(run_dir, workers, *overrides):
    spec, folder, stopping = JobSpec.parse(document("text", *overrides)), RunFolder(run_dir), threading.Event()
    stall_detector = StallDetector(workers, spec.train.stall_timeout_s)
    with (
        folder.writing() as events,
        Recorder(spec, folder, events, stall_detector, None) as recorder,
        ControlServer("127.0.0.1", stall_detector, recorder.handle_message) as server,
    ):
        attempt = Attempt(spec, {}, folder, 1, workers, server.address)
        with Watchdog(attempt, server, recorder, DriverContext(LocalLauncher(), stopping, lambda: None)) as watchdog:
            yield attempt, watchdog, stopping


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_stop_kills_only_workers_that_have_not_begun_however_recently_they_did(tmp_path, has_begun):
    with watched(tmp_path, 1) as (attempt, watchdog, stopping), ExitStack() as workers:
        control = has_begun and workers.enter_context(ControlClient(attempt, 0))
        wait_for(lambda: bool(watchdog.stall_detector.members) == has_begun, "its greeting")
        stopping.set()
        wait_for(lambda: control.must_stop if control else watchdog.has_aborted, "the request")
    assert watchdog.has_aborted != has_begun


def test_a_worker_that_lives_but_hangs_is_named(tmp_path):
    with (
        watched(tmp_path, 2, "train.stall_timeout_s=1") as (attempt, watchdog, _),
        ControlClient(attempt, 0) as ahead,
        ControlClient(attempt, 1),
    ):
        ahead.advance(stepped=True)
        assert "furthest behind: worker 1 (pid" in str(wait_for(lambda: watchdog.failure, "the stall"))


@pytest.mark.parametrize("timeout_s", [1, 10, 600])
def test_a_driver_that_was_frozen_does_not_blame_its_workers(monkeypatch, timeout_s):
    stall_detector, now = StallDetector(1, timeout_s), time.monotonic()
    stall_detector.join(Member(0, "host", 1, None))
    stall_detector.heartbeat(0, 1, True)
    monkeypatch.setattr(stalls, "time", SimpleNamespace(monotonic=lambda: now + 3600))
    stall_detector.tick()
    assert stall_detector.stall() is None


def test_only_the_attempts_secret_opens_the_channel_and_strangers_hold_nobody_up(tmp_path):
    with watched(tmp_path, 1) as (attempt, watchdog, _), ExitStack() as strangers:
        for said in (b"", b"GET / HTTP/1.1\r\n\r\n"):
            strangers.enter_context(socket.create_connection(attempt.driver[:2])).sendall(said)
        impostor = replace(attempt, driver=attempt.driver._replace(secret=b"guess"))
        with pytest.raises(WorkersLost, match="cannot reach its driver"), ControlClient(impostor, 0):
            pass
        assert not watchdog.stall_detector.members
        with ControlClient(attempt, 0) as control:
            control.record("waiting", reason="heard")
    assert [event.data["reason"] for event in attempt.folder.events.read() if event.kind == "waiting"] == ["heard"]
    assert repr(attempt.driver.secret) not in repr(attempt)


def test_a_worker_that_freezes_halfway_through_a_message_holds_up_no_other(tmp_path):
    reason = "long" * 100_000
    message = json.dumps(["event", {"event": "waiting", "data": {"reason": reason}}]).encode() + b"\n"
    with (
        watched(tmp_path, 2) as (attempt, watchdog, _),
        socket.create_connection(attempt.driver[:2]) as frozen,
        ControlClient(attempt, 0) as other,
    ):
        connection = channel._JsonConnection(frozen, attempt.driver.secret, answer_challenge, deliver_challenge)
        connection.send("hello", **Member(1, "host", 1, None)._asdict())
        wait_for(lambda: len(watchdog.stall_detector.members) == 2, "both greetings")
        frozen.sendall(message[:-9])
        other.record("waiting", reason="short")
        wait_for(lambda: events(tmp_path, "waiting"), "the other's event", seconds=20)
        frozen.sendall(message[-9:])
    assert [event["reason"] for event in events(tmp_path, "waiting")] == ["short", reason]


@pytest.mark.thorough
def test_a_silent_rank_is_named_among_1024(tmp_path):
    _, said = many_ranks(tmp_path, 1024, silent=777, measured_s=0.1, timeout_s=10)
    assert re.search(r"; frozen: worker 777 \(pid \d+ on [^)]*\)$", said)
