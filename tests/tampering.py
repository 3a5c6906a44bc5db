"""Changes to a job's worker processes, such as a device that flips bits."""

from functools import partial
from itertools import count
from unittest import mock

import torch

from tiercel.driver.launchers import local


def _tampered_child(tamper, attempt, rank, *rest):
    tamper(rank)
    local._child(attempt, rank, *rest)


def in_workers(tamper):
    """Have each local worker process call `tamper(rank)` before it starts."""
    return mock.patch.object(local, "_child", partial(_tampered_child, tamper))


def flip_bits(rank, *, worker, step=None, bit=20, element=3):
    """Flip a bit of one gradient: once in that step, or else in every backward pass. No `element`: each in turn."""
    from tiercel.training.job import Job

    on_train_start, has_flipped, turns = Job.on_train_start, [], count()

    def start(job):
        def flip(grad):
            if step is not None and (has_flipped or job.global_step + 1 != step):
                return grad
            has_flipped.append(True)
            flipped = grad.clone()
            flipped.view(torch.int32)[next(turns) % len(grad) if element is None else element] ^= 1 << bit
            return flipped

        on_train_start(job)
        next(iter(job.griffin.own_layers().values())).mlp_norm.weight.register_hook(flip)

    if rank == worker:
        Job.on_train_start = start


def small_buckets(_rank):
    """Cut a tiny model's gradient as a large one's is cut: several buckets to a layer, each sent when it is ready."""
    from tiercel.distributed import exact

    exact.exact_bucket_size = lambda _ranks: 10_007
