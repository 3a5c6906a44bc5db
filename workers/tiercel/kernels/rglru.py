"""The real-gated linear recurrent unit (RG-LRU) of Griffin, section 2.4.

    log a_t = rate * sigmoid(recurrence_gate_t)        rate = -8 softplus(Lambda)
    h_t = a_t h_(t-1) + sqrt(1 - a_t^2) sigmoid(input_gate_t) x_t

Where a document opens, h_t = sigmoid(input_gate_t) x_t. The decay and the state are fp32 in every mode:
bf16 would round any a_t above 0.998 to 1.

x and both gates (before their sigmoids): [time, batch, width]. rate: [width]. opens: [time, batch], bool.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.products import at_least_fp32

# The derivative of sqrt(q) is capped at 1 / (2 * this) = 1000; it is unbounded as a_t nears 1.
ROOT_FLOOR = 5e-4


def decay_rate(recurrent_param: Tensor) -> Tensor:
    return -8 * torch.nn.functional.softplus(at_least_fp32(recurrent_param))


class _BoundedSqrt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        root = value.sqrt()
        ctx.save_for_backward(root)
        return root

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad / (2 * ctx.saved_tensors[0].clamp(min=ROOT_FLOOR))


def rglru_reference(x: Tensor, recurrence_gate: Tensor, input_gate: Tensor, rate: Tensor, opens: Tensor) -> Tensor:
    log_decay = rate * at_least_fp32(recurrence_gate).sigmoid()
    decay = torch.where(opens[..., None], 0, log_decay.exp())
    scale = torch.where(opens[..., None], 1, _BoundedSqrt.apply(-torch.expm1(2 * log_decay)))
    inputs = scale * at_least_fp32(input_gate).sigmoid() * x
    states = [torch.zeros_like(inputs[0])]
    for decay_t, input_t in zip(decay, inputs, strict=True):
        states.append(decay_t * states[-1] + input_t)
    return torch.stack(states[1:]).to(x.dtype)


class _FusedRGLRU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: ModuleType, *inputs: Tensor) -> Tensor:
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        states = backend.forward(*inputs)
        ctx.backend = backend
        ctx.save_for_backward(*inputs, states)
        return states

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.backend.backward(*ctx.saved_tensors, grad.contiguous()), None


def backend_for(device: torch.device) -> str:
    return "triton" if device.type == "cuda" else "numba"


def rglru(
    x: Tensor,
    recurrence_gate: Tensor,
    input_gate: Tensor,
    rate: Tensor,
    opens: Tensor,
    *,
    backend: str | None = None,
) -> Tensor:
    # Imported on first use: a GPU worker never needs Numba, and a CPU build of torch has no Triton.
    module = import_module(f"tiercel.kernels.rglru_{backend or backend_for(x.device)}")
    return _FusedRGLRU.apply(module, x, recurrence_gate, input_gate, rate, opens)
