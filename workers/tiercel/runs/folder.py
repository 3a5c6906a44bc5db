"""A run folder: the truth about a run, in any store."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tiercel.checkpoints.format import Checkpoint, new_reader_mark, step_folder_name
from tiercel.errors import InputError
from tiercel.migrations import run_folder_1
from tiercel.runs import names
from tiercel.runs.events import Summary
from tiercel.runs.log import EventLog
from tiercel.runs.manifest import Manifest
from tiercel.runs.packing import LogPacker
from tiercel.runs.writer import EventWriter
from tiercel.storage import Located, Place, locate

RUN_FORMAT = 3


class RunFolder:
    """Reading leaves it in the format that it has. Writing first brings it up to date."""

    def __init__(self, place: Located) -> None:
        self.place = locate(place)
        self._marker, self.tokenizer_file = self.place / names.MARKER, self.place / names.TOKENIZER
        self._log, self._old_log = EventLog(self.place), run_folder_1.OldEventLog(self.place)
        self._format = 0  # once it is known to be past 1, which it never returns to

    def __str__(self) -> str:
        return str(self.place)

    def exists(self) -> bool:
        return self._marker.has_appeared()

    def _has_format_1(self) -> bool:
        if self._format > 1 or not self.exists():
            return False
        try:
            version = json.loads(self._marker.read_bytes())["format"] + 0
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._marker} is damaged ({error}); restore it from a backup") from None
        if version > RUN_FORMAT:
            raise InputError(f"{self} has format {version}, and this release reads up to {RUN_FORMAT}; upgrade Tiercel")
        self._format = version
        return version == 1

    @property
    def events(self) -> EventLog:
        return self._old_log if self._has_format_1() else self._log

    def read_manifest(self) -> Manifest:
        if not self.exists():
            raise InputError(f"{self} is not a run folder: it has no {names.MARKER}")
        file = self._marker
        if not self._has_format_1():
            file = self.place / names.MANIFESTS / (self._log.summary().manifest or names.FIRST_MANIFEST)
        try:
            return Manifest.from_json(file.read_bytes())
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged ({error}); restore it from a backup") from None

    @contextmanager
    def writing(self, wait_s: float = 0) -> Iterator[EventWriter]:
        """As its only driver. One that still lives after `wait_s` is an error."""
        if self._has_format_1():
            run_folder_1.copy_forward(self.place)
            self.mark()
        run_folder_1.sweep(self.place)
        if not self.exists() and self._log.summary().recorded != (0, 0):
            raise InputError(f'{self} has lost its {names.MARKER}; write one that says {{"format": {RUN_FORMAT}}}')
        with EventWriter(self._log, wait_s) as writer:
            if 1 < self._format < RUN_FORMAT:  # format 3 only adds to format 2
                self.mark()
            yield writer

    def mark(self) -> None:
        """From here on it is a run, of today's format."""
        self._marker.write(json.dumps({"format": RUN_FORMAT}).encode() + b"\n")
        self._format = RUN_FORMAT

    def write_manifest(self, manifest: Manifest, events: EventWriter | LogPacker, attempt: int) -> None:
        """It counts once the log names it."""
        name = names.manifest(attempt, hashlib.sha256(content := manifest.to_json()).hexdigest())
        (self.place / names.MANIFESTS / name).write(content)
        events.append("manifest", name=name)

    def checkpoint_folder(self, step: int) -> Place:
        return self.place / names.CHECKPOINTS / step_folder_name(step)

    def saves(self) -> list[Checkpoint]:
        """Also those that were abandoned, or never finished."""
        found = Checkpoint.all_among((self.place / names.CHECKPOINTS).files())
        return [save for save in found if save.folder == self.checkpoint_folder(save.step)]

    def checkpoints(self) -> list[Checkpoint]:
        """Those of the true curve, oldest first."""
        if self._has_format_1():
            return self.saves()
        saves, summary = self.saves(), self._log.summary()
        return [save for save in saves if stands(save, summary)]

    def checkpoint_steps(self) -> list[int]:
        return [checkpoint.step for checkpoint in self.checkpoints()]

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """With None, the newest."""
        if not (found := {checkpoint.step: checkpoint for checkpoint in self.checkpoints()}):
            raise InputError(f"{self} has no checkpoint yet")
        if step is not None and step not in found:
            raise InputError(f"{self} has no checkpoint of step {step}; it has {', '.join(map(str, found))}")
        return found[step or max(found)]

    @contextmanager
    def reading_checkpoint(self, step: int | None = None) -> Iterator[Checkpoint]:
        """Give that checkpoint, or the newest, and keep the run's driver from pruning it meanwhile."""
        while True:
            chosen = self.checkpoint(step)
            mark = new_reader_mark(chosen.folder, chosen.attempt)
            try:
                with suppress(OSError):  # the store may be full, or read-only to this user
                    mark.write(b"")
                # A driver logs what it is about to prune, and then looks for marks. So one of the two sees the other.
                if chosen.index_file in [each.index_file for each in self.checkpoints()]:
                    yield chosen
                    return
            finally:
                with suppress(OSError):
                    mark.delete()
                    chosen.folder.remove_if_empty()

    def held_out_index(self, pair: str) -> Place:
        return self.place / names.HELD_OUT / f"{pair}.idx"

    def keep_held_out(self, index: Place) -> None:
        """Copy a held-out set into the folder, so that it outlives its sources. The .idx goes last."""
        if not (own := self.place / names.HELD_OUT / index.name).exists():
            for suffix in (".bin", ".idx"):
                index.with_suffix(suffix).copy_to(own.with_suffix(suffix))

    def tracking_file(self, name: str) -> Place:
        return self.place / names.TRACKERS / name

    def profile_file(self, step: int, rank: int) -> Place:
        return self.place / names.PROFILES / names.profile(step, rank)


def identity(save: Checkpoint, summary: Summary) -> tuple[int, int]:
    """Its attempt and step. In format 1 all that were left belonged to the last attempt's curve."""
    old_attempt = summary.attempt if summary.old_attempt is None else summary.old_attempt
    return old_attempt if save.attempt is None else save.attempt, save.step


def stands(save: Checkpoint, summary: Summary) -> bool:
    """An index that a replaced driver writes late is of a step that its successor replays, and so does not."""
    is_before_spike = not summary.spike or save.step < summary.spike["from_step"]
    who = identity(save, summary)
    return save.is_committed and is_before_spike and summary.stands(*who) and who not in summary.pruning
