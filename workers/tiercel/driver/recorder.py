"""What a driver does with what its workers tell it: record their steps, and commit their checkpoints."""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from tiercel.checkpoints.format import commit, mark_file
from tiercel.control.stalls import StallDetector
from tiercel.errors import RunFailed, as_failure
from tiercel.runs.events import Record
from tiercel.runs.folder import RunFolder
from tiercel.runs.retention import prune
from tiercel.runs.writer import EventWriter
from tiercel.spec.job import JobSpec


class Recorder:
    """For one attempt. `rewind` is recorded once its checkpoint has loaded, so that a damaged one costs no step."""

    def __init__(
        self,
        spec: JobSpec,
        folder: RunFolder,
        events: EventWriter,
        stall_detector: StallDetector,
        rewind: Record | None,
    ):
        self._spec, self._folder, self._events, self._stall_detector, self._rewind = (
            spec,
            folder,
            events,
            stall_detector,
            rewind,
        )
        self._saves: dict[int, dict[int, Record]] = defaultdict(dict)  # by step and rank
        self._committer = ThreadPoolExecutor(1, "commit")
        self._failure: RunFailed | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._committer.shutdown()

    @property
    def failure(self) -> RunFailed | None:
        """Why the workers' results cannot be stored."""
        return as_failure(fault) if (fault := self._events.fault) else self._failure

    def hear(self, kind: str, body: Record) -> None:
        match kind:
            case "event":
                self._events.append(body["event"], **body["data"])
            case "joined":
                members = sorted(self._stall_detector.members.values())
                self._events.append(
                    "joined", processes=[[member.host, member.pid] for member in members], time=time.time()
                )
            case "loaded" if self._rewind:
                self._events.append("rewind", **self._rewind)
            case "saved":
                (reports := self._saves[body["step"]])[body["rank"]] = body
                if len(reports) == self._stall_detector.workers:
                    self._committer.submit(self._commit, body["step"], self._saves.pop(body["step"]))

    def _commit(self, step: int, reports: dict[int, Record]) -> None:
        folder, events = self._folder.checkpoint_folder(step), self._events
        try:
            events.flush()  # no checkpoint may be ahead of the curve
            if mark := reports[0].get("mark"):
                mark_file(folder, events.attempt, mark).write(b"")
            commit(folder, events.attempt, (reports[rank]["part"] for rank in sorted(reports)))
            may_be_left = {"in_spike": True} if reports[0]["may_be_left"] else {}
            events.append(
                "checkpoint", step=step, consumed_samples=self._spec.phase_schedule.after(step).samples, **may_be_left
            )
            prune(self._folder, events, self._spec, keeps_all=reports[0]["keeps_all"])
        except Exception as error:
            failure = as_failure(error)
            self._failure = self._failure or type(failure)(f"cannot save step {step} to {folder}: {failure}")
