"""The embedded Ray's own process. It reports its address on standard output, and lives until its standard
input closes, which happens however the service ends."""

import json
import os
import sys

from tiercel.launch.private_ray import private_ray

if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)  # whatever Ray prints goes to the log
        with private_ray(log_to_driver=False) as ray:
            print(json.dumps(ray._asdict()), file=report, flush=True)
            sys.stdin.read()
