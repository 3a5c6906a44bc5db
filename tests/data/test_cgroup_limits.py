"""Inside a real control group, mounted where a container has it."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

CGROUPS = Path("/sys/fs/cgroup")
ASK = "from tiercel.data.tokenizing import default_processes; print(default_processes(2**40))"
# The controller's folder, its file, and a limit that leaves room for one process; for cgroup v1 and v2.
LIMITS = {
    "cpu": [("cpu", "cpu.cfs_quota_us", "100000"), ("", "cpu.max", "100000 100000")],
    "memory": [("memory", "memory.limit_in_bytes", str(3 * 2**29)), ("", "memory.max", str(3 * 2**29))],
}


def processes(*prefix):
    return int(subprocess.check_output([*prefix, sys.executable, "-c", ASK]))


@pytest.mark.slow
@pytest.mark.parametrize("controller", LIMITS)
def test_a_containers_limit_bounds_the_tokenizer_processes(controller):
    if processes() < 2:
        pytest.skip("this machine has room for only one anyway")
    folder, file, limit = LIMITS[controller][(CGROUPS / "cgroup.controllers").exists()]
    entries = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next(path for _, controllers, path in entries if folder in controllers.split(","))
    group = CGROUPS / folder / own.lstrip("/") / f"tiercel-test-{os.getpid()}"
    with ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / file).write_text(limit)
        except OSError as error:
            pytest.skip(f"cannot make a control group here: {error}")
        mounted = f'mount --bind {group} {CGROUPS / folder} && exec "$@"'
        assert processes("unshare", "--mount", "sh", "-c", mounted, "-") == 1
