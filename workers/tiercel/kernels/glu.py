"""GeGLU and SwiGLU: activation(gate) * up, and in an expert times each row's routing weight.

gate, up: [..., width]. weights: [rows].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.backends import backend, uses_triton


def gelu(x: Tensor) -> Tensor:
    """Apply GeLU in its tanh approximation."""
    return torch.nn.functional.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": gelu, "silu": torch.nn.functional.silu}


def weighted(inner: Tensor, weights: Tensor | None) -> Tensor:
    """Scale each row by its routing weight, if there are any."""
    return inner if weights is None else (inner * weights[:, None]).to(inner.dtype)


def glu_reference(gate: Tensor, up: Tensor, weights: Tensor | None = None, activation: str = "gelu") -> Tensor:
    """Compute the gated linear unit with plain torch operators."""
    return weighted(ACTIVATIONS[activation](gate) * up, weights)


@torch.library.custom_op("tiercel::glu", mutates_args=())
def _forward(gate: Tensor, up: Tensor, weights: Tensor, activation: str) -> Tensor:
    return backend("glu", up.device).forward(gate.contiguous(), up.contiguous(), weights.contiguous(), activation)


@torch.library.custom_op("tiercel::glu_backward", mutates_args=())
def _backward(tensors: list[Tensor], activation: str) -> list[Tensor]:
    return backend("glu", tensors[0].device).backward(*(tensor.contiguous() for tensor in tensors), activation)


_forward.register_fake(lambda gate, *_: gate.new_empty(gate.shape))
_backward.register_fake(lambda tensors, _: [x.new_empty(x.shape) for x in tensors[:3]])


class _FusedGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weights: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up, weights)
        ctx.activation = activation
        return _forward(gate, up, weights, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward([*ctx.saved_tensors, grad], ctx.activation), None


def glu(gate: Tensor, up: Tensor, weights: Tensor | None = None, activation: str = "gelu") -> Tensor:
    """Compute the gated linear unit, on a CPU with a fused kernel.

    On a GPU torch.compile fuses the reference. On a CPU torch's tanh is slow, compiled or not.
    """
    if uses_triton(up.device):
        return glu_reference(gate, up, weights, activation)
    weights = up.new_ones(up.shape[:-1]).flatten() if weights is None else weights
    return _FusedGLU.apply(gate.flatten(0, -2), up.flatten(0, -2), weights, activation).view(up.shape)


# ----- With the biases of the gate and up projections


@torch.library.custom_op("tiercel::biased_glu", mutates_args=())
def _biased_forward(tensors: list[Tensor], activation: str) -> Tensor:
    return backend("glu", tensors[0].device).biased_forward(*(tensor.contiguous() for tensor in tensors), activation)


@torch.library.custom_op("tiercel::biased_glu_backward", mutates_args=())
def _biased_backward(tensors: list[Tensor], activation: str) -> list[Tensor]:
    return backend("glu", tensors[0].device).biased_backward(*(tensor.contiguous() for tensor in tensors), activation)


_biased_forward.register_fake(lambda tensors, _: tensors[0].new_empty(tensors[0].shape))


@_biased_backward.register_fake
def _biased_backward_shapes(tensors: list[Tensor], activation: str) -> list[Tensor]:
    up = tensors[1]
    return [up.new_empty(up.shape), up.new_empty(up.shape), up.new_empty(2, up.shape[1], dtype=torch.float32)]


class _BiasedGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: str, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.activation = activation
        return _biased_forward(list(inputs), activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_gate, d_up, d_biases = _biased_backward([*ctx.saved_tensors, grad], ctx.activation)
        return None, d_gate, d_up, d_biases[0], d_biases[1]


def biased_glu(gate: Tensor, up: Tensor, gate_bias: Tensor, up_bias: Tensor, activation: str) -> Tensor:
    """Add the biases and compute the gated linear unit, on a GPU in one kernel each way."""
    if not uses_triton(up.device):
        return glu(gate + gate_bias, up + up_bias, None, activation)
    return _BiasedGLU.apply(activation, gate.flatten(0, -2), up.flatten(0, -2), gate_bias, up_bias).view(up.shape)
