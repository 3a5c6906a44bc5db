"""`train.profile_steps`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tiercel.control.attempt import Attempt


@contextmanager
def profiled(attempt: Attempt, step: int) -> Iterator[None]:
    """Each worker writes a trace of each chosen step, in Chrome's format."""
    if step not in attempt.spec.train.profile_steps:
        yield
        return
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        yield
    file = attempt.folder.profile_file(step, dist.get_rank())
    with file.scratch() as scratch:
        profile.export_chrome_trace(str(scratch / file.name))
        file.take(scratch / file.name)
