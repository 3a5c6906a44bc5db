"""The gated delta rule through flash-linear-attention's chunked kernels, which take the batch first."""

import torch
from torch import Tensor

from tiercel.adapters.fla import gated_delta_kernels
from tiercel.kinds.gated_delta import CHUNK


def _swapped(x: Tensor) -> Tensor:
    return x.transpose(0, 1).contiguous()


def forward(*inputs: Tensor) -> list[Tensor]:
    """Give the output, the log decay since each chunk's start, and each chunk's triangular inverse."""
    run, _ = gated_delta_kernels()
    with torch.cuda.device_of(inputs[0]):
        log_decay, output, inverse, *_ = run(*map(_swapped, inputs), 1.0, None, False, chunk_size=CHUNK)
    return [_swapped(output), log_decay, inverse]


def kept_like(v: Tensor) -> list[Tensor]:
    """Allocate what `forward` gives besides its output, for torch.compile."""
    time, batch, heads, _ = v.shape
    return [v.new_empty(batch, time, heads, dtype=torch.float32), v.new_empty(batch, time, heads, CHUNK)]


def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, log_decay: Tensor, inverse: Tensor, grad: Tensor
) -> list[Tensor]:
    """Give the gradients of the five inputs."""
    _, run = gated_delta_kernels()
    with torch.cuda.device_of(v):
        inputs = *map(_swapped, (q, k, v)), log_decay, _swapped(beta), inverse
        d_q, d_k, d_v, d_beta, d_g, *_ = run(*inputs, 1.0, None, _swapped(grad), None, chunk_size=CHUNK)
    gradients = zip((d_q, d_k, d_v, d_g, d_beta), (q, k, v, g, beta), strict=True)
    return [x.new_empty(x.shape).copy_(gradient.transpose(0, 1)) for gradient, x in gradients]
