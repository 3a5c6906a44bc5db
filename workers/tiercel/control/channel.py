"""The control channel, on multiprocessing's connections: each side proves that it has the attempt's secret, and then
they exchange JSON. A driver under Ray imports no torch, and one without has no Ray, so neither's parts would serve."""

import json
import os
import resource
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Self

from tiercel.control.attempt import Address, Attempt
from tiercel.control.pulse import Member, Pulse
from tiercel.runs.events import EventKind, Record
from tiercel.runs.failures import WorkersLost

_HANDSHAKE_S, _LAST_WORDS_S = 60, 5


@contextmanager
def _socket_of(connection: Connection) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=connection.fileno())
    try:
        yield borrowed
    finally:
        borrowed.detach()


class _Line:
    """Any thread may send, and one receives."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(True)
        self.connection, self._sending = Connection(connected.detach()), threading.Lock()

    def shake_hands(self, secret: bytes, *steps: Callable[[Connection, bytes], None]) -> None:
        with _socket_of(self.connection) as own:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _HANDSHAKE_S, 0))
            for step in steps:
                step(self.connection, secret)
            own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))

    def send(self, kind: str, **body: Any) -> None:
        message = json.dumps([kind, body]).encode()
        with self._sending:
            self.connection.send_bytes(message)

    def receive(self) -> tuple[str, Record]:
        kind, body = json.loads(self.connection.recv_bytes())
        return kind, body

    def cut(self) -> None:
        with suppress(OSError), _socket_of(self.connection) as own:
            own.shutdown(socket.SHUT_RDWR)


class Hub:
    """The driver's side. `hear` gets all but heartbeats, each rank's in order. Once it is closed, workers exit."""

    def __init__(self, host: str, pulse: Pulse, hear: Callable[[str, Record], None]) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, pulse.workers + 1024)), hard))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address = Address(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self.pulse, self._hear = pulse, hear
        self._lines: dict[int, _Line] = {}  # by rank
        self._changing = threading.Condition()
        self._must_stop = self._is_closed = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, name="hub", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        with self._changing:
            self._changing.wait_for(lambda: not self._lines, _LAST_WORDS_S)
            self._is_closed = True
            for line in self._lines.values():
                line.cut()
            self._changing.wait_for(lambda: not self._lines)

    def request_stop(self) -> None:
        """Have the workers save and stop at the next step boundary. Rank 0 tells the others."""
        with self._changing, suppress(OSError):
            is_news, self._must_stop = not self._must_stop, True
            if is_news and 0 in self._lines:
                self._lines[0].send("answer", stop=True)

    def _accept(self) -> None:
        with self._listener, suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, connected: socket.socket) -> None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError), (line := _Line(connected)).connection:
            line.shake_hands(self.address.secret, deliver_challenge, answer_challenge)
            member = Member(**line.receive()[1])
            with self._changing:
                if self._is_closed:
                    return
                self._lines[member.rank] = line
                if self.pulse.join(member):
                    self._hear("joined", {})
            try:
                self._listen(line, member.rank)
            finally:
                with self._changing:
                    self._lines.pop(member.rank, None)
                    self._changing.notify_all()

    def _listen(self, line: _Line, rank: int) -> None:
        while (message := line.receive())[0] != "bye":
            if message[0] == "beat":
                self.pulse.beat(rank, **message[1])
                with suppress(OSError):  # a worker that has died may have said more
                    line.send("answer", stop=self._must_stop)
            else:
                self._hear(*message)


class Link:
    """A worker's side. It ends the process when the driver has gone, or has been silent for `patience_s`."""

    def __init__(self, attempt: Attempt, rank: int, node: str | None = None, patience_s: float | None = None) -> None:
        self._driver, self._member = attempt.driver, Member(rank, socket.gethostname(), os.getpid(), node)
        self._interval = Pulse.interval(attempt.spec.train.stall_timeout_s)
        self._patience_s = patience_s or attempt.peer_timeout.total_seconds()
        self._thread = threading.Thread(target=self._run, name="link", daemon=True)
        self._work, self._has_stepped, self._is_leaving = 0, False, False
        self.must_stop = False

    def __enter__(self) -> Self:
        try:
            self._line = _Line(socket.create_connection(self._driver[:2], _HANDSHAKE_S))
            self._line.shake_hands(self._driver.secret, answer_challenge, deliver_challenge)
            self._line.send("hello", **self._member._asdict())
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
            self._line.send("bye")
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
        with suppress(OSError, EOFError):
            while unanswered * self._interval < self._patience_s:
                self._line.send("beat", work=self._work, has_stepped=self._has_stepped)
                unanswered, due = unanswered + 1, time.monotonic() + self._interval
                while self._line.connection.poll(max(0, due - time.monotonic())):
                    if self._line.receive()[1]["stop"]:
                        self.must_stop = True
                    unanswered = 0
            print(f"error: the driver at {self._driver!r} is frozen or out of reach", file=sys.stderr, flush=True)
        if not self._is_leaving:
            os._exit(1)
