"""The adapter that lets megatron-core, which assumes CUDA, run on CPUs over gloo.

Only Megatron's own modules see the change: their global name `torch` is replaced by a view in which CUDA
means the CPU. Patching torch itself would break `torch.jit.script` for the whole process.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

ADAPTED_MODULES = (
    "distributed.param_and_grad_buffer",
    "optimizer.optimizer",
    "pipeline_parallel.p2p_communication",
    "pipeline_parallel.schedules",
    "tensor_parallel.mappings",
)


def _view(module: ModuleType, **replaced: Any) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(replaced, __getattr__=lambda name: getattr(module, name))
    return view


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if device == "cuda" else device, **kwargs)

    return create


def _uneven_all_gather(outputs: list[torch.Tensor], own: torch.Tensor, group: dist.ProcessGroup) -> None:
    """Sliced experts gather a different number of tokens from each rank, which gloo cannot."""
    outputs[group.rank()].copy_(own)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _uneven_reduce_scatter(output: torch.Tensor, inputs: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    output.copy_(total.split([len(part) for part in inputs])[group.rank()])


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's buffers are reduced and gathered in place. For a lone rank gloo would still copy them twice."""
    return lambda *tensors, group, **options: collective(*tensors, group=group, **options) if group.size() > 1 else None


_TORCH_ON_CPU = _view(
    torch,
    cuda=_view(
        torch.cuda, current_device=lambda: torch.device("cpu"), synchronize=lambda: None, current_stream=lambda: None
    ),
    distributed=_view(dist, all_gather=_uneven_all_gather, reduce_scatter=_uneven_reduce_scatter),
    tensor=_on_cpu(torch.tensor),
    zeros=_on_cpu(torch.zeros),
)


def direct_megatron_to(device: torch.device) -> None:
    for name in ADAPTED_MODULES:
        vars(import_module(f"megatron.core.{name}"))["torch"] = _TORCH_ON_CPU if device.type == "cpu" else torch
    wrap = _unless_alone if device.type == "cpu" else lambda collective: collective
    vars(import_module("megatron.core.distributed.param_and_grad_buffer")).update(
        dist_all_gather_func=wrap(dist.all_gather_into_tensor),
        dist_reduce_scatter_func=wrap(dist.reduce_scatter_tensor),
    )


@contextmanager
def cuda_type_names() -> Iterator[None]:
    """Megatron's optimizers sort parameters by `Tensor.type()`, and know only CUDA's names for the types."""

    def cuda_name(parameter: torch.Tensor) -> str:
        return "torch.cuda." + torch.Tensor.type(parameter).rpartition(".")[2]

    torch.nn.Parameter.type = cuda_name  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        del torch.nn.Parameter.type
