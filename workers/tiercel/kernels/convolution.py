"""The recurrent block's causal, per-channel convolution, whose taps stop at the start of a document.

x: [time, batch, width]. weight: [width, taps], the last tap on the current token. positions: [time, batch].
"""

from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.products import at_least_fp32


def convolution_reference(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    out = at_least_fp32(bias)
    for lag in range(weight.shape[1]):
        earlier = torch.nn.functional.pad(at_least_fp32(x), (0, 0, 0, 0, lag, 0))[: len(x)]
        out = out + (positions >= lag)[..., None] * weight[:, -1 - lag] * earlier
    return out.to(x.dtype)


class _Convolution(torch.autograd.Function):
    """Accumulates in place and saves only its input, where autograd would keep a copy per tap."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, positions)
        taps = at_least_fp32(weight).flip(1).T.contiguous()  # [lag, width]
        out = torch.addcmul(bias, x, taps[0])
        for lag in range(1, min(len(taps), len(x))):
            out[lag:].addcmul_(x[:-lag] * (positions[lag:, :, None] >= lag).to(x.dtype), taps[lag])
        return out.to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, positions = ctx.saved_tensors
        taps, grad = at_least_fp32(weight).flip(1).T.contiguous(), at_least_fp32(grad)
        d_x, d_taps = grad * taps[0], torch.zeros_like(taps)
        d_taps[0] = (grad * x).sum((0, 1))
        for lag in range(1, min(len(taps), len(x))):
            reaching = grad[lag:] * (positions[lag:, :, None] >= lag).to(grad.dtype)
            d_x[:-lag].addcmul_(reaching, taps[lag])
            d_taps[lag] = reaching.mul_(x[:-lag]).sum((0, 1))
        return d_x, d_taps.T.flip(1), grad.sum((0, 1)), None


def convolution(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    return _Convolution.apply(x, weight, bias, positions)
