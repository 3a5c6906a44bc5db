"""What a driver does while its workers run: notice stalls, pass on stop requests, and follow the cluster's size."""

import threading
import time
from contextlib import suppress
from typing import Self

from tiercel.launch.launcher import Launcher
from tiercel.runs.attempt import Attempt
from tiercel.runs.heartbeats import Pulse

_POLL_S = 0.1
_RESIZE_POLL_S = 0.5
_GROW_AFTER_S = 2  # nodes tend to come in groups, and each resize costs a start


class Watchdog:
    def __init__(self, attempt: Attempt, launcher: Launcher, stopping: threading.Event) -> None:
        self._attempt, self._launcher, self._stopping = attempt, launcher, stopping
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._wanted, self._wanted_since, self._asked_at = attempt.workers, 0.0, 0.0
        self.pulse = Pulse(attempt)
        self.stall: str | None = None
        self.resize: str | None = None
        self.has_aborted = False

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._ended.wait(_POLL_S):
            self.pulse.listen()
            self.stall = self.stall or self.pulse.stall()
            with suppress(Exception):  # a cluster that does not answer fails the attempt by itself
                self.resize = self.resize or self._reason_to_resize()
            should_end = self._stopping.is_set() or self.resize
            if should_end:
                self._attempt.request_stop()
            if self.stall or (
                should_end and not self.pulse.beats
            ):  # workers that wait for a place have nothing to save
                self.has_aborted = True
                self._launcher.abort(self.stall)

    def _reason_to_resize(self) -> str | None:
        if (now := time.monotonic()) - self._asked_at < _RESIZE_POLL_S:
            return None
        self._asked_at, current = now, self._attempt.workers
        if leaving := [rank for rank, beat in self.pulse.beats.items() if self._launcher.is_draining(beat.node)]:
            return f"the node of {self.pulse.name(leaving[0])} is being drained"
        wanted = self._launcher.choose_count(self._attempt.spec, current, self._attempt.folder.worker_limit())
        if wanted != self._wanted:
            self._wanted, self._wanted_since = wanted, now
        if wanted < current or (
            wanted > current and self.pulse.is_stepping and now - self._wanted_since > _GROW_AFTER_S
        ):
            return f"there is room for {wanted} workers"
        return None
