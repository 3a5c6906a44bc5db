"""Keeps one scout running on an external Ray. A scout's requests are fixed, so new ones take a new scout."""

import hashlib
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import httpx

from tiercel.ray_cluster import monitor as scout
from tiercel.ray_cluster.autoscaler import ONLY_ASKS
from tiercel.ray_cluster.capacity import Gang
from tiercel_service.cluster.ray_jobs import Phase, RayJobs, Submission, last_line, python_command
from tiercel_service.cluster.state import STARTING, ClusterUnusable

_RETRY_AFTER_S = 15
_SILENCE_IS_A_FAULT_AFTER_S = 60
_MOST_OUTPUT = 2**18  # characters; Ray sends all of it each time
_DRAINING = "Ray's head is being drained; jobs go on once it has been replaced"


class _Scout(NamedTuple):
    name: str
    gangs: Mapping[Gang, int]
    sent_at: float


class ClusterMonitor:
    def __init__(self, jobs: RayJobs) -> None:
        self._jobs, self._prefix = jobs, f"tiercel-scout-{hashlib.sha256(jobs.owner.encode()).hexdigest()[:8]}-"
        self._scout: _Scout | None = None
        self._report: scout.Report | None = None
        self._fault, self._next_at = STARTING, 0.0

    def report(self, gangs: Mapping[Gang, int]) -> scout.Report:
        """The newest, which just after a change of `gangs` is still the last scout's."""
        if self._scout:
            self._listen(self._scout, gangs)
        if not self._scout and time.monotonic() >= self._next_at:
            self._dismiss_all()
            name = self._prefix + secrets.token_hex(4)
            command = python_command("-m", scout.__name__, scout.as_argument(gangs))
            self._jobs.submit(name, command, {}, **{ONLY_ASKS: "yes"})
            self._scout = _Scout(name, dict(gangs), time.monotonic())
        if not self._report:
            raise ClusterUnusable(self._fault)
        return self._report

    def _listen(self, current: _Scout, gangs: Mapping[Gang, int]) -> None:
        submission, age = self._jobs.status(current.name), time.monotonic() - current.sent_at
        try:
            output = self._jobs.output(current.name) if submission.has_driver else ""
        except httpx.HTTPStatusError as error:  # the head that held its log has been replaced
            self._fail(f"Ray has lost a job's log ({last_line(error.response.text)})")
            return
        report = scout.Report.newest_in(output)
        if report and report.head_is_draining:
            self._fail(_DRAINING)
        elif submission.phase is Phase.FAILED:
            self._fail(_why_failed(submission, output))
        elif submission.phase is not Phase.ALIVE:  # its head, or another replica, has ended it
            self._scout, self._report, self._fault = None, None, STARTING
        elif report:
            self._report = report
            if gangs != current.gangs or len(output) > _MOST_OUTPUT or age > scout.LIFETIME_S * 2 / 3:
                self._scout = None
        elif age > _SILENCE_IS_A_FAULT_AFTER_S:
            said = last_line(output or submission.message)
            self._fail(f"Ray has not run a job within {_SILENCE_IS_A_FAULT_AFTER_S} s ({said}); see its head's logs")

    def _fail(self, fault: str) -> None:
        self._scout, self._report = None, None
        self._fault, self._next_at = fault, time.monotonic() + _RETRY_AFTER_S

    def _dismiss_all(self) -> None:
        """Also those of a replica that has gone."""
        for name, is_alive in self._jobs.submissions().items():
            if name.startswith(self._prefix):
                with suppress(httpx.HTTPStatusError):
                    (self._jobs.stop if is_alive else self._jobs.forget)(name)

    def close(self) -> None:
        if self._scout:
            with suppress(httpx.HTTPError):
                self._jobs.stop(self._scout.name)


def _why_failed(submission: Submission, output: str) -> str:
    if submission.ray_error:
        return f"Ray cannot run a job ({submission.ray_error})"
    is_missing = "No module named" in output or "python: not found" in output
    cure = "install the service's release on every node" if is_missing else "see its logs"
    return f"Ray's head cannot run Tiercel ({last_line(output or submission.message)}); {cure}"
