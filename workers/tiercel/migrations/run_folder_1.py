"""Run folders of format 1, whose events are one file that every process appended to.

A migration keeps each event at its byte, so that a service's cursor into the log stays true.
"""

from collections.abc import Iterator

from tiercel.errors import InputError
from tiercel.runs import names
from tiercel.runs.compaction import LogCompactor
from tiercel.runs.log import EventFile, EventLog, parse
from tiercel.storage import Place

_EVENTS = "events.jsonl"
_LOCK = ".lock"
_SCRATCH = ".attempt"
_MESSAGES = ("submitted.json", "handover.json", "worker-limit")
_BLOCK = 2**20  # bytes


class OldEventLog(EventLog):
    """Reads the single events file of format 1."""

    def sealed(self) -> list[EventFile]:
        return []

    def _whole_lines(self, cursor: int) -> Iterator[bytes]:
        """Yield the lines from the cursor on. A last one without its newline is unfinished, and is left out."""
        file = self.run / _EVENTS
        rest = b""
        while file.has_appeared() and (block := file.read_range(cursor, cursor + _BLOCK)[0]):
            *lines, rest = (rest + block).split(b"\n")
            yield from (line + b"\n" for line in lines)
            cursor += len(block)

    def lines(self, cursor: int = 0) -> Iterator[bytes]:
        """Yield the lines from the cursor on, with blanks for what an attempt wrote after a newer one had begun."""
        newest = 0
        for line in self._whole_lines(cursor):
            try:
                _, data = parse(line)
                attempt = data["attempt"]
            except (ValueError, KeyError, TypeError):
                if b"\0" not in line:  # zeros are what a power cut leaves of lines that were never flushed
                    file = self.run / _EVENTS
                    raise InputError(f"{file}: the line at byte {cursor} is damaged; delete it") from None
                attempt = -1
            cursor += len(line)
            newest = max(newest, attempt)
            yield line if attempt == newest else b"\n".rjust(len(line))


def copy_forward(run: Place) -> None:
    """Copy the manifest and the events into the current format. Checkpoints stay as they are.

    It changes nothing that format 1 reads, and can be repeated.
    """
    (run / _SCRATCH).delete_all()  # which ends any worker that has outlived its driver
    for leftovers in (names.EVENTS, names.SUMMARIES):
        (run / leftovers).delete_all()
    (run / names.MANIFESTS / names.FIRST_MANIFEST).write((run / names.MARKER).read_bytes())
    compactor = LogCompactor(EventLog(run))
    for line in OldEventLog(run).lines():
        compactor.add(line)
        if compactor.is_full:
            compactor.write()
    compactor.write()


def remove_old_files(run: Place) -> None:
    """Delete the files of format 1, if a migration has copied them."""
    if (run / _EVENTS).has_appeared() and (run / names.MANIFESTS / names.FIRST_MANIFEST).exists():
        for name in (*_MESSAGES, _LOCK, _EVENTS):
            (run / name).delete()
