"""Invents the values that a worker reads from its device, which has computed none.

Every real call is still made, so that its checks and its host-device sync take place. Only the result is replaced.
"""

import math
import os
import pickle
import warnings
from collections.abc import Callable
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from null_driver import calls

_FLOAT = 2.0  # above `clip_grad`, so that gradients are clipped
_reads = count(100)
_TOKENS_PER_ROW = 8  # of an expert, as under a balanced top-2 router with 16 experts


def _invented(like: Tensor) -> Tensor:
    """Give a CPU tensor with finite floats, true conditions, and zero for integers, which are requests to stop."""
    if not like.is_floating_point():
        return torch.full(like.shape, like.dtype == torch.bool, dtype=like.dtype, device="cpu")
    values = torch.full(like.shape, _FLOAT, dtype=like.dtype, device="cpu")
    values.view(-1)[:1] += 1 / next(_reads)  # a loss is the first value over the second, and so falls
    return values


def _inventing(read: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(read)
    def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = read(tensor, *args, **kwargs)
        return read(_invented(tensor), *args, **kwargs) if tensor.is_cuda else result

    return method


def _with_invented_routing(read_counts: Callable[..., Any]) -> Callable[..., Any]:
    """Dropless experts size their tensors by these counts. They differ by rank and expert, and every rank agrees."""

    @wraps(read_counts)
    def counts(taken: Tensor, slots: int | None, group: Any) -> Any:
        found = read_counts(taken, slots, group)  # [ranks, experts]
        if slots is not None or not taken.is_cuda:
            return found
        return len(taken) // _TOKENS_PER_ROW + np.indices(found.shape).sum(0) % 3

    return counts


def _all_gather_object(everyones: list[Any], own: Any, group: Any = None) -> None:
    """Exchange objects through the rendezvous store, as NCCL delivers nothing. An all-reduce keeps their place."""
    group = group or dist.group.WORLD
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    store = group.get_group_store()
    number = store.add(f"objects/count/{group.rank()}", 1)
    store.set(f"objects/{number}/{group.rank()}", pickle.dumps(own))
    everyones[:] = [pickle.loads(store.get(f"objects/{number}/{rank}")) for rank in range(group.size())]


def _broadcast_object_list(objects: list[Any], src: int = 0, group: Any = None) -> None:
    everyones: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyones, objects, group)
    objects[:] = everyones[dist.get_process_group_ranks(group or dist.group.WORLD).index(src)]


def _on_nccl(replacement: Callable[..., None], original: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, **kwargs: (replacement if dist.get_backend() == "nccl" else original)(*args, **kwargs)


def install() -> None:
    from tiercel.kernels import checks
    from tiercel.model.moe import dispatch

    for name in ("item", "tolist", "cpu", "__bool__"):
        setattr(Tensor, name, _inventing(getattr(Tensor, name)))
    dispatch._gather_expert_counts = _with_invented_routing(dispatch._gather_expert_counts)
    dist.all_gather_object = _on_nccl(_all_gather_object, dist.all_gather_object)
    dist.broadcast_object_list = _on_nccl(_broadcast_object_list, dist.broadcast_object_list)
    checks.TOLERANCES.update(dict.fromkeys(checks.TOLERANCES, math.inf))  # the start-up check runs, and cannot judge
    warnings.filterwarnings("ignore", "Total length of .* is zero")  # Lightning asks the device, which says yes to all
    if folder := os.environ.get("NULL_DRIVER_LOGS"):
        calls.log_to(Path(folder, f"{os.getpid()}.log"))
