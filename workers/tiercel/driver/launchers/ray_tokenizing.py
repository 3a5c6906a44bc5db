"""Tokenizes text with Ray tasks across the cluster. What each has finished stays in the token cache."""

from collections.abc import Callable, Sequence
from typing import Any

from tiercel.data.cache import Entry, Task, on_this_machine
from tiercel.data.tokenizing import default_processes
from tiercel.driver.launchers.ray_worker import EVERYWHERE
from tiercel.errors import InputError, WorkersLost
from tiercel.storage.retry import use_long_retries

_MOST_SUBMITTED = 512
_MOST_CPUS_PER_TASK = 16  # one process reads for all of them


def _run_task(task: Task, encoding: Any, cpus: float) -> Entry:
    import ray

    use_long_retries()
    first_file = task.files[0].place
    if not first_file.exists():
        raise InputError(f"the node {ray.util.get_node_ip_address()} cannot see {first_file}; put it {EVERYWHERE}")
    # A node's own copy of a file has another version.
    task = task._replace(files=[file.place.stat() for file in task.files], encoding=encoding)
    processes = min(max(1, int(cpus)), default_processes(task.size))
    return on_this_machine([task], lambda _: None, processes)[0]


def tokenize_on_cluster(
    tasks: Sequence[Task], advance: Callable[[int], None], cpus: Sequence[float], least_cpus: float
) -> list[Entry]:
    """Run each tokenization task as a Ray task. `cpus` are those of each node.

    A task gets CPUs in proportion to its size, so a few large files get several each.
    """
    import ray
    from ray.exceptions import RayError, RayTaskError

    smallest_node = min(filter(None, cpus), default=0)
    total = sum(task.size for task in tasks)
    remote_task = ray.remote(_run_task)
    encoding = ray.put(tasks[0].encoding)
    running: dict[Any, int] = {}
    entries: dict[int, Entry] = {}

    def collect_one() -> None:
        (done,), _ = ray.wait(list(running))
        entry = ray.get(done)
        number = running.pop(done)
        entries[number] = entry
        advance(tasks[number].size)

    try:
        for number, task in enumerate(tasks):
            share = int(min(sum(cpus) * task.size / total, smallest_node / 2, _MOST_CPUS_PER_TASK)) or least_cpus
            options: Any = {"num_cpus": share, "scheduling_strategy": "SPREAD", "name": "tokenize"}
            result = remote_task.options(**options).remote(task._replace(encoding=None), encoding, share)  # type: ignore[arg-type]
            running[result] = number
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
