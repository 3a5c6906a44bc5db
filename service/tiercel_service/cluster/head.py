"""The process that hosts the embedded Ray.

It reports Ray's address on standard output. It lives until its standard input closes, which happens however the
service ends, or until one of Ray's processes dies.
"""

import json
import os
import select
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from tiercel.adapters.ray_core import dead_parts
from tiercel.ray_cluster.embedded import private_ray, remove_closed_logs
from tiercel_service.cluster.ray_jobs import SAVE_GRACE_S, RayJobs

_LOG_RETENTION_S = 3600  # what a job has printed is in its run folder too


def _let_jobs_save(jobs: RayJobs) -> None:
    """Stop the jobs that still run, and wait for them to save. Only a service that was killed leaves any."""
    deadline = time.monotonic() + SAVE_GRACE_S
    with suppress(httpx.HTTPError):
        while True:
            running = [name for name, is_alive in jobs.submissions().items() if is_alive]
            if not running or time.monotonic() >= deadline:
                return
            for name in running:
                jobs.stop(name)
            time.sleep(0.5)


def _stdin_has_closed(timeout_s: float) -> bool:
    """Wait for standard input to become readable. The service writes nothing to it, so that means its end."""
    readable, _, _ = select.select([sys.stdin], [], [], timeout_s)
    return bool(readable)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)  # whatever Ray prints goes to the log
        with private_ray(log_to_driver=False) as ray:
            print(json.dumps(ray._asdict()), file=report, flush=True)
            cleaned_at = time.monotonic()
            while not _stdin_has_closed(timeout_s=0.5):
                if dead := dead_parts():
                    print(f"lost its {', '.join(dead)}", file=sys.stderr, flush=True)
                    os._exit(1)  # shutting down would wait for the dead process; the janitor ends the rest
                if time.monotonic() - cleaned_at > _LOG_RETENTION_S:
                    remove_closed_logs(Path(ray.logs), _LOG_RETENTION_S)
                    cleaned_at = time.monotonic()
            _let_jobs_save(RayJobs(ray.jobs_url, ray.token))
