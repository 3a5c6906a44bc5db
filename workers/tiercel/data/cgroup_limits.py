"""What this process may use of its machine. In a container that is less than it sees, since limits are quotas."""

from pathlib import Path

import psutil

_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # v2, v1


def usable_cpus() -> int:
    from joblib import cpu_count

    return cpu_count()


def usable_memory() -> int:
    """In bytes."""
    limits = [file.read_text().strip() for file in _MEMORY_LIMITS if file.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])
