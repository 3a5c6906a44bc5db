"""The one writer of a run's events. It never holds up whoever appends."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from tiercel.errors import RunFailed
from tiercel.runs import lease, names
from tiercel.runs.events import EventKind, Record, Summary, as_line
from tiercel.runs.log import LONGEST_SEGMENT, EventLog, parse
from tiercel.runs.packing import LogPacker
from tiercel.storage import Place

Listener = Callable[[EventKind, Record], None]

_SEGMENTS_PER_PACK = 64
_GATHER_S = {False: 0.05, True: 1.0}  # by whether the store is remote, and so charges for each request
_FENCE = as_line("driver", {})[:-2]  # how a driver's first segment begins


class EventWriter:
    """Entering it takes the run's lease."""

    def __init__(self, log: EventLog, wait_s: float = 0) -> None:
        self._log, self._wait_s, self._holder = log, wait_s, lease.new_holder()
        self._pending: deque[bytes] = deque()
        self._segment = b""  # on its way; a second try must send the same bytes
        self._segments = 0
        self._appending, self._flushing = threading.Lock(), threading.Lock()
        self._has_news, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="events", daemon=True)
        self.listeners: list[Listener] = []
        self.fault: Exception | None = None  # of the last try to write

    def __enter__(self) -> Self:
        self._log.run.require_put_if_absent()
        lease.held_here.add(self._holder["token"])
        try:
            while not self._claim(lease.wait_until_free(self._log, self._wait_s)):
                pass
        except BaseException:
            lease.held_here.discard(self._holder["token"])
            raise
        self._thread.start()
        return self

    def _segment_at(self, cursor: int) -> Place:
        return self._log.run / names.EVENTS / names.segment(cursor)

    def _claim(self, cursor: int) -> bool:
        sealed = self._log.sealed()
        self._packer = LogPacker(self._log, sealed[-1] if sealed else None)
        for line in self._log.lines(self._packer.start):
            self._packer.add(line)
        self.attempt, self._fence = self._packer.summary.attempt, self._segment_at(cursor)
        line = as_line("driver", {**self._holder, "attempt": self.attempt})
        if self._packer.summary.cursor != cursor or not self._fence.create(line):
            return False
        # Had this process slept since it looked, the name might have been used, packed and deleted meanwhile.
        if any(piece.is_pack and piece.end > cursor for piece in self._log.pieces(cursor)):
            return False
        self._packer.add(line)
        return True

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._has_news.set()
        self._thread.join()
        try:
            with suppress(OSError, RunFailed):  # whoever needed an event to be stored has flushed it
                if not self.fault:
                    self.append("released")
                    self.flush()
                    self._pack()
        finally:
            lease.held_here.discard(self._holder["token"])

    def append(self, kind: EventKind, **data: Any) -> None:
        """It belongs to the newest attempt, unless it names a newer one."""
        with self._appending:
            self.attempt = data["attempt"] = max(self.attempt, data.get("attempt", 0))
            self._pending.append(line := as_line(kind, data))
            for listener in self.listeners:
                listener(*parse(line))
        self._has_news.set()

    def flush(self) -> Summary:
        """Once this returns, no other driver had taken over before the events so far."""
        with self._flushing:
            try:
                while self._segment or self._pending:
                    self._write_segment()
            except (OSError, RunFailed) as error:
                self.fault = error
                raise
            self.fault = None
            return replace(self._packer.summary)

    def _write_segment(self) -> None:
        if not self._segment:
            lines = [self._pending.popleft()]
            room = LONGEST_SEGMENT - len(lines[0])
            while self._pending and (room := room - len(self._pending[0])) > 0:
                lines.append(self._pending.popleft())
            self._segment = b"".join(lines)
        try:
            self._fence.read_bytes()
        except FileNotFoundError:
            raise RunFailed(f"{self._log.run} was deleted while the job ran; restore it, or start a new job") from None
        if not self._segment_at(self._packer.summary.cursor).create(self._segment):
            raise RunFailed(f"another driver has taken over {self._log.run}, so this one has stopped")
        for line in self._segment.splitlines(keepends=True):
            self._packer.add(line)
        self._segment, self._segments = b"", self._segments + 1
        if self._segments >= _SEGMENTS_PER_PACK or self._packer.is_full:
            with suppress(OSError):  # it only tidies, and is tried again
                self._pack()

    def _pack(self) -> None:
        start, content = self._packer.start, bytes(self._packer.content)
        self._packer.write()
        self._segments, end = 0, start + len(content)
        covered = [
            piece.place
            for piece in self._log.pieces(start)
            if start <= piece.start < end
            and (piece.end < end if piece.is_pack else not content.startswith(_FENCE, piece.start - start))
        ]
        list(self._log.run.each(lambda place: place.delete(), covered))

    def _run(self) -> None:
        while not self._closing.is_set():
            if not self._has_news.wait(lease.RENEWED_EVERY_S):
                self.append("alive", time=round(time.time()))
            self._has_news.clear()
            with suppress(OSError, RunFailed):  # `fault` tells the driver
                self.flush()
            self._closing.wait(_GATHER_S[self._log.run.is_remote])
