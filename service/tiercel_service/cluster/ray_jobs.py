"""The calls that Tiercel makes to Ray's Jobs API. Each is harmless to repeat.

Ray's own client would load all of Ray into the server, has no time-outs, and lets RAY_ADDRESS override it.
"""

from enum import Enum, auto

import httpx

SAVE_GRACE_S = 600  # between asking a job to stop and killing it
_ALIVE = ("PENDING", "RUNNING")


class Submission(Enum):
    UNKNOWN = auto()
    ALIVE = auto()
    SUCCEEDED = auto()
    STOPPED = auto()
    FAILED = auto()


class RayJobs:
    def __init__(self, url: str, token: str) -> None:
        headers = {"Authorization": f"Bearer {token}"}
        self._http = httpx.Client(base_url=f"{url}/api/jobs/", headers=headers, timeout=30, trust_env=False)

    def submit(self, name: str, command: str, environment: dict[str, str]) -> None:
        request = {"submission_id": name, "entrypoint": command, "runtime_env": {"env_vars": environment}}
        response = self._http.post("", json=request)
        if not (response.is_success or "already exists" in response.text):
            raise RuntimeError(f"Ray refused {name} with {response.status_code}: {response.text[-500:]}")

    def status(self, name: str) -> Submission:
        response = self._http.get(name)
        if response.status_code == httpx.codes.NOT_FOUND:
            return Submission.UNKNOWN
        status = response.raise_for_status().json()["status"]
        return Submission.ALIVE if status in _ALIVE else Submission[status]

    def alive(self) -> list[str]:
        jobs = self._http.get("").raise_for_status().json()
        return [job["submission_id"] for job in jobs if job["submission_id"] and job["status"] in _ALIVE]

    def stop(self, name: str) -> None:
        """Sends the driver SIGTERM, and SIGKILL after RAY_JOB_STOP_WAIT_TIME_S."""
        self._http.post(f"{name}/stop").raise_for_status()

    def close(self) -> None:
        self._http.close()
