"""A run's curve as TensorBoard files, one for each attempt."""

import time

from tiercel.runs.attempt import Attempt
from tiercel.runs.events import Record

_NOT_SCALARS = ("step", "time")


class TensorBoard:
    """Does nothing where tensorboardX is missing, so that `tiercel doctor` runs on a bare machine."""

    def __init__(self, attempt: Attempt) -> None:
        try:
            from tensorboardX.proto import event_pb2
            from tensorboardX.record_writer import RecordWriter
        except ImportError:
            self._records = None
            return
        folder = attempt.folder.path / "tensorboard"
        inherited = [] if folder.exists() else attempt.folder.events.true_curve()  # a branch's
        folder.mkdir(exist_ok=True)
        # Its SummaryWriter adds a thread and a queue, whose errors nobody would see.
        self._records = RecordWriter(
            str(folder / f"events.out.tfevents.{int(time.time())}.attempt-{attempt.number:06}")
        )
        self._event = event_pb2.Event
        self._write(file_version="brain.Event:2")
        for record in inherited:
            self.add(record)
        # Makes TensorBoard drop the steps that this attempt replays.
        self._write(step=attempt.from_step + 1, session_log={"status": "START"})

    def add(self, record: Record) -> None:
        scalars = {key: value for key, value in record.items() if isinstance(value, int | float)}
        values = [{"tag": key, "simple_value": value} for key, value in scalars.items() if key not in _NOT_SCALARS]
        self._write(step=record["step"], wall_time=record["time"], summary={"value": values})

    def _write(self, **fields: object) -> None:
        if self._records:
            self._records.write(self._event(**{"wall_time": time.time(), **fields}).SerializeToString())
            self._records._writer.flush()  # its own `flush` would also wait for the disk
