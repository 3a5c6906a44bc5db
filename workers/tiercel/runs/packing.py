"""Turns lines of the log into packs."""

import gzip
import json
from collections import defaultdict
from dataclasses import asdict

from tiercel.runs import names
from tiercel.runs.events import EventKind, Record, Summary, as_line
from tiercel.runs.log import EventLog, Piece, parse
from tiercel.runs.routing import routing_windows

SEALED_FROM = 2**22  # bytes


class LogPacker:
    """Holds the lines that follow a sealed pack, or the log's beginning."""

    def __init__(self, log: EventLog, after: Piece | None = None) -> None:
        self._log, self.summary = log, log.digest(after)[0] if after else Summary()
        self._begin()

    def _begin(self) -> None:
        self.start, self.content = self.summary.cursor, bytearray()
        self._routing: list[Record] = []
        self._saved: dict[int, list[int]] = defaultdict(list)  # steps, by attempt

    @property
    def is_full(self) -> bool:
        return len(self.content) >= SEALED_FROM

    def add(self, line: bytes) -> None:
        if not line.isspace():
            kind, data = parse(line)
            self.summary.add(kind, data)
            if kind == "routing":
                self._routing.append(data)
            elif kind == "checkpoint":
                self._saved[data["attempt"]].append(data["step"])
        self.content += line
        self.summary.cursor += len(line)

    def append(self, kind: EventKind, **data: object) -> None:
        """Only to a log that has no driver yet."""
        self.add(as_line(kind, {"attempt": self.summary.attempt, **data}))

    def write(self) -> None:
        start, end, content = self.start, self.summary.cursor, bytes(self.content)
        place = self._log.run / names.EVENTS / names.pack(start, end, sealed=self.is_full)
        if not self.is_full:
            if content:
                place.write(content)
            return
        # A rewind nearly always returns to one of an attempt's last checkpoints, and then divides no stretch.
        routing = list(routing_windows(self._routing, {step for steps in self._saved.values() for step in steps[-2:]}))
        digest = json.dumps({"summary": asdict(self.summary), "routing": routing})
        self._log.summary_file(start, end).write(digest.encode())
        place.write(gzip.compress(content, compresslevel=1, mtime=0))
        self._begin()
