"""What stands in for a GPU, each part with its reason. None replaces any of Tiercel's code.

Besides these, `watch` answers the collectives and the host's reads where it counts them, the latter from `values`.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import triton
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.utilities import rank_zero_only
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore  # the import registers the back end
from torch.utils._pytree import tree_map_only

from benchmarks.meta_device.ledger import Ledger
from benchmarks.meta_device.values import tensors_in
from benchmarks.meta_device.watch import Watch
from tiercel.megatron.cpu import ADAPTED_MODULES

META = torch.device("meta")
_H100 = (9, 0)

# From the lists of CUDA operators in torch's documentation of autocast.
_AUTOCAST_TO_HALF = {"addmm", "baddbmm", "bmm", "linear", "matmul", "mm", "mv", "scaled_dot_product_attention"}
_AUTOCAST_TO_FP32 = {
    *("cumsum", "exp", "expm1", "log", "log1p", "log_softmax", "logsumexp", "norm", "pow", "prod", "reciprocal"),
    *("rsqrt", "softmax", "softplus", "sum"),
}


class MetaAccelerator(CPUAccelerator):
    """Lightning has none."""

    def setup_device(self, device: torch.device) -> None:
        pass

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [META]


def _autocast(name: str, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    if not torch.is_autocast_enabled("cpu") or "out" in kwargs or name not in _AUTOCAST_TO_HALF | _AUTOCAST_TO_FP32:
        return args, kwargs
    dtype = torch.get_autocast_dtype("cpu") if name in _AUTOCAST_TO_HALF else torch.float32

    def cast(x: Tensor) -> Tensor:
        return x.to(dtype) if x.is_meta and x.is_floating_point() and x.dtype != torch.float64 else x

    return tree_map_only(Tensor, cast, (args, kwargs))


def _through_the_host(x: Tensor, index: Any, *value: Any) -> tuple:
    """The arguments of `x[index]` or `x[index] = value`, with lists and numbers as the CPU tensors that CUDA gets."""
    indices = index if isinstance(index, tuple) else (index,)
    indices = tuple(torch.tensor(each) if isinstance(each, list) else each for each in indices)
    return x, indices, *(each if isinstance(each, Tensor) else torch.tensor(each, dtype=x.dtype) for each in value)


def _efficient_attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor) -> Tensor:
    bias = attn_mask.expand(*query.shape[:3], key.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


class _FusedNorm(torch.autograd.Function):
    """CUDA has one operator for each pass, where `meta` would run six and more. These move the same bytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, gain = ctx.saved_tensors
        return grad * x, torch.empty_like(gain)


class _CudaFunctions(TorchFunctionMode):
    """What torch decides by the device before any operator is dispatched."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name = getattr(function, "__name__", "")
        args, kwargs = _autocast(name, args, kwargs or {})  # torch has no autocast for `meta`
        if kwargs.get("device") == "cuda":  # Megatron names it
            kwargs = kwargs | {"device": META}
        if function is functional.scaled_dot_product_attention and args[0].is_meta:
            return _efficient_attention(*args, **kwargs)  # CUDA's choice given a mask; `meta` would hold all scores
        if function is torch.rms_norm and args[0].is_meta:
            return _FusedNorm.apply(args[0], args[2])
        # Python's numbers reach a GPU by a blocking copy, which for `meta` torch leaves out.
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            args = _through_the_host(*args)
        result = function(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor") and result.is_meta and not tensors_in(args[-1]):
            return function(*args, **kwargs | {"device": "cpu"}).to(META)
        return result


def _asking_the_cpu(function: Any) -> Any:
    return lambda device="cuda", *args, **kwargs: function("cpu" if device == "meta" else device, *args, **kwargs)


@contextmanager
def _fake_world(rank: int, workers: int) -> Iterator[None]:
    """Also undoes what joining a world makes Lightning and Megatron set for the whole process."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.object(rank_zero_only, "rank", rank))
        stack.enter_context(mock.patch.object(MoEAuxLossAutoScaler, "main_loss_backward_scale", None))
        for name in ADAPTED_MODULES:
            stack.enter_context(mock.patch.dict(vars(import_module(f"megatron.core.{name}"))))
        stack.enter_context(mock.patch.dict(dist.Backend.backend_capability, fake=["cpu", "meta"]))
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=workers)
        stack.callback(dist.destroy_process_group)
        stack.callback(parallel_state.destroy_model_parallel)
        yield


@contextmanager
def meta_as_gpu(rank: int, workers: int) -> Iterator[Ledger]:
    watch = Watch()

    def wait(*_: Any, **__: Any) -> None:
        watch.ledger.add_wait()

    def gather_objects(everyones: list[Any], own: Any, group: Any = None) -> None:
        everyones[:] = [own] * len(everyones)
        wait()

    replacements = [
        # Triton needs a driver to build and launch.
        (triton.JITFunction, "run", lambda kernel, *args, **options: watch.launch(kernel, *args, **options)),
        # Megatron allocates on the current device, and `grouped_linear` asks what it can do.
        (torch.cuda, "current_device", lambda: META),
        (torch.cuda, "get_device_capability", lambda _=None: _H100),
        (torch.cuda, "synchronize", wait),
        (torch.cuda, "current_stream", lambda: None),  # Megatron asks for it, and uses it only under CUDA graphs
        (torch.cuda, "is_available", lambda: False),  # a real GPU, if the machine has one, stays out of it
        # These refuse `meta`. The precision plugin switches the CPU's autocast together with CUDA's.
        (torch, "autocast", _asking_the_cpu(torch.autocast)),
        (torch, "is_autocast_enabled", _asking_the_cpu(torch.is_autocast_enabled)),
        (torch, "get_autocast_dtype", _asking_the_cpu(torch.get_autocast_dtype)),
        # Else `_CudaFunctions` would be suspended for the whole backward pass.
        (torch.autograd, "has_torch_function", lambda _: False),
        # Objects travel as tensors that the host reads, and no other rank exists to send one.
        (dist, "all_gather_object", gather_objects),
        (dist, "broadcast_object_list", wait),
    ]
    with ExitStack() as stack:
        stack.enter_context(_fake_world(rank, workers))
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        with _CudaFunctions(), watch:
            yield watch.ledger
