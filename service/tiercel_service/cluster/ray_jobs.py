"""The calls that Tiercel makes to Ray's dashboard. Each is harmless to repeat.

Ray's own client would load all of Ray into the server, has no time-outs, and lets RAY_ADDRESS override it.
"""

import shlex
import sys
from enum import Enum, auto
from typing import NamedTuple

import httpx

from tiercel.ray_cluster.monitor import OWNER

SAVE_GRACE_S = 600  # between asking a job to stop and killing it
_ALIVE = ("PENDING", "RUNNING")
_MOST_NODES = 10_000
_MOST_QUOTED = 400  # characters


class Phase(Enum):
    UNKNOWN = auto()
    ALIVE = auto()
    SUCCEEDED = auto()
    STOPPED = auto()
    FAILED = auto()


class Submission(NamedTuple):
    phase: Phase
    message: str = ""
    has_driver: bool = False  # or has had one
    ray_error: str | None = None  # where it was Ray that failed, and not the command
    exit_code: int | None = None


def python_command(*arguments: object) -> str:
    """With this Python where the cluster has it, and else with the one on the cluster's PATH."""
    choice = f'python={shlex.quote(sys.executable)}; [ -x "$python" ] || python=python'
    return f'{choice}; exec "$python" -P {shlex.join(map(str, arguments))}'


def last_line(text: str) -> str:
    """Of a log or a traceback, fit for a job's reason."""
    return text.replace("\0", "").strip().rpartition("\n")[2][-_MOST_QUOTED:]


def _gist(message: str) -> str:
    """Ray's messages begin with what failed, and end with why."""
    first, _, rest = message.strip().partition("\n")
    return f"{first[:_MOST_QUOTED]} {last_line(rest)}".strip()


class RayJobs:
    """`owner` marks the jobs that it submits, so that their use of the cluster can be told from other people's."""

    def __init__(self, url: str, token: str | None, owner: str = "") -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=f"{url}/api/", headers=headers, timeout=30, trust_env=False)
        self.owner = owner

    def submit(self, name: str, command: str, environment: dict[str, str], **metadata: str) -> None:
        request = {"submission_id": name, "entrypoint": command, "runtime_env": {"env_vars": environment}}
        response = self._http.post("jobs/", json={**request, "metadata": {OWNER: self.owner, **metadata}})
        if "already exists" not in response.text:
            response.raise_for_status()

    def status(self, name: str) -> Submission:
        response = self._http.get(f"jobs/{name}")
        if response.status_code == httpx.codes.NOT_FOUND:
            return Submission(Phase.UNKNOWN)
        job = response.raise_for_status().json()
        phase, message = Phase.ALIVE if job["status"] in _ALIVE else Phase[job["status"]], job["message"] or ""
        is_rays = phase is Phase.FAILED and job["error_type"] != "JOB_ENTRYPOINT_COMMAND_ERROR"
        ray_error = f"{job['error_type']}: {_gist(message)}" if is_rays else None
        return Submission(phase, message, bool(job["driver_agent_http_address"]), ray_error, job["driver_exit_code"])

    def submissions(self) -> dict[str, bool]:
        """Everyone's, and whether each is alive."""
        jobs = self._http.get("jobs/").raise_for_status().json()
        return {job["submission_id"]: job["status"] in _ALIVE for job in jobs if job["submission_id"]}

    def output(self, name: str) -> str:
        return self._http.get(f"jobs/{name}/logs").raise_for_status().json()["logs"]

    def stop(self, name: str) -> None:
        """Sends the driver SIGTERM, and SIGKILL after RAY_JOB_STOP_WAIT_TIME_S."""
        self._http.post(f"jobs/{name}/stop").raise_for_status()

    def forget(self, name: str) -> None:
        self._http.delete(f"jobs/{name}")

    def nodes(self) -> list[dict[str, float]]:
        """The resources of each living node, in a steady order."""
        nodes = (
            self._http.get("v0/nodes", params={"limit": _MOST_NODES})
            .raise_for_status()
            .json()["data"]["result"]["result"]
        )
        return [
            node["resources_total"] for node in sorted(nodes, key=lambda n: n["node_id"]) if node["state"] == "ALIVE"
        ]

    def close(self) -> None:
        self._http.close()


def describe_error(error: httpx.HTTPError) -> str:
    if not isinstance(error, httpx.HTTPStatusError):
        return f"Ray does not answer ({error})"
    if error.response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
        return "Ray refuses the service's token; set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's"
    return f"Ray answered {error.response.status_code}: {last_line(error.response.text)}"
