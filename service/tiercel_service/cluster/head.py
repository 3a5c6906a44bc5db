"""The embedded Ray's own process. It reports its address on standard output, and lives until its standard
input closes, which happens however the service ends, or until a part of Ray dies."""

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

_LOGS_STAY_S = 3600  # what a job has printed is in its run folder too


def _let_jobs_save(jobs: RayJobs) -> None:
    """Only a service that was killed leaves any running."""
    deadline = time.monotonic() + SAVE_GRACE_S
    with suppress(httpx.HTTPError):
        while any((found := jobs.submissions()).values()) and time.monotonic() < deadline:
            for name in filter(found.get, found):
                jobs.stop(name)
            time.sleep(0.5)


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)  # whatever Ray prints goes to the log
        with private_ray(log_to_driver=False) as ray:
            print(json.dumps(ray._asdict()), file=report, flush=True)
            tidied_at = time.monotonic()
            while not select.select([sys.stdin], [], [], 0.5)[0]:
                if dead := dead_parts():
                    print(f"lost its {', '.join(dead)}", file=sys.stderr, flush=True)
                    os._exit(1)  # shutting down would wait for the dead part; the janitor ends the rest
                if time.monotonic() - tidied_at > _LOGS_STAY_S:
                    remove_closed_logs(Path(ray.logs), _LOGS_STAY_S)
                    tidied_at = time.monotonic()
            _let_jobs_save(RayJobs(ray.jobs_url, ray.token))
