"""Keeps one cluster monitor running on an external Ray, as a Ray job.

A monitor's resource requests are fixed when it is submitted, so new requests take a new monitor.
"""

import hashlib
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import httpx

from tiercel.ray_cluster import monitor
from tiercel.ray_cluster.autoscaler import REQUESTS_ONLY
from tiercel.ray_cluster.capacity import Gang
from tiercel_service.cluster.ray_jobs import Phase, RayJobs, Submission, last_line, python_command
from tiercel_service.cluster.state import STARTING, ClusterUnusable

_RETRY_AFTER_S = 15
_FIRST_REPORT_TIMEOUT_S = 60
_MAX_OUTPUT = 2**18  # characters; Ray sends all of it each time
_DRAINING = "Ray's head is being drained; jobs go on once it has been replaced"


class _MonitorJob(NamedTuple):
    name: str
    gangs: Mapping[Gang, int]
    submitted_at: float


class ClusterMonitor:
    """Submits the monitor's Ray job, reads the reports that it prints, and replaces it when needed."""

    def __init__(self, jobs: RayJobs) -> None:
        self._jobs = jobs
        # Ray stores submission names, and they are how the monitors of an earlier service process are found.
        self._prefix = f"tiercel-scout-{hashlib.sha256(jobs.owner.encode()).hexdigest()[:8]}-"
        self._current: _MonitorJob | None = None
        self._report: monitor.Report | None = None
        self._problem = STARTING
        self._retry_at = 0.0

    def report(self, gangs: Mapping[Gang, int]) -> monitor.Report:
        """Return the newest report, or raise ClusterUnusable if there is none.

        Just after a change of `gangs`, the report is still the previous monitor's.
        """
        if self._current:
            self._poll(self._current, gangs)
        if not self._current and time.monotonic() >= self._retry_at:
            self._remove_old_monitors()
            name = self._prefix + secrets.token_hex(4)
            command = python_command("-m", monitor.__name__, monitor.as_argument(gangs))
            self._jobs.submit(name, command, {}, **{REQUESTS_ONLY: "yes"})
            self._current = _MonitorJob(name, dict(gangs), time.monotonic())
        if not self._report:
            raise ClusterUnusable(self._problem)
        return self._report

    def _poll(self, current: _MonitorJob, gangs: Mapping[Gang, int]) -> None:
        """Read the monitor's output. Clear `_current` if the monitor has ended, or is due to be replaced."""
        submission = self._jobs.status(current.name)
        age = time.monotonic() - current.submitted_at
        try:
            output = self._jobs.output(current.name) if submission.has_driver else ""
        except httpx.HTTPStatusError as error:  # the head that held its log has been replaced
            self._fail(f"Ray has lost a job's log ({last_line(error.response.text)})")
            return
        report = monitor.Report.newest_in(output)
        if report and report.head_is_draining:
            self._fail(_DRAINING)
        elif submission.phase is Phase.FAILED:
            self._fail(_why_failed(submission, output))
        elif submission.phase is not Phase.ALIVE:  # its head, or another replica, has ended it
            self._current = None
            self._report = None
            self._problem = STARTING
        elif report:
            self._report = report
            if gangs != current.gangs or len(output) > _MAX_OUTPUT or age > monitor.LIFETIME_S * 2 / 3:
                self._current = None
        elif age > _FIRST_REPORT_TIMEOUT_S:
            cause = last_line(output or submission.message)
            self._fail(f"Ray has not run a job within {_FIRST_REPORT_TIMEOUT_S} s ({cause}); see its head's logs")

    def _fail(self, problem: str) -> None:
        self._current = None
        self._report = None
        self._problem = problem
        self._retry_at = time.monotonic() + _RETRY_AFTER_S

    def _remove_old_monitors(self) -> None:
        """Stop this service's running monitors and delete the ended ones, also those of a replica that has gone."""
        for name, is_alive in self._jobs.submissions().items():
            if name.startswith(self._prefix):
                with suppress(httpx.HTTPStatusError):
                    if is_alive:
                        self._jobs.stop(name)
                    else:
                        self._jobs.delete(name)

    def close(self) -> None:
        """Stop the current monitor, if Ray answers."""
        if self._current:
            with suppress(httpx.HTTPError):
                self._jobs.stop(self._current.name)


def _why_failed(submission: Submission, output: str) -> str:
    if submission.ray_error:
        return f"Ray cannot run a job ({submission.ray_error})"
    is_missing = "No module named" in output or "python: not found" in output
    fix = "install the service's release on every node" if is_missing else "see its logs"
    return f"Ray's head cannot run Tiercel ({last_line(output or submission.message)}); {fix}"
