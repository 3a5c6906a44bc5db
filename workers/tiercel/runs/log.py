"""The event log: one stream of bytes, stored in objects that never change.

A driver appends segments, each named by the byte at which it begins. From time to time it compacts them into one file.
A compacted file that is large enough is sealed: compressed, given a summary of the log up to its end, and never
compacted again.
"""

import gzip
import itertools
import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tiercel.errors import InputError
from tiercel.runs import names
from tiercel.runs.events import Event, EventKind, Record, Summary
from tiercel.runs.routing import RoutingWindow
from tiercel.storage import Place

LONGEST_SEGMENT = 2**22  # bytes
_LISTING_TRIES = 5  # a driver's compaction may make a listing stale


class EventFile(NamedTuple):
    """A segment or a compacted file, which holds the log's bytes from `start` up to `end`."""

    start: int
    end: int
    place: Place
    is_compacted: bool
    is_sealed: bool

    def read(self) -> bytes:
        """Read the file's part of the log, decompressed. Raise InputError if it is damaged."""
        content = self.place.read_bytes()
        with suppress(gzip.BadGzipFile, EOFError, zlib.error):
            if self.is_sealed:
                content = gzip.decompress(content)
            if len(content) == self.end - self.start:
                return content
        raise InputError(f"{self.place} is damaged; restore it from a backup")


def parse(line: bytes) -> tuple[EventKind, Record]:
    """Split a line into its event's kind and data. A damaged one raises ValueError, KeyError or TypeError."""
    data = json.loads(line)
    if not isinstance(data["attempt"], int | float):
        raise TypeError("an event's attempt must be a number")
    return data.pop("event"), data


class EventLog:
    """Reads a run's event log, also while a driver appends to it and compacts it."""

    def __init__(self, run: Place) -> None:
        self.run = run
        self._cached_summary = Summary()

    def files(self, cursor: int = 0) -> list[EventFile]:
        """List the log's files near the cursor and after it, including those that a compacted file supersedes."""
        found = []
        for file in (self.run / names.EVENTS).files(after=f"{max(0, cursor - LONGEST_SEGMENT):016}"):
            if name := names.EVENT_FILE.fullmatch(file.place.name):
                start = int(name["start"])
                end = int(name["end"]) if name["end"] else start + file.size
                found.append(EventFile(start, end, file.place, bool(name["end"]), bool(name["sealed"])))
        return found

    def chain(self, cursor: int = 0) -> list[EventFile]:
        """List the files that together hold the log from the cursor on, in order. Raise InputError at a gap."""
        for _ in range(_LISTING_TRIES):
            files = self.files(cursor)
            compacted_end = max((file.end for file in files if file.is_compacted), default=0)
            chain = []
            reach = cursor
            for file in sorted(files, key=lambda file: (file.start, -file.end)):
                if file.end > reach and (file.is_compacted or file.start >= compacted_end):
                    if file.start > reach:
                        break
                    chain.append(file)
                    reach = file.end
            else:
                return chain
        raise InputError(f"{self.run / names.EVENTS} lacks the events from byte {reach}; restore them from a backup")

    def lines(self, cursor: int = 0) -> Iterator[bytes]:
        """Yield the log's lines from the cursor on. Blank ones take the place of what a migration has left out."""
        failed_tries = 0
        while True:
            files = self.chain(cursor)
            # Many small segments are worth fetching in parallel. Compacted files would only fill the memory.
            compacted = [file for file in files if file.is_compacted]
            segments = files[len(compacted) :]
            contents = itertools.chain(map(EventFile.read, compacted), self.run.each(EventFile.read, segments))
            try:
                for file, content in zip(files, contents, strict=True):
                    yield from content[cursor - file.start :].splitlines(keepends=True)
                    cursor = file.end
                    failed_tries = 0
            except FileNotFoundError:  # it has just been compacted
                failed_tries += 1
                if failed_tries == _LISTING_TRIES:
                    raise
            else:
                return

    def read(self, cursor: int = 0) -> Iterator[Event]:
        """Yield the events from the cursor on, including those of steps that were later rewound."""
        for line in self.lines(cursor):
            cursor += len(line)
            if not line.isspace():
                try:
                    kind, data = parse(line)
                except (ValueError, KeyError, TypeError):
                    raise InputError(
                        f"{self.run / names.EVENTS}: the line before byte {cursor} is damaged; restore it from a backup"
                    ) from None
                yield Event(kind, data, cursor)

    def sealed(self) -> list[EventFile]:
        """List the sealed files, in order."""
        return [file for file in self.chain() if file.is_sealed]

    def summary_file(self, start: int, end: int) -> Place:
        """Locate the summary of the sealed file with that byte range."""
        return self.run / names.SUMMARIES / names.summary(start, end)

    def read_summary(self, sealed: EventFile) -> tuple[Summary, list[RoutingWindow]]:
        """Read the summary of the log up to a sealed file's end, and the routing counts within that file."""
        file = self.summary_file(sealed.start, sealed.end)
        try:
            stored = json.loads(file.read_bytes())
            return Summary.restore(stored["summary"]), [RoutingWindow(*window) for window in stored["routing"]]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(f"{file} is missing or damaged; restore it from a backup") from None

    def summary(self) -> Summary:
        """Summarize the whole log. Only the events after the last sealed file, or the last call, are read."""
        summary = replace(self._cached_summary)
        if not summary.cursor and (sealed := self.sealed()):
            summary, _ = self.read_summary(sealed[-1])
        for kind, data, cursor in self.read(summary.cursor):
            summary.add(kind, data)
            summary.cursor = cursor
        self._cached_summary = summary
        return replace(summary)

    def events_on_curve(self, kind: EventKind) -> Iterator[Record]:
        """Yield the events of one kind, without those of steps that a later attempt has rewound."""
        summary = self.summary()
        for event in self.read():
            if event.cursor > summary.cursor:
                return
            if event.kind == kind and summary.is_on_curve(event.data["attempt"], event.data["step"]):
                yield event.data

    def last_metrics(self, key: str, step: int) -> Record | None:
        """Find the newest metrics up to that step that have a value for `key`. The log is read from its end."""
        summary = self.summary()
        end = None
        for start in reversed([0, *(file.end for file in self.sealed())]):
            found = None
            for kind, data, cursor in self.read(start):
                if end and cursor > end:
                    break
                has_value = kind == "metrics" and data["step"] <= step and data.get(key) is not None
                if has_value and summary.is_on_curve(data["attempt"], data["step"]):
                    found = data
            if found:
                return found
            end = start
        return None

    def newest_metrics(self, first_step: int) -> Iterator[Record]:
        """Yield the true curve from that step on, without reading the sealed files before it."""
        summary = self.summary()
        start = 0
        for file in reversed(self.sealed()):
            up_to_file, _ = self.read_summary(file)
            if up_to_file.reached < first_step:
                start = file.end
                break
        for kind, data, _ in self.read(start):
            if kind == "metrics" and data["step"] >= first_step and summary.is_on_curve(data["attempt"], data["step"]):
                yield data

    def true_curve(self) -> list[Record]:
        """List the metrics of each step, without those that a later attempt has rewound."""
        return list(self.events_on_curve("metrics"))
