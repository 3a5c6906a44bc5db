"""GeGLU. Threads divide the rows."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from tiercel.kernels.on_cpu.common import Array, gelu_and_slope, launch, parallel, serial, vector_sum


@serial
def _forward_row(gate: Array, up: Array, weight: Any, out: Array) -> None:
    for w in range(len(out)):
        out[w] = gelu_and_slope(gate[w])[0] * up[w] * weight


@serial
def _backward_row(gate: Array, up: Array, weight: Any, grad: Array, d_gate: Array, d_up: Array) -> Any:
    terms = np.empty_like(grad)
    for w in range(len(grad)):
        gelu, slope = gelu_and_slope(gate[w])
        d_gate[w], d_up[w], terms[w] = grad[w] * weight * up[w] * slope, grad[w] * weight * gelu, grad[w] * gelu * up[w]
    return vector_sum(terms)


@parallel
def _forward(gate: Array, up: Array, weights: Array, out: Array) -> None:
    for row in prange(len(out)):
        _forward_row(gate[row], up[row], weights[row], out[row])


@parallel
def _backward(
    gate: Array, up: Array, weights: Array, grad: Array, d_gate: Array, d_up: Array, d_weights: Array
) -> None:
    for row in prange(len(grad)):
        d_weights[row] = _backward_row(gate[row], up[row], weights[row], grad[row], d_gate[row], d_up[row])


def forward(gate: Tensor, up: Tensor, weights: Tensor) -> Tensor:
    """Compute gelu(gate) * up, times each row's weight."""
    out = torch.empty_like(up, dtype=torch.float32)
    launch(_forward, gate, up, weights, out)
    return out.to(up.dtype)


def backward(gate: Tensor, up: Tensor, weights: Tensor, grad: Tensor) -> list[Tensor]:
    """Give the gradients of `gate`, `up` and `weights`."""
    inputs = gate, up, weights
    gradients = [torch.empty_like(x, dtype=torch.float32) for x in inputs]
    launch(_backward, *inputs, grad, *gradients)
    return [gradient.to(x.dtype) for gradient, x in zip(gradients, inputs, strict=True)]
