"""What a driver does while its workers run: notice stalls, pass on stop requests, and follow the cluster's size."""

import threading
import time
from contextlib import suppress
from typing import Self

from tiercel.launch.launcher import Launcher
from tiercel.runs.attempt import Attempt
from tiercel.runs.heartbeats import Pulse

_POLL_S = 0.1
_CLUSTER_POLL_S = 0.5
_GROW_AFTER_S = 2  # nodes tend to come in groups, and each resize costs a start
_WAIT_IS_NEWS_AFTER_S = 2


class Watchdog:
    """With `patience_s`, it ends an attempt whose workers have had no place for so long."""

    def __init__(
        self, attempt: Attempt, launcher: Launcher, stopping: threading.Event, patience_s: float | None = None
    ) -> None:
        self._attempt, self._launcher, self._stopping, self._patience_s = attempt, launcher, stopping, patience_s
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
        self._wanted, self._wanted_since, self._asked_at = attempt.workers, 0.0, 0.0
        self._waiting_since, self._told = time.monotonic(), ""
        self.pulse = Pulse(attempt)
        self.stall: str | None = None
        self.drain: str | None = None
        self.resize: str | None = None
        self.stop: str | None = None  # why it has set `stopping` itself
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
            if (now := time.monotonic()) - self._asked_at >= _CLUSTER_POLL_S:
                self._asked_at = now
                with suppress(Exception):  # a cluster that does not answer fails the attempt by itself
                    self._follow_cluster(now)
            should_end = self._stopping.is_set() or self.drain or self.resize
            if should_end:
                self._attempt.request_stop()
            if self.stall or (should_end and not self.pulse.has_begun()):  # and so has nothing to save
                self.has_aborted = True
                self._launcher.abort(self.stall)

    def _follow_cluster(self, now: float) -> None:
        if self._launcher.driver_must_leave():
            self._stop("the driver's node is being drained")
        if leaving := [rank for rank, beat in self.pulse.beats.items() if self._launcher.is_draining(beat.node)]:
            self.drain = self.drain or f"the node of {self.pulse.name(leaving[0])} is being drained"
        if self._stopping.is_set() or self.drain or self.resize:
            return
        waiting = None if self.pulse.beats else self._launcher.why_waiting(self._attempt)
        if not waiting:
            self._waiting_since = now
        elif now - self._waiting_since < _WAIT_IS_NEWS_AFTER_S:
            return
        elif self._patience_s is not None and now - self._waiting_since > self._patience_s:
            self._stop(f"it gave up {waiting}")
        elif waiting != self._told:
            self._attempt.record("waiting", reason=waiting)
            self._told = waiting
        self.resize = self._reason_to_resize(now, held=0 if waiting else self._attempt.workers)

    def _stop(self, reason: str) -> None:
        self.stop = self.stop or reason
        self._stopping.set()

    def _reason_to_resize(self, now: float, held: int) -> str | None:
        current = self._attempt.workers
        wanted = self._launcher.choose_count(self._attempt.spec, held, self._attempt.folder.worker_limit())
        if wanted != self._wanted:
            self._wanted, self._wanted_since = wanted, now
        may_grow = self.pulse.is_stepping and now - self._wanted_since > _GROW_AFTER_S
        if wanted < current or (wanted > current and may_grow):
            return f"there is room for {wanted} worker{'s' * (wanted != 1)}"
        return None
