"""GeGLU: gelu(gate) * up, and in an expert times each row's routing weight. gate, up: [..., width]. weights: [rows]."""

from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.backends import backend, uses_triton


def gelu(x: Tensor) -> Tensor:
    """Apply GeLU in its tanh approximation."""
    return torch.nn.functional.gelu(x, approximate="tanh")


def weighted(inner: Tensor, weights: Tensor | None) -> Tensor:
    """Scale each row by its routing weight, if there are any."""
    return inner if weights is None else (inner * weights[:, None]).to(inner.dtype)


def geglu_reference(gate: Tensor, up: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute GeGLU with plain torch operators."""
    return weighted(gelu(gate) * up, weights)


@torch.library.custom_op("tiercel::geglu", mutates_args=())
def _forward(gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
    return backend("geglu", up.device).forward(gate.contiguous(), up.contiguous(), weights.contiguous())


@torch.library.custom_op("tiercel::geglu_backward", mutates_args=())
def _backward(tensors: list[Tensor]) -> list[Tensor]:
    return backend("geglu", tensors[0].device).backward(*(tensor.contiguous() for tensor in tensors))


_forward.register_fake(lambda gate, *_: gate.new_empty(gate.shape))
_backward.register_fake(lambda tensors: [x.new_empty(x.shape) for x in tensors[:3]])


class _FusedGeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weights)
        return _forward(gate, up, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(_backward([*ctx.saved_tensors, grad]))


def geglu(gate: Tensor, up: Tensor, weights: Tensor | None = None) -> Tensor:
    """Compute GeGLU, on a CPU with a fused kernel.

    On a GPU torch.compile fuses the reference. On a CPU torch's tanh is slow, compiled or not.
    """
    if uses_triton(up.device):
        return geglu_reference(gate, up, weights)
    weights = up.new_ones(up.shape[:-1]).flatten() if weights is None else weights
    return _FusedGeGLU.apply(gate.flatten(0, -2), up.flatten(0, -2), weights).view(up.shape)
