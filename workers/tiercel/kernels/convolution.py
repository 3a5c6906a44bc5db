"""The recurrent block's causal, per-channel convolution, whose taps stop at the start of a document.

x: [time, batch, width]. weight: [width, taps], the last tap on the current token. positions: [time, batch].
"""

from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.backends import backend
from tiercel.kernels.matmul import at_least_fp32


def convolution_reference(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """Compute the convolution plainly, one tap at a time."""
    out = at_least_fp32(bias)
    for lag in range(weight.shape[1]):
        earlier = torch.nn.functional.pad(at_least_fp32(x), (0, 0, 0, 0, lag, 0))[: len(x)]
        out = out + (positions >= lag)[..., None] * weight[:, -1 - lag] * earlier
    return out.to(x.dtype)


@torch.library.custom_op("tiercel::convolution", mutates_args=())
def _forward(x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """Run the device's forward kernel. `taps` is [lag, width], in fp32."""
    return backend("convolution", x.device).forward(*(tensor.contiguous() for tensor in (x, taps, bias, positions)))


@torch.library.custom_op("tiercel::convolution_backward", mutates_args=())
def _backward(x: Tensor, taps: Tensor, positions: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Give the gradient of `x`, and that of the taps with the bias's as one more row."""
    return backend("convolution", x.device).backward(*(tensor.contiguous() for tensor in (x, taps, positions, grad)))


_forward.register_fake(lambda x, *_: x.new_empty(x.shape))
_backward.register_fake(lambda x, taps, *_: (x.new_empty(x.shape), taps.new_empty(len(taps) + 1, x.shape[2])))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps, positions)
        return _forward(x, taps, bias, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x, d_taps = _backward(*ctx.saved_tensors, grad)
        return d_x, d_taps[:-1], d_taps[-1], None


def convolution(x: Tensor, weight: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """Apply the causal depthwise convolution with the device's fused kernel."""
    return _Convolution.apply(x, weight.float().flip(1).T, bias.float(), positions)
