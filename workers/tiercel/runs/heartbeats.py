"""How a driver knows that its workers live and advance: each rewrites a small file in the attempt's scratch folder."""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, Self

from tiercel.runs.attempt import Attempt

# Importing, building, loading and compiling are slow and silent.
_START_ALLOWANCE_S = 1800
_SILENT_START_ALLOWANCE_S = 60
_LONGEST_TIMEOUT_S = 20 * 86_400  # gloo counts milliseconds in 31 bits
_RECORD_BYTES = 512  # always the same, so that it is rewritten in place, also on a full disk


class Beat(NamedTuple):
    beats: int
    work: int  # micro-batches and steps, of which every rank does the same number
    has_stepped: bool
    host: str
    pid: int
    node: str | None  # Ray's id


def _interval(attempt: Attempt) -> float:
    return min(2.0, attempt.spec.train.stall_timeout_s / 10)


def peer_timeout(attempt: Attempt) -> timedelta:
    """For whatever waits for a worker. It is longer than the driver waits, which can name the one that hangs."""
    return timedelta(seconds=min(attempt.spec.train.stall_timeout_s, _LONGEST_TIMEOUT_S) + _START_ALLOWANCE_S)


class Heartbeat:
    """A worker's side. It also ends a worker whose attempt has been replaced."""

    def __init__(self, attempt: Attempt, rank: int, node: str | None = None) -> None:
        self._attempt, self._file, self._node = attempt, attempt.scratch / f"rank-{rank}", node
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._work, self._has_stepped = 0, False

    def advance(self, *, stepped: bool = False) -> None:
        self._work += 1
        self._has_stepped |= stepped

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        beats = 0
        while not self._ended.wait(_interval(self._attempt) if beats else 0):
            beat = Beat(
                beats := beats + 1, self._work, self._has_stepped, socket.gethostname(), os.getpid(), self._node
            )
            try:
                with os.fdopen(os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
                    file.write(json.dumps(beat).ljust(_RECORD_BYTES))
            except FileNotFoundError:
                os._exit(1)
            except OSError:
                continue


class Pulse:
    """The driver's side. It goes by its own clock alone."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.beats: dict[int, Beat] = {}
        self._heard_at: dict[int, float] = {}
        self._advanced_at = self._read_at = 0.0

    @property
    def is_stepping(self) -> bool:
        return any(beat.has_stepped for beat in self.beats.values())

    def has_begun(self) -> bool:
        """As of now, since a worker can take several steps between two listens."""
        if not self.beats:
            self._read()
        return bool(self.beats)

    def listen(self) -> None:
        if time.monotonic() - self._read_at >= _interval(self._attempt) / 2:
            self._read()

    def _read(self) -> None:
        self._read_at = now = time.monotonic()
        for rank in range(self._attempt.workers):
            with suppress(OSError, ValueError, TypeError):  # not there yet, or being written
                beat, before = (
                    Beat(*json.loads((self._attempt.scratch / f"rank-{rank}").read_bytes())),
                    self.beats.get(rank),
                )
                if beat != before:
                    self.beats[rank], self._heard_at[rank] = beat, now
                if not before or beat.work != before.work:
                    self._advanced_at = now

    def name(self, rank: int) -> str:
        beat = self.beats.get(rank)
        return f"worker {rank}" + (f" (pid {beat.pid} on {beat.host})" if beat else "")

    def stall(self) -> str | None:
        """Who holds the job up, once nothing has advanced for too long."""
        timeout, waited = self._attempt.spec.train.stall_timeout_s, self._read_at - self._advanced_at
        if not self.beats or waited < timeout:
            return None
        silence = timeout / 2 if self.is_stepping else max(timeout, _SILENT_START_ALLOWANCE_S)
        ranks = range(self._attempt.workers)
        culprits = [rank for rank in ranks if self._read_at - self._heard_at.get(rank, self._advanced_at) >= silence]
        symptom = "frozen"
        if not culprits:
            if not self.is_stepping and waited < _START_ALLOWANCE_S:
                return None
            least = min(beat.work for beat in self.beats.values())
            culprits, symptom = [rank for rank, beat in self.beats.items() if beat.work == least], "furthest behind"
        names = ", ".join(map(self.name, sorted(culprits)[:8]))
        return f"no progress for {timeout:g} s (train.stall_timeout_s); {symptom}: {names}"
