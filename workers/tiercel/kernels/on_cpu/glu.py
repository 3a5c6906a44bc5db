"""GeGLU and SwiGLU. Threads divide the rows."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from tiercel.kernels.on_cpu.common import (
    ACTIVATION_TERMS,
    Array,
    activation_and_slope,
    launch,
    parallel,
    serial,
    vector_sum,
)


@serial
def _forward_row(terms: Any, gate: Array, up: Array, weight: Any, out: Array) -> None:
    for w in range(len(out)):
        out[w] = activation_and_slope(gate[w], terms)[0] * up[w] * weight


@serial
def _backward_row(terms: Any, gate: Array, up: Array, weight: Any, grad: Array, d_gate: Array, d_up: Array) -> Any:
    d_weight = np.empty_like(grad)
    for w in range(len(grad)):
        opened, slope = activation_and_slope(gate[w], terms)
        d_gate[w], d_up[w] = grad[w] * weight * up[w] * slope, grad[w] * weight * opened
        d_weight[w] = grad[w] * opened * up[w]
    return vector_sum(d_weight)


@parallel
def _forward(terms: Any, gate: Array, up: Array, weights: Array, out: Array) -> None:
    for row in prange(len(out)):
        _forward_row(terms, gate[row], up[row], weights[row], out[row])


@parallel
def _backward(
    terms: Any, gate: Array, up: Array, weights: Array, grad: Array, d_gate: Array, d_up: Array, d_weights: Array
) -> None:
    for row in prange(len(grad)):
        d_weights[row] = _backward_row(terms, gate[row], up[row], weights[row], grad[row], d_gate[row], d_up[row])


def forward(gate: Tensor, up: Tensor, weights: Tensor, activation: str) -> Tensor:
    """Compute activation(gate) * up, times each row's weight."""
    out = torch.empty_like(up, dtype=torch.float32)
    launch(_forward, ACTIVATION_TERMS[activation], gate, up, weights, out)
    return out.to(up.dtype)


def backward(gate: Tensor, up: Tensor, weights: Tensor, grad: Tensor, activation: str) -> list[Tensor]:
    """Give the gradients of `gate`, `up` and `weights`."""
    inputs = gate, up, weights
    gradients = [torch.empty_like(x, dtype=torch.float32) for x in inputs]
    launch(_backward, ACTIVATION_TERMS[activation], *inputs, grad, *gradients)
    return [gradient.to(x.dtype) for gradient, x in zip(gradients, inputs, strict=True)]
