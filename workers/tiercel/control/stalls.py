"""How a driver knows that its workers live and advance."""

import time
from typing import NamedTuple

from tiercel.control.attempt import START_ALLOWANCE_S

_SILENT_START_ALLOWANCE_S = 60
_LONGEST_TICK_S = 1.0


class Member(NamedTuple):
    rank: int
    host: str
    pid: int
    node: str | None  # Ray's id


class StallDetector:
    """Its clock moves only with `tick`, so a driver that was frozen does not blame its workers."""

    def __init__(self, workers: int, timeout_s: float) -> None:
        self.workers, self._timeout_s = workers, timeout_s
        self.members: dict[int, Member] = {}
        self.is_stepping = False
        self._work: dict[int, int] = {}  # micro-batches and steps, of which every rank does the same number
        self._heard_at: dict[int, float] = {}
        self._now = self._advanced_at = 0.0
        self._ticked_at = time.monotonic()

    @staticmethod
    def interval(timeout_s: float) -> float:
        return min(2.0, timeout_s / 10)

    def join(self, member: Member) -> bool:
        """Gives whether all are there."""
        self.heartbeat(member.rank, 0, False)
        self.members = {**self.members, member.rank: member}
        return len(self.members) == self.workers

    def heartbeat(self, rank: int, work: int, has_stepped: bool) -> None:
        if work != self._work.get(rank):
            self._advanced_at = self._now
        self._work[rank], self._heard_at[rank] = work, self._now
        if has_stepped:
            self.is_stepping = True

    def tick(self) -> None:
        before, self._ticked_at = self._ticked_at, time.monotonic()
        self._now += min(self._ticked_at - before, _LONGEST_TICK_S)

    def name(self, rank: int) -> str:
        member = self.members.get(rank)
        return f"worker {rank}" + (f" (pid {member.pid} on {member.host})" if member else "")

    def stall(self) -> str | None:
        """Who holds the job up, once nothing has advanced for too long."""
        timeout, waited = self._timeout_s, self._now - self._advanced_at
        if not self.members or waited < timeout:
            return None
        silence = timeout / 2 if self.is_stepping else max(timeout, _SILENT_START_ALLOWANCE_S)
        ranks = range(self.workers)
        culprits = [rank for rank in ranks if self._now - self._heard_at.get(rank, self._advanced_at) >= silence]
        symptom = "frozen"
        if not culprits:
            if not self.is_stepping and waited < START_ALLOWANCE_S:
                return None
            least = min((work := dict(self._work)).values())
            culprits, symptom = [rank for rank in work if work[rank] == least], "furthest behind"
        names = ", ".join(map(self.name, sorted(culprits)[:8]))
        return f"no progress for {timeout:g} s (train.stall_timeout_s); {symptom}: {names}"
