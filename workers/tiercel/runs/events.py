"""The event log: one JSON object per line, only ever appended to, and read by byte cursor."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tiercel.runs.files import sync
from tiercel.spec.errors import InputError

EventKind = Literal["start", "waiting", "rewind", "metrics", "routing", "checkpoint", "damaged", "spike", "end"]
Outcome = Literal["succeeded", "stopped", "failed", "lost", "resized", "rolled_back"]
GOES_ON = ("lost", "resized", "rolled_back")  # the outcomes that another attempt follows
Record = dict[str, Any]


class Event(NamedTuple):
    kind: EventKind
    data: Record
    cursor: int  # where the next event begins


@dataclass(frozen=True)
class EventLog:
    path: Path

    def append(self, kind: EventKind, **data: Any) -> None:
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in data.items()}
        with self.path.open("ab") as log:
            log.write(json.dumps({"event": kind, **finite}).encode() + b"\n")

    def flush(self) -> None:
        sync(self.path)

    def read(self, cursor: int = 0, newest_attempt: int = 0) -> Iterator[Event]:
        """The events from `cursor` on, without any that an attempt slipped in after a newer one had begun.

        A last line without its newline is still being written, or torn.
        """
        if not self.path.exists():
            return
        with self.path.open("rb") as log:
            log.seek(cursor)
            for line in log:
                if not line.endswith(b"\n"):
                    return
                try:
                    data = json.loads(line)
                    kind, is_current = data.pop("event"), data["attempt"] >= newest_attempt
                except (ValueError, KeyError, AttributeError, TypeError):
                    if b"\0" not in line:  # zeros are what a power cut leaves of lines that were never flushed
                        raise InputError(f"{self.path}: the line at byte {cursor} is damaged; delete it") from None
                    is_current = False
                cursor += len(line)
                if is_current:
                    newest_attempt = data["attempt"]
                    yield Event(kind, data, cursor)

    def end(self) -> int:
        """The cursor after the last whole line."""
        if not (self.path.exists() and self.path.stat().st_size):
            return 0
        with self.path.open("rb") as log, mmap.mmap(log.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.rfind(b"\n") + 1

    def drop_torn_line(self) -> None:
        """So that the next event does not join it."""
        if self.path.exists():
            os.truncate(self.path, self.end())

    def standing_events(self, *kinds: EventKind) -> list[Event]:
        """The events of these kinds, without those of steps that a later attempt replays."""
        events: list[Event] = []
        for event in self.read():
            if event.kind in kinds:
                events.append(event)
            elif event.kind == "rewind":
                events = [earlier for earlier in events if earlier.data["step"] <= event.data["step"]]
        return events

    def standing(self, kind: EventKind) -> list[Record]:
        return [event.data for event in self.standing_events(kind)]

    def true_curve(self) -> list[Record]:
        return self.standing("metrics")
