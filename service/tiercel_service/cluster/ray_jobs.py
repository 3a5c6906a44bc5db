"""The calls that Tiercel makes to Ray's dashboard. Each is harmless to repeat.

Ray's own client would load all of Ray into the server, has no time-outs, and lets RAY_ADDRESS override it.
"""

from enum import Enum, auto

import httpx

SAVE_GRACE_S = 600  # between asking a job to stop and killing it
_ALIVE = ("PENDING", "RUNNING")
_MOST_NODES = 10_000


class Submission(Enum):
    UNKNOWN = auto()
    ALIVE = auto()
    SUCCEEDED = auto()
    STOPPED = auto()
    FAILED = auto()


class RayJobs:
    def __init__(self, url: str, token: str | None) -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http = httpx.Client(base_url=f"{url}/api/", headers=headers, timeout=30, trust_env=False)

    def submit(self, name: str, command: str, environment: dict[str, str]) -> None:
        request = {"submission_id": name, "entrypoint": command, "runtime_env": {"env_vars": environment}}
        response = self._http.post("jobs/", json=request)
        if "already exists" not in response.text:
            response.raise_for_status()

    def status(self, name: str) -> Submission:
        response = self._http.get(f"jobs/{name}")
        if response.status_code == httpx.codes.NOT_FOUND:
            return Submission.UNKNOWN
        status = response.raise_for_status().json()["status"]
        return Submission.ALIVE if status in _ALIVE else Submission[status]

    def alive(self) -> list[str]:
        jobs = self._http.get("jobs/").raise_for_status().json()
        return [job["submission_id"] for job in jobs if job["submission_id"] and job["status"] in _ALIVE]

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
    return f"Ray answered {error.response.status_code}: {error.response.text.strip()[-300:]}"
