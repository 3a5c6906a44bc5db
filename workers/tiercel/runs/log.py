"""The event log: one stream of bytes, in objects that never change.

A driver adds segments, each named by the byte at which it begins. From time to time it gathers them in a pack, and a
pack that is large enough is sealed: compressed, given a summary of the log up to its end, and never gathered again.
"""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tiercel.errors import InputError
from tiercel.runs import names
from tiercel.runs.events import Event, EventKind, Record, Summary
from tiercel.runs.routing import RoutingWindow
from tiercel.storage import Place

LONGEST_SEGMENT = 2**22  # bytes
_LOOKS = 5  # at a listing that a driver's packing may have made stale


class Piece(NamedTuple):
    start: int
    end: int
    place: Place
    is_pack: bool
    is_sealed: bool

    def read(self) -> bytes:
        content = self.place.read_bytes()
        try:
            if len(content := gzip.decompress(content) if self.is_sealed else content) == self.end - self.start:
                return content
        except (gzip.BadGzipFile, EOFError, zlib.error):
            pass
        raise InputError(f"{self.place} is damaged; restore it from a backup")


def parse(line: bytes) -> tuple[EventKind, Record]:
    data = json.loads(line)
    data["attempt"] += 0  # every event has one
    return data.pop("event"), data


class EventLog:
    def __init__(self, run: Place) -> None:
        self.run, self._known = run, Summary()

    def pieces(self, cursor: int = 0) -> list[Piece]:
        """Those near the cursor and after it, also the ones that others cover."""
        found = []
        for file in (self.run / names.EVENTS).files(after=f"{max(0, cursor - LONGEST_SEGMENT):016}"):
            if name := names.PIECE.fullmatch(file.place.name):
                end = int(name["end"] or int(name["start"]) + file.size)
                found.append(Piece(int(name["start"]), end, file.place, bool(name["end"]), bool(name["sealed"])))
        return found

    def chain(self, cursor: int = 0) -> list[Piece]:
        """The pieces that hold the log from the cursor on, in order."""
        for _ in range(_LOOKS):
            pieces, chain, reach = self.pieces(cursor), [], cursor
            packed = max((piece.end for piece in pieces if piece.is_pack), default=0)
            for piece in sorted(pieces, key=lambda piece: (piece.start, -piece.end)):
                if piece.end > reach and (piece.is_pack or piece.start >= packed):
                    if piece.start > reach:
                        break
                    chain.append(piece)
                    reach = piece.end
            else:
                return chain
        raise InputError(f"{self.run / names.EVENTS} lacks the events from byte {reach}; restore them from a backup")

    def lines(self, cursor: int = 0) -> Iterator[bytes]:
        """Blank ones stand for what a migration has left out."""
        stuck = 0
        while True:
            chain = self.chain(cursor)
            # Many small segments are worth fetching at once. Packs would only fill the memory.
            packs = [piece for piece in chain if piece.is_pack]
            contents = (map(Piece.read, packs), self.run.each(Piece.read, chain[len(packs) :]))
            try:
                for piece, content in zip(chain, (content for some in contents for content in some), strict=True):
                    yield from content[cursor - piece.start :].splitlines(keepends=True)
                    cursor, stuck = piece.end, 0
            except FileNotFoundError:  # it has just been packed
                if (stuck := stuck + 1) == _LOOKS:
                    raise
            else:
                return

    def read(self, cursor: int = 0) -> Iterator[Event]:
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

    def sealed(self) -> list[Piece]:
        return [piece for piece in self.chain() if piece.is_sealed]

    def summary_file(self, start: int, end: int) -> Place:
        return self.run / names.SUMMARIES / names.summary(start, end)

    def digest(self, sealed: Piece) -> tuple[Summary, list[RoutingWindow]]:
        """The log up to that pack's end, and the routing counts in it."""
        file = self.summary_file(sealed.start, sealed.end)
        try:
            stored = json.loads(file.read_bytes())
            return Summary.restore(stored["summary"]), [RoutingWindow(*stretch) for stretch in stored["routing"]]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise InputError(f"{file} is missing or damaged; restore it from a backup") from None

    def summary(self) -> Summary:
        """In a time that does not depend on the run's length."""
        summary = replace(self._known)
        if not summary.cursor and (sealed := self.sealed()):
            summary = self.digest(sealed[-1])[0]
        for kind, data, cursor in self.read(summary.cursor):
            summary.add(kind, data)
            summary.cursor = cursor
        self._known = summary
        return replace(summary)

    def standing(self, kind: EventKind) -> Iterator[Record]:
        """The events of a kind, without those of steps that a later attempt replays."""
        summary = self.summary()
        for event in self.read():
            if event.cursor > summary.cursor:
                return
            if event.kind == kind and summary.stands(event.data["attempt"], event.data["step"]):
                yield event.data

    def last_metrics(self, key: str, step: int) -> Record | None:
        """The newest record up to that step that has a value there. The log is read from its end."""
        summary, end = self.summary(), None
        for start in reversed([0, *(pack.end for pack in self.sealed())]):
            found = None
            for kind, data, cursor in self.read(start):
                if end and cursor > end:
                    break
                if kind == "metrics" and data["step"] <= step and data.get(key) is not None:
                    found = data if summary.stands(data["attempt"], data["step"]) else found
            if found:
                return found
            end = start
        return None

    def newest_metrics(self, first_step: int) -> Iterator[Record]:
        """Yield the true curve from that step on, without reading the sealed packs before it."""
        summary, start = self.summary(), 0
        for pack in reversed(self.sealed()):
            if self.digest(pack)[0].reached < first_step:
                start = pack.end
                break
        for kind, data, _ in self.read(start):
            if kind == "metrics" and data["step"] >= first_step and summary.stands(data["attempt"], data["step"]):
                yield data

    def true_curve(self) -> list[Record]:
        return list(self.standing("metrics"))
