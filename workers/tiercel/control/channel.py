"""The control channel: each side proves that it has the attempt's secret, and then they exchange lines of JSON.

It uses plain sockets, since a driver under Ray does not import torch, and any other driver has no Ray.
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

_HANDSHAKE_S = 60
_CLOSE_TIMEOUT_S = 5  # for the last messages to arrive
_POLL_S = 0.05
_READ_BYTES = 2**16


class _JsonConnection:
    """An authenticated socket that carries JSON messages. Any thread may send, and one receives."""

    def __init__(
        self, connected: socket.socket, secret: bytes, *handshake: Callable[[Connection, bytes], None]
    ) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(True)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_S, 0))
        with Connection(os.dup(connected.fileno())) as duplicate:
            for step in handshake:
                step(duplicate, secret)
        self.socket = connected
        self._send_lock = threading.Lock()
        self._unfinished = bytearray()
        self.rank: int | None = None  # at the other end, once it has said so

    def send(self, kind: str, **body: Any) -> None:
        message = json.dumps([kind, body]).encode() + b"\n"
        with self._send_lock:
            self.socket.sendall(message)

    def receive(self) -> list[tuple[str, Record]]:
        """Read once, and give the messages that this completes. So a peer that freezes mid-message blocks nothing."""
        arrived = self.socket.recv(_READ_BYTES)
        if not arrived:
            raise EOFError
        self._unfinished += arrived
        if b"\n" not in arrived:
            return []
        *messages, self._unfinished = self._unfinished.split(b"\n")
        return [json.loads(message) for message in messages]


class ControlServer:
    """The driver's end of the channel. Once it is closed, the workers exit.

    Heartbeats go to the stall detector, and the workers' reports to `on_message`. One thread reads all connections:
    with a thread for each rank, a thousand of them would spend their time contending for the GIL.
    """

    def __init__(self, host: str, stall_detector: StallDetector, on_message: Callable[[str, Record], None]) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2 * stall_detector.workers + 1024)), hard))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self.stall_detector = stall_detector
        self._on_message = on_message
        self._connections = selectors.DefaultSelector()
        self._register_lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="control server", daemon=True)
        self._rank_0: _JsonConnection | None = None
        self._closes_at: float | None = None
        self._must_stop = False
        self._finished_ranks = 0
        self.all_finished = threading.Event()  # every worker has ended the attempt without an error

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, name="control accept", daemon=True).start()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        with self._register_lock:
            self._closes_at = time.monotonic() + _CLOSE_TIMEOUT_S
        self._thread.join()

    def request_stop(self) -> None:
        """Have the workers save and stop at the next step boundary. Rank 0 tells the others."""
        if self._must_stop:
            return
        self._must_stop = True
        if self._rank_0:
            with suppress(OSError):
                self._rank_0.send("answer", stop=True)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                connected, _ = self._listener.accept()
                threading.Thread(target=self._authenticate, args=(connected,), daemon=True).start()

    def _authenticate(self, connected: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            connection = _JsonConnection(connected, self.address.secret, deliver_challenge, answer_challenge)
            with self._register_lock:
                if self._closes_at is None:
                    self._connections.register(connected, selectors.EVENT_READ, connection)
                    return
        connected.close()

    def _run(self) -> None:
        try:
            while self._closes_at is None or (self._connections.get_map() and time.monotonic() < self._closes_at):
                for key, _ in self._connections.select(_POLL_S):
                    try:
                        self._receive(key.data)
                    except (OSError, EOFError):
                        self._disconnect(key.data)
        finally:
            with self._register_lock, self._connections:
                self._closes_at = time.monotonic()
                for key in list(self._connections.get_map().values()):
                    self._disconnect(key.data)

    def _disconnect(self, connection: _JsonConnection) -> None:
        self._connections.unregister(connection.socket)
        with connection.socket, suppress(OSError):
            connection.socket.shutdown(socket.SHUT_RDWR)

    def _receive(self, connection: _JsonConnection) -> None:
        for kind, body in connection.receive():
            if connection.rank is None:  # the first message is a hello
                member = Member(**body)
                connection.rank = member.rank
                if member.rank == 0:
                    self._rank_0 = connection
                if self.stall_detector.join(member):
                    self._on_message("joined", {})
            elif kind == "beat":
                self.stall_detector.heartbeat(connection.rank, **body)
                with suppress(OSError):  # a dead worker's further messages must still be read
                    connection.send("answer", stop=self._must_stop)
            elif kind == "bye":
                if body["has_finished"]:
                    self._finished_ranks += 1
                if self._finished_ranks == self.stall_detector.workers:
                    self.all_finished.set()
                raise EOFError
            else:
                self._on_message(kind, body)


class ControlClient:
    """A worker's end of the channel, which sends heartbeats from a thread.

    It ends the process when the driver has gone, or has not answered for `timeout_s`.
    """

    def __init__(self, attempt: Attempt, rank: int, node: str | None = None, timeout_s: float | None = None) -> None:
        self._driver = attempt.driver
        self._member = Member(rank, socket.gethostname(), os.getpid(), node)
        self._interval = StallDetector.heartbeat_interval(attempt.spec.train.stall_timeout_s)
        self._timeout_s = timeout_s or attempt.peer_timeout.total_seconds()
        self._thread = threading.Thread(target=self._run, name="control client", daemon=True)
        self._work = 0
        self._has_stepped = False
        self._is_leaving = False
        self.must_stop = False

    def __enter__(self) -> Self:
        try:
            with ExitStack() as on_failure:
                address = self._driver.host, self._driver.port
                connected = on_failure.enter_context(socket.create_connection(address, _HANDSHAKE_S))
                self._connection = _JsonConnection(connected, self._driver.secret, answer_challenge, deliver_challenge)
                self._connection.send("hello", **self._member._asdict())
                on_failure.pop_all()
        except (OSError, EOFError, AuthenticationError) as error:
            raise WorkersLost(
                f"worker {self._member.rank} on {self._member.host} cannot reach its driver at {self._driver!r} "
                f"({error}); let the cluster's nodes reach each other on any port"
            ) from None
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """Wait until the driver has read every message, or only briefly after an error."""
        self._is_leaving = True
        with suppress(OSError):
            self._connection.send("bye", has_finished=kind is None)
        self._thread.join(_CLOSE_TIMEOUT_S if kind else None)

    def request_stop(self, *_: object) -> None:
        """Have the worker save and stop at the next step boundary. This can be a signal handler."""
        self.must_stop = True

    def advance(self, *, stepped: bool = False) -> None:
        """Count a unit of progress, for the next heartbeat to report."""
        self._work += 1
        self._has_stepped |= stepped

    def record(self, kind: EventKind, **data: Any) -> None:
        """Have the driver append an event to the run's log."""
        self.send("event", event=kind, data=data)

    def send(self, kind: str, **body: Any) -> None:
        """Send the driver a message. Raise WorkersLost if it has gone."""
        try:
            self._connection.send(kind, **body)
        except OSError:
            raise WorkersLost("the driver has gone") from None

    def _run(self) -> None:
        unanswered = 0  # heartbeats are counted, not the clock, which runs on while a machine sleeps
        with self._connection.socket, suppress(OSError, EOFError):
            while unanswered * self._interval < self._timeout_s:
                self._connection.send("beat", work=self._work, has_stepped=self._has_stepped)
                unanswered += 1
                due = time.monotonic() + self._interval
                while wait([self._connection.socket], max(0, due - time.monotonic())):
                    if any(answer["stop"] for _, answer in self._connection.receive()):
                        self.must_stop = True
                    unanswered = 0
            print(f"error: the driver at {self._driver!r} is frozen or out of reach", file=sys.stderr, flush=True)
        if not self._is_leaving:
            os._exit(1)
