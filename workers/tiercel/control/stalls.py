"""Stall detection: how a driver tells from heartbeats that its workers are alive and making progress."""

import time
from typing import NamedTuple

from tiercel.control.attempt import STARTUP_TIMEOUT_S

_STARTUP_SILENCE_S = 60  # the least time without a heartbeat after which a starting worker counts as frozen
_LONGEST_TICK_S = 1.0
_MOST_NAMED = 8  # workers, in a message


class Member(NamedTuple):
    """A worker that has connected to the control server."""

    rank: int
    host: str
    pid: int
    node: str | None  # Ray's id


class StallDetector:
    """Tracks each worker's heartbeats and progress, and names those that stall the job.

    Its clock moves only with `tick`, so a driver that was frozen does not blame its workers.
    """

    def __init__(self, workers: int, timeout_s: float) -> None:
        self.workers, self._timeout_s = workers, timeout_s
        self.members: dict[int, Member] = {}
        self.is_stepping = False
        self._work: dict[int, int] = {}  # micro-batches and steps, of which every rank does the same number
        self._heartbeat_at: dict[int, float] = {}
        self._now = self._advanced_at = 0.0
        self._ticked_at = time.monotonic()

    @staticmethod
    def heartbeat_interval(timeout_s: float) -> float:
        """Give the seconds between a worker's heartbeats, for that stall timeout."""
        return min(2.0, timeout_s / 10)

    def join(self, member: Member) -> bool:
        """Register a worker, and tell whether all have joined."""
        self.heartbeat(member.rank, 0, False)
        self.members = {**self.members, member.rank: member}  # replaced, as another thread iterates over it
        return len(self.members) == self.workers

    def heartbeat(self, rank: int, work: int, has_stepped: bool) -> None:
        """Record a worker's heartbeat. A change in its `work` counts as progress."""
        if work != self._work.get(rank):
            self._advanced_at = self._now
        self._work[rank], self._heartbeat_at[rank] = work, self._now
        if has_stepped:
            self.is_stepping = True

    def tick(self) -> None:
        """Advance the clock by the time since the last call, but by no more than a second or a heartbeat's interval."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self._now += min(self._ticked_at - before, _LONGEST_TICK_S, self.heartbeat_interval(self._timeout_s))

    def name(self, rank: int) -> str:
        """Name a worker for a message, with its process and host if it has joined."""
        member = self.members.get(rank)
        return f"worker {rank} (pid {member.pid} on {member.host})" if member else f"worker {rank}"

    def stall(self) -> str | None:
        """Describe the stall and the workers that cause it. Give None if there was progress within the timeout."""
        timeout = self._timeout_s
        waited = self._now - self._advanced_at
        if not self.members or waited < timeout:
            return None
        silence = timeout / 2 if self.is_stepping else max(timeout, _STARTUP_SILENCE_S)
        ranks = range(self.workers)
        culprits = [rank for rank in ranks if self._now - self._heartbeat_at.get(rank, self._advanced_at) >= silence]
        symptom = "frozen"
        if not culprits:
            if not self.is_stepping and waited < STARTUP_TIMEOUT_S:
                return None
            work = dict(self._work)  # a snapshot, as heartbeats arrive on another thread
            least = min(work.values())
            culprits = [rank for rank in work if work[rank] == least]
            symptom = "furthest behind"
        names = ", ".join(map(self.name, sorted(culprits)[:_MOST_NAMED]))
        return f"no progress for {timeout:g} s (train.stall_timeout_s); {symptom}: {names}"
