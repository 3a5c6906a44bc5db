"""Run folders of format 1, whose events are one file that every process appended to.

A migration keeps each event at its byte, so that a service's cursor into the log stays true.
"""

from collections.abc import Iterator

from tiercel.errors import InputError
from tiercel.runs import names
from tiercel.runs.log import EventLog, Piece, parse
from tiercel.runs.packing import LogPacker
from tiercel.storage import Place

_BLOCK = 2**20  # bytes


class OldEventLog(EventLog):
    def sealed(self) -> list[Piece]:
        return []

    def _whole_lines(self, cursor: int) -> Iterator[bytes]:
        """A last line without its newline is still being written, or torn."""
        file, rest = self.run / names.OLD_EVENTS, b""
        while file.has_appeared() and (block := file.read_range(cursor, cursor + _BLOCK)[0]):
            *lines, rest = (rest + block).split(b"\n")
            yield from (line + b"\n" for line in lines)
            cursor += len(block)

    def lines(self, cursor: int = 0) -> Iterator[bytes]:
        """What an attempt slipped in after a newer one had begun is blank."""
        newest = 0
        for line in self._whole_lines(cursor):
            try:
                attempt = parse(line)[1]["attempt"]
            except (ValueError, KeyError, TypeError):
                if b"\0" not in line:  # zeros are what a power cut leaves of lines that were never flushed
                    file = self.run / names.OLD_EVENTS
                    raise InputError(f"{file}: the line at byte {cursor} is damaged; delete it") from None
                attempt = -1
            cursor, newest = cursor + len(line), max(newest, attempt)
            yield line if attempt == newest else b"\n".rjust(len(line))


def copy_forward(run: Place) -> None:
    """It changes nothing that format 1 reads, and can be repeated. Checkpoints stay as they are."""
    (run / names.OLD_SCRATCH).delete_all()  # which ends any worker that has outlived its driver
    for leftovers in (names.EVENTS, names.SUMMARIES):
        (run / leftovers).delete_all()
    (run / names.MANIFESTS / names.FIRST_MANIFEST).write((run / names.MARKER).read_bytes())
    packer = LogPacker(EventLog(run))
    for line in OldEventLog(run).lines():
        packer.add(line)
        if packer.is_full:
            packer.write()
    packer.write()


def sweep(run: Place) -> None:
    """What a migration has copied."""
    if (run / names.OLD_EVENTS).has_appeared() and (run / names.MANIFESTS / names.FIRST_MANIFEST).exists():
        for name in (*names.OLD_MESSAGES, names.OLD_LOCK, names.OLD_EVENTS):
            (run / name).delete()
