"""The control channel: each side proves that it has the attempt's secret, and then they exchange lines of JSON.

A driver under Ray imports no torch, and one without has no Ray, so neither's parts would serve.
"""

import json
import os
import resource
import secrets
import selectors
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge, wait
from typing import Any, Self

from tiercel.control.attempt import Address, Attempt
from tiercel.control.stalls import Member, StallDetector
from tiercel.errors import WorkersLost
from tiercel.runs.events import EventKind, Record

_HANDSHAKE_S, _LAST_WORDS_S = 60, 5
_POLL_S = 0.05
_READ_BYTES = 2**16


class _Line:
    """Any thread may send, and one receives."""

    def __init__(self, connected: socket.socket, secret: bytes, *steps: Callable[[Connection, bytes], None]) -> None:
        """Takes the steps of the handshake."""
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_S, 0))
        with Connection(os.dup(connected.fileno())) as connection:
            for step in steps:
                step(connection, secret)
        self.socket, self._sending, self._unfinished = connected, threading.Lock(), bytearray()
        self.rank: int | None = None  # at the other end, once it has said so

    def send(self, kind: str, **body: Any) -> None:
        message = json.dumps([kind, body]).encode() + b"\n"
        with self._sending:
            self.socket.sendall(message)

    def receive(self) -> list[tuple[str, Record]]:
        """The messages that one read completes. A peer that freezes halfway through one holds up no reader."""
        if not (arrived := self.socket.recv(_READ_BYTES)):
            raise EOFError
        self._unfinished += arrived
        if b"\n" not in arrived:
            return []
        *messages, self._unfinished = self._unfinished.split(b"\n")
        return [json.loads(message) for message in messages]


class ControlServer:
    """The driver's side. `hear` gets all but heartbeats, on one thread. Once it is closed, workers exit.

    With a thread for each rank, a thousand of them spend their time asking for the interpreter's lock.
    """

    def __init__(self, host: str, stall_detector: StallDetector, hear: Callable[[str, Record], None]) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * stall_detector.workers + 1024)), hard))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self.stall_detector, self._hear = stall_detector, hear
        self._lines, self._admitting = selectors.DefaultSelector(), threading.Lock()
        self._thread = threading.Thread(target=self._run, name="hub", daemon=True)
        self._first: _Line | None = None  # rank 0's
        self._closes_at: float | None = None
        self._must_stop = False
        self._finished_ranks = 0
        self.all_finished = threading.Event()  # every worker has ended the attempt without an error

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, name="hub's door", daemon=True).start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        with self._admitting:
            self._closes_at = time.monotonic() + _LAST_WORDS_S
        self._thread.join()

    def request_stop(self) -> None:
        """Have the workers save and stop at the next step boundary. Rank 0 tells the others."""
        is_news, self._must_stop = not self._must_stop, True
        if is_news and self._first:
            with suppress(OSError):
                self._first.send("answer", stop=True)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                threading.Thread(target=self._admit, args=(self._listener.accept()[0],), daemon=True).start()

    def _admit(self, connected: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            line = _Line(connected, self.address.secret, deliver_challenge, answer_challenge)
            with self._admitting:
                if self._closes_at is None:
                    self._lines.register(connected, selectors.EVENT_READ, line)
                    return
        connected.close()

    def _run(self) -> None:
        try:
            while self._closes_at is None or (self._lines.get_map() and time.monotonic() < self._closes_at):
                for key, _ in self._lines.select(_POLL_S):
                    try:
                        self._listen(key.data)
                    except (OSError, EOFError):
                        self._hang_up(key.data)
        finally:
            with self._admitting, self._lines:
                self._closes_at = time.monotonic()
                for key in list(self._lines.get_map().values()):
                    self._hang_up(key.data)

    def _hang_up(self, line: _Line) -> None:
        self._lines.unregister(line.socket)
        with line.socket, suppress(OSError):
            line.socket.shutdown(socket.SHUT_RDWR)

    def _listen(self, line: _Line) -> None:
        for kind, body in line.receive():
            if line.rank is None:
                line.rank = (member := Member(**body)).rank
                self._first = self._first if member.rank else line
                if self.stall_detector.join(member):
                    self._hear("joined", {})
            elif kind == "beat":
                self.stall_detector.heartbeat(line.rank, **body)
                with suppress(OSError):  # a worker that has died may have said more
                    line.send("answer", stop=self._must_stop)
            elif kind == "bye":
                if body["has_finished"]:
                    self._finished_ranks += 1
                if self._finished_ranks == self.stall_detector.workers:
                    self.all_finished.set()
                raise EOFError
            else:
                self._hear(kind, body)


class ControlClient:
    """A worker's side. It ends the process when the driver has gone, or has been silent for `patience_s`."""

    def __init__(self, attempt: Attempt, rank: int, node: str | None = None, patience_s: float | None = None) -> None:
        self._driver, self._member = attempt.driver, Member(rank, socket.gethostname(), os.getpid(), node)
        self._interval = StallDetector.interval(attempt.spec.train.stall_timeout_s)
        self._patience_s = patience_s or attempt.peer_timeout.total_seconds()
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._work, self._has_stepped, self._is_leaving = 0, False, False
        self.must_stop = False

    def __enter__(self) -> Self:
        try:
            with ExitStack() as on_failure:
                connected = on_failure.enter_context(socket.create_connection(self._driver[:2], _HANDSHAKE_S))
                self._line = _Line(connected, self._driver.secret, answer_challenge, deliver_challenge)
                self._line.send("hello", **self._member._asdict())
                on_failure.pop_all()
        except (OSError, EOFError, AuthenticationError) as error:
            raise WorkersLost(
                f"worker {self._member.rank} on {self._member.host} cannot reach its driver at {self._driver!r} "
                f"({error}); let the cluster's nodes reach each other on any port"
            ) from None
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Waits until the driver has heard everything."""
        self._is_leaving = True
        with suppress(OSError):
            self._line.send("bye", has_finished=kind is None)
        self._thread.join(_LAST_WORDS_S if kind else None)

    def request_stop(self, *_: object) -> None:
        """Fit to be a signal's handler."""
        self.must_stop = True

    def advance(self, *, stepped: bool = False) -> None:
        self._work += 1
        self._has_stepped |= stepped

    def record(self, kind: EventKind, **data: Any) -> None:
        self.send("event", event=kind, data=data)

    def send(self, kind: str, **body: Any) -> None:
        try:
            self._line.send(kind, **body)
        except OSError:
            raise WorkersLost("the driver has gone") from None

    def _run(self) -> None:
        unanswered = 0  # beats are counted, not the clock, which runs on while a machine sleeps
        with self._line.socket, suppress(OSError, EOFError):
            while unanswered * self._interval < self._patience_s:
                self._line.send("beat", work=self._work, has_stepped=self._has_stepped)
                unanswered, due = unanswered + 1, time.monotonic() + self._interval
                while wait([self._line.socket], max(0, due - time.monotonic())):
                    if any(answer["stop"] for _, answer in self._line.receive()):
                        self.must_stop = True
                    unanswered = 0
            print(f"error: the driver at {self._driver!r} is frozen or out of reach", file=sys.stderr, flush=True)
        if not self._is_leaving:
            os._exit(1)
