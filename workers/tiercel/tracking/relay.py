"""From a run's log to one tracker. A step goes only once a checkpoint has settled it, so none is ever taken back."""

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from tiercel.errors import InputError
from tiercel.runs.events import Event, Summary
from tiercel.runs.folder import RunFolder
from tiercel.spec.trackers import TrackerSpec
from tiercel.tracking.tracker import Parent, Subject, Tracker

_STEPS_PER_SEND = 500


class Progress(NamedTuple):
    cursor: int = 0
    step: int = 0  # the last that was sent
    closed_at: tuple[int, int] | None = None  # the attempt and step with which the tracker's run was last closed

    @classmethod
    def read(cls, folder: RunFolder, wanted: TrackerSpec) -> "Progress":
        with suppress(FileNotFoundError):
            cursor, step, closed_at = json.loads(folder.tracking_file(wanted.key).read_bytes())
            return cls(cursor, step, closed_at and tuple(closed_at))
        return cls()

    def is_complete(self, summary: Summary) -> bool:
        return self.closed_at == (summary.attempt, summary.settled)


def _subject(folder: RunFolder) -> Subject:
    """Its id is its own, so a run that is moved keeps it, and a new run in its place has another."""
    folder.tracking_file("id").create(secrets.token_hex(12).encode())
    manifest, parent = folder.read_manifest(), None
    if origin := manifest.origin:
        parent = Parent(origin.run_dir.rstrip("/").rpartition("/")[2], origin.step, None)
        with suppress(OSError, InputError):
            parent = parent._replace(id=RunFolder(origin.run_dir).tracking_file("id").read_bytes().decode())
    spec = manifest.spec.model_dump(mode="json")
    return Subject(folder.tracking_file("id").read_bytes().decode(), folder.place.name, spec, parent)


def _open(wanted: TrackerSpec, subject: Subject) -> Tracker:
    if wanted.kind == "mlflow":
        from tiercel.tracking.on_mlflow import Mlflow

        return Mlflow(wanted.project, subject)
    from tiercel.tracking.on_wandb import Wandb

    return Wandb(wanted.project, subject)


class Relay:
    def __init__(self, folder: RunFolder, wanted: TrackerSpec) -> None:
        self._folder, self._wanted, self._progress = folder, wanted, Progress.read(folder, wanted)
        self._tracker = _open(wanted, _subject(folder))
        self._manifest: str | None = ""  # that the tracker has been told of
        if (last := self._tracker.last_step) is not None:  # it may have got more than was noted, or have lost some
            self._progress = Progress(self._progress.cursor * (last >= self._progress.step), last)

    def _note(self, progress: Progress) -> None:
        self._progress = progress
        self._folder.tracking_file(self._wanted.key).write(json.dumps(progress).encode())

    def _unsent(self, summary: Summary) -> Iterator[Event]:
        for event in self._folder.events.read(self._progress.cursor):
            if event.cursor > summary.cursor:
                return
            if event.kind == "metrics" and summary.stands(event.data["attempt"], event.data["step"]):
                if event.data["step"] > summary.settled:
                    return
                if event.data["step"] > self._progress.step:
                    yield event

    def catch_up(self, *, closes: bool) -> None:
        summary = self._folder.events.summary()
        if summary.manifest != self._manifest:
            self._tracker.describe(_subject(self._folder))
            self._manifest = summary.manifest
        events = self._unsent(summary) if summary.settled > self._progress.step else iter(())

        def is_outdated() -> bool:
            """Once the run has been resumed, the new driver's own follower goes on."""
            return closes and self._folder.events.summary().attempt != summary.attempt

        while (batch := list(islice(events, _STEPS_PER_SEND))) and not is_outdated():
            self._tracker.send([event.data for event in batch])
            self._note(Progress(batch[-1].cursor, batch[-1].data["step"]))
        if closes and not is_outdated():
            self._tracker.close(summary.outcome)
            self._note(self._progress._replace(closed_at=(summary.attempt, summary.settled)))
