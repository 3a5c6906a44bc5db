"""The CPUs and memory that this process may use. A container's cgroup limits allow less than the machine shows."""

from pathlib import Path

import psutil

_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))  # v2, v1


def usable_cpus() -> int:
    """Count the CPUs that this process may use, within its affinity and its cgroup's quota."""
    from joblib import cpu_count

    return cpu_count()


def usable_memory() -> int:
    """Give the bytes of memory that this process may use: the machine's, or its cgroup's limit if that is lower."""
    limits = [file.read_text().strip() for file in _MEMORY_LIMITS if file.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])
