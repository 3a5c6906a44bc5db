"""A Ray cluster that someone else runs. Its jobs outlive the service."""

import json
import os
import secrets
import shlex
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from tiercel.launch.ray_capacity import MARKER
from tiercel.spec.capacity import Capacity
from tiercel.spec.errors import InputError
from tiercel_service.cluster.ray_jobs import RayJobs, Submission

_SURVEY_EVERY_S, _RETRY_AFTER_S = 600, 30


class ClusterUnusable(RuntimeError):
    """The message says what an operator should do."""


class Survey(NamedTuple):
    capacity: Capacity
    has_engine: bool


def python_command(*arguments: object) -> str:
    """With this Python where the cluster has it, and else with the one on the cluster's PATH."""
    choice = f'python={shlex.quote(sys.executable)}; [ -x "$python" ] || python=python'
    return f'{choice}; exec "$python" -P {shlex.join(map(str, arguments))}'


def find_ray_token() -> str | None:
    """Where Ray's own client looks."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or Path.home() / ".ray" / "auth_token").read_text().strip()
    except OSError as error:
        if named:
            raise InputError(f"RAY_AUTH_TOKEN_PATH: cannot read {named}: {error.strerror}") from None
        return None


class ExternalRay:
    ends_with_service = False

    def __init__(self, url: str, token: str | None) -> None:
        self.jobs = RayJobs(url, token)
        self._found: dict[str, Any] | None = None
        self._fault: str | None = None
        self._probe: str | None = None
        self._next_probe_at = 0.0

    def survey(self) -> Survey | None:
        """None until the first probe is back. Only a job on the cluster can read its autoscaler's limits."""
        nodes = self.jobs.nodes()
        if self._probe:
            self._collect(self._probe)
        elif time.monotonic() > self._next_probe_at:
            name = f"tiercel-survey-{secrets.token_hex(4)}"
            self.jobs.submit(name, python_command("-m", "tiercel.launch.ray_capacity"), {})
            self._probe = name
        if self._found is None and self._fault:
            raise ClusterUnusable(self._fault)
        return (
            Survey(Capacity(nodes, self._found["at_most"] or nodes), self._found["has_engine"]) if self._found else None
        )

    def _collect(self, probe: str) -> None:
        if (status := self.jobs.status(probe)) is Submission.ALIVE:
            return
        output = "" if status is Submission.UNKNOWN else self.jobs.output(probe).strip()
        if MARKER in output:
            self._found = json.loads(output.partition(MARKER)[2].splitlines()[0])
        else:
            last = output.rpartition("\n")[2]
            self._fault = f"the cluster's head cannot run Tiercel ({last}); install the service's version on every node"
        self._probe, self._next_probe_at = None, time.monotonic() + (_SURVEY_EVERY_S if self._found else _RETRY_AFTER_S)
        self.jobs.forget(probe)

    def is_alive(self) -> bool:
        return True

    def stop(self) -> None:
        self.jobs.close()
