"""Compaction of the event log: many small segments become one file, which is sealed once it is large enough."""

import gzip
import json
from collections import defaultdict
from dataclasses import asdict

from tiercel.runs import names
from tiercel.runs.events import EventKind, Record, Summary, as_line
from tiercel.runs.log import EventFile, EventLog, parse
from tiercel.runs.routing import routing_windows

SEALED_FROM = 2**22  # bytes


class LogCompactor:
    """Holds the log's lines after a sealed file, or from its beginning, and writes them as one file."""

    def __init__(self, log: EventLog, after: EventFile | None = None) -> None:
        self._log = log
        self.summary = Summary()
        if after:
            self.summary, _ = log.read_summary(after)
        self._begin_file()

    def _begin_file(self) -> None:
        self.start = self.summary.cursor
        self.content = bytearray()
        self._routing: list[Record] = []
        self._checkpoint_steps: dict[int, list[int]] = defaultdict(list)  # by attempt

    @property
    def is_full(self) -> bool:
        """Tell whether the lines are enough for a sealed file."""
        return len(self.content) >= SEALED_FROM

    def add(self, line: bytes) -> None:
        """Take the log's next line, and update the summary."""
        if not line.isspace():
            kind, data = parse(line)
            self.summary.add(kind, data)
            if kind == "routing":
                self._routing.append(data)
            elif kind == "checkpoint":
                self._checkpoint_steps[data["attempt"]].append(data["step"])
        self.content += line
        self.summary.cursor += len(line)

    def append(self, kind: EventKind, **data: object) -> None:
        """Add a new event. This is only for a log that has no driver yet."""
        self.add(as_line(kind, {"attempt": self.summary.attempt, **data}))

    def write(self) -> None:
        """Write the lines as a compacted file. If they are enough, seal it and begin the next."""
        start, end = self.start, self.summary.cursor
        content = bytes(self.content)
        place = self._log.run / names.EVENTS / names.compacted(start, end, sealed=self.is_full)
        if not self.is_full:
            if content:
                place.write(content)
            return
        # A rewind nearly always returns to one of an attempt's last checkpoints, and then splits no window.
        likely_rewinds = {step for steps in self._checkpoint_steps.values() for step in steps[-2:]}
        routing = list(routing_windows(self._routing, likely_rewinds))
        stored = json.dumps({"summary": asdict(self.summary), "routing": routing})
        self._log.summary_file(start, end).write(stored.encode())
        place.write(gzip.compress(content, compresslevel=1, mtime=0))
        self._begin_file()
