"""A run's curve as TensorBoard files. It follows the log by cursor, and so holds nothing up."""

import struct
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Self

from tiercel.errors import InputError
from tiercel.runs import names
from tiercel.runs.events import Event, scalars
from tiercel.runs.folder import RunFolder
from tiercel.storage.growing import GrowingFile

_EVERY_S = {False: 2.0, True: 15.0}  # by whether the store is remote
_LAST_PASS_S = 5  # the next driver does what is left


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event as Message
    from tensorboardX.record_writer import masked_crc32c

    message = Message(**{"wall_time": time.time(), **fields}).SerializeToString()
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(message)), message)
    )


class TensorBoard:
    """Does nothing where tensorboardX is missing, so that `tiercel doctor` runs on a bare machine."""

    def __init__(self, run: RunFolder) -> None:
        self._log, self._folder = run.events, run.place / names.TENSORBOARD
        found = [names.TENSORBOARD_PART.fullmatch(file.place.name) for file in self._folder.files()]
        # The newest part is written again, as nothing says how far it got. Format 1's files were always up to date.
        starts = [int(name[1]) for name in found if name]
        self._cursor = max(starts) if starts else self._log.summary().cursor if found else 0
        self._part: GrowingFile | None = None
        self._closing, self._has_closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="tensorboard", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(_LAST_PASS_S)
        self._has_closed = True

    def _run(self) -> None:
        is_last_pass = not find_spec("tensorboardX")
        while not is_last_pass:
            is_last_pass = self._closing.wait(_EVERY_S[self._folder.is_remote])
            with suppress(OSError, InputError):  # the next pass catches up
                for event in self._log.read(self._cursor):
                    if self._has_closed:
                        return
                    self._add(event)
                    self._cursor = event.cursor
                if self._part:
                    self._part.flush()

    def _add(self, event: Event) -> None:
        if event.kind not in ("metrics", "rewind"):
            return
        if self._part and self._part.is_full:
            self._part.flush()
            self._part = None
        step, is_new = event.data["step"], not self._part
        if not self._part:
            self._part = GrowingFile(self._folder / names.tensorboard_part(time.time(), self._cursor))
            self._part.add(_record(file_version="brain.Event:2"))
        if is_new or event.kind == "rewind":  # makes TensorBoard drop the steps from this one on
            self._part.add(_record(step=step + (event.kind == "rewind"), session_log={"status": "START"}))
        if event.kind == "metrics":
            values = [{"tag": key, "simple_value": value} for key, value in scalars(event.data).items()]
            self._part.add(_record(step=step, wall_time=event.data["time"], summary={"value": values}))
