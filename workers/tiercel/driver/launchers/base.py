"""What the driver needs from a way to start workers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tiercel.control.attempt import Attempt
from tiercel.data.cache import Entry, Task, on_this_machine
from tiercel.errors import SpecError, problem
from tiercel.spec.job import JobSpec


class Launcher(ABC):
    can_restart = True
    host = "127.0.0.1"  # at which the workers reach the driver

    def tokenize(self, spec: JobSpec, tasks: Sequence[Task], advance: Callable[[int], None]) -> list[Entry]:
        return on_this_machine(tasks, advance)

    def has_gpus(self) -> bool:
        return count_gpus() > 0

    @abstractmethod
    def check(self, spec: JobSpec) -> None:
        """Raise InputError if the resolved spec's workers can never run here."""

    @abstractmethod
    def choose_count(self, spec: JobSpec, held: int = 0, limit: int | None = None) -> int:
        """How many workers the job should have now. It has `held` already, and a service allows it `limit`."""

    def draining_nodes(self) -> set[str]:
        return set()

    def driver_must_leave(self) -> bool:
        return False

    def why_waiting(self, attempt: Attempt) -> str | None:
        """While its workers have no place on the cluster."""
        return None

    def has_chosen_nodes(self) -> bool:
        """For the attempt under way, which would then wait for ever if one of them were lost."""
        return False

    @abstractmethod
    def run(self, attempt: Attempt, all_finished: threading.Event) -> None:
        """Have workers train the attempt, and return when they have finished it. Raise RunFailed if one failed.

        `all_finished` is set once they have, so a launcher need not wait for them to exit, and may keep them.
        """

    @property
    def kept_workers(self) -> int:
        """The number of workers that have finished an attempt, and wait for the next."""
        return 0

    def release_workers(self) -> None:  # noqa: B027 - most launchers keep none
        """End the workers that were kept, so that the next attempt gets new ones."""

    @abstractmethod
    def abort(self, reason: str | None) -> None:
        """From another thread: kill the workers, so that `run` raises. It may be called again and again."""


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def require_gpus(needed: int, available: int) -> None:
    if needed > available:
        key = "workers.count" if available else "workers.accelerator"
        message = f"the job needs {needed} GPUs and there are {available}; use fewer workers, or the cpu"
        raise SpecError([problem(key, message)])
