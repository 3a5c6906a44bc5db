"""The masked convolution. Threads divide the width."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from tiercel.kernels.on_cpu.common import Array, launch, parallel, serial, share, threads


@serial
def _forward_channels(low: int, high: int, x: Array, taps: Array, bias: Array, positions: Array, out: Array) -> None:
    for t, b in np.ndindex(positions.shape):
        for w in range(low, high):
            out[t, b, w] = bias[w]
        for lag in range(min(len(taps), t + 1, positions[t, b] + 1)):
            earlier = x[t - lag, b]
            for w in range(low, high):
                out[t, b, w] += taps[lag, w] * earlier[w]


@serial
def _backward_channels(
    low: int, high: int, x: Array, taps: Array, positions: Array, grad: Array, d_x: Array, d_taps: Array
) -> None:
    for t, b in np.ndindex(positions.shape):
        for w in range(low, high):
            d_x[t, b, w] = 0
            d_taps[len(taps), w] += grad[t, b, w]
        for lag in range(min(len(taps), t + 1, positions[t, b] + 1)):
            earlier, d_earlier = x[t - lag, b], d_x[t - lag, b]
            for w in range(low, high):
                d_earlier[w] += taps[lag, w] * grad[t, b, w]
                d_taps[lag, w] += earlier[w] * grad[t, b, w]


@parallel
def _forward(parts: int, x: Array, taps: Array, bias: Array, positions: Array, out: Array) -> None:
    for part in prange(parts):
        low, high = share(part, parts, x.shape[2])
        _forward_channels(low, high, x, taps, bias, positions, out)


@parallel
def _backward(parts: int, x: Array, taps: Array, positions: Array, grad: Array, d_x: Array, d_taps: Array) -> None:
    for part in prange(parts):
        low, high = share(part, parts, x.shape[2])
        _backward_channels(low, high, x, taps, positions, grad, d_x, d_taps[part])


def forward(x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """Convolve `x` with `taps` [lag, width], and add the bias."""
    out = torch.empty_like(x, dtype=torch.float32)
    launch(_forward, threads(), x, taps, bias, positions, out)
    return out.to(x.dtype)


def backward(x: Tensor, taps: Tensor, positions: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Give the gradient of `x`, and that of the taps with the bias's as one more row."""
    d_x = torch.empty_like(x, dtype=torch.float32)
    d_taps = taps.new_zeros(threads(), len(taps) + 1, x.shape[2])
    launch(_backward, threads(), x, taps, positions, grad, d_x, d_taps)
    return d_x.to(x.dtype), d_taps.sum(0)
