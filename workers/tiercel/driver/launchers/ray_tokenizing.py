"""Text is tokenized by Ray tasks over the cluster. What each has finished stays in the cache."""

from collections.abc import Callable, Sequence
from typing import Any

from tiercel.data.cache import Entry, Task, on_this_machine
from tiercel.data.tokenizing import default_processes
from tiercel.driver.launchers.ray_worker import EVERYWHERE
from tiercel.errors import InputError, WorkersLost
from tiercel.storage.retry import use_long_retries

_MOST_SUBMITTED = 512
_MOST_CPUS_PER_TASK = 16  # one process reads for all of them


def _make(task: Task, encoding: Any, cpus: float) -> Entry:
    import ray

    use_long_retries()
    if not (file := task.files[0].place).exists():
        raise InputError(f"the node {ray.util.get_node_ip_address()} cannot see {file}; put it {EVERYWHERE}")
    # A node's own copy of a file has another version.
    task = task._replace(files=[file.place.stat() for file in task.files], encoding=encoding)
    return on_this_machine([task], lambda _: None, min(max(1, int(cpus)), default_processes(task.size)))[0]


def on_the_cluster(
    tasks: Sequence[Task], advance: Callable[[int], None], cpus: Sequence[float], least_cpus: float
) -> list[Entry]:
    """`cpus` are those of each node. A few large files get several each."""
    import ray
    from ray.exceptions import RayError, RayTaskError

    smallest_node, total = min(filter(None, cpus), default=0), sum(task.size for task in tasks)
    make, encoding = ray.remote(_make), ray.put(tasks[0].encoding)
    running: dict[Any, int] = {}
    entries: dict[int, Entry] = {}

    def collect_one() -> None:
        (done,), _ = ray.wait(list(running))
        entries[number := running.pop(done)] = ray.get(done)
        advance(tasks[number].size)

    try:
        for number, task in enumerate(tasks):
            share = int(min(sum(cpus) * task.size / total, smallest_node / 2, _MOST_CPUS_PER_TASK)) or least_cpus
            options: Any = {"num_cpus": share, "scheduling_strategy": "SPREAD", "name": "tokenize"}
            running[make.options(**options).remote(task._replace(encoding=None), encoding, share)] = number  # type: ignore[arg-type]
            if len(running) == _MOST_SUBMITTED:
                collect_one()
        while running:
            collect_one()
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise WorkersLost(f"Ray could not tokenize ({str(error).strip().splitlines()[0]})") from None
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)
    return [entries[number] for number in range(len(tasks))]
