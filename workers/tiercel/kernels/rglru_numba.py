"""The RG-LRU on CPU: one compiled pass each way, vectorised over the width."""

import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from tiercel.kernels.rglru import ROOT_FLOOR

Array = NDArray[Any]
f32 = np.float32  # a bare literal would widen the arithmetic to fp64

# Of fast math only fused multiply-add: NaN and infinity must reach the gradient check.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy"}
_inline = numba.njit(inline="always", **_OPTIONS)
_kernel = numba.njit(cache=True, nogil=True, **_OPTIONS)


@intrinsic
def _float_from_bits(_context: Any, _bits: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], ir.FloatType())

    return numba.float32(numba.int32), generate


@_inline
def _exp_and_expm1(x: Any) -> tuple[Any, Any]:
    """Both to a few ulp. A call into libm would keep the loops from vectorising."""
    x = f32(-87) if x < f32(-87) else x
    x = f32(87) if x > f32(87) else x
    k = np.floor(x * f32(1 / math.log(2)) + f32(0.5))
    r = x - k * f32(0.693359375) - k * f32(math.log(2) - 0.693359375)  # ln 2 in two parts; |r| <= 0.35
    tail = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * tail))
    power = _float_from_bits(np.int32((np.int32(k if k == k else f32(0)) + 127) << 23))
    return power + power * series, (power - f32(1)) + power * series


@_inline
def _sigmoid(x: Any) -> Any:
    return f32(1) / (f32(1) + _exp_and_expm1(-x)[0])


@_inline
def _decay_and_root(log_decay: Any) -> tuple[Any, Any]:
    """a and sqrt(1 - a^2), the latter without cancellation as a nears 1."""
    decay, less_one = _exp_and_expm1(log_decay)
    return decay, np.sqrt(-less_one * (less_one + f32(2)))


@_kernel
def _forward(x: Array, recurrence_gate: Array, input_gate: Array, rate: Array, opens: Array, h: Array) -> None:
    time, batch, width = x.shape
    state = np.zeros((batch, width), f32)
    for t in range(time):
        for b in range(batch):
            opening = opens[t, b]
            for w in range(width):
                decay, root = _decay_and_root(rate[w] * _sigmoid(recurrence_gate[t, b, w]))
                gated = _sigmoid(input_gate[t, b, w]) * x[t, b, w]
                state[b, w] = h[t, b, w] = gated if opening else decay * state[b, w] + root * gated


@_kernel
def _backward(
    x: Array,
    recurrence_gate: Array,
    input_gate: Array,
    rate: Array,
    opens: Array,
    h: Array,
    d_h: Array,
    d_inputs: Array,  # [3, time, batch, width]: for x and the two gates
    d_rate: Array,  # [batch, width], zeroed
) -> None:
    time, batch, width = x.shape
    carried = np.zeros((batch, width), f32)
    no_state = np.zeros(width, f32)
    for t in range(time - 1, -1, -1):
        for b in range(batch):
            going_on = f32(0) if opens[t, b] else f32(1)
            previous = h[t - 1, b] if t else no_state
            for w in range(width):
                r, i = _sigmoid(recurrence_gate[t, b, w]), _sigmoid(input_gate[t, b, w])
                decay, root = _decay_and_root(rate[w] * r)
                gated = i * x[t, b, w]
                d_state = d_h[t, b, w] + carried[b, w]
                d_gated = d_state * (going_on * root + (f32(1) - going_on))
                slope = decay / (f32(ROOT_FLOOR) if root < f32(ROOT_FLOOR) else root)
                carried[b, w] = d_previous = going_on * decay * d_state
                d_log_decay = d_previous * (previous[w] - gated * slope)
                d_inputs[0, t, b, w] = d_gated * i
                d_inputs[1, t, b, w] = d_log_decay * rate[w] * r * (f32(1) - r)
                d_inputs[2, t, b, w] = d_gated * gated * (f32(1) - i)
                d_rate[b, w] += d_log_decay * r


def _arrays(*tensors: Tensor) -> list[Array]:
    return [(tensor.float() if tensor.is_floating_point() else tensor).detach().numpy() for tensor in tensors]


def forward(x: Tensor, recurrence_gate: Tensor, input_gate: Tensor, rate: Tensor, opens: Tensor) -> Tensor:
    h = torch.empty_like(x, dtype=torch.float32)
    _forward(*_arrays(x, recurrence_gate, input_gate, rate, opens, h))
    return h.to(x.dtype)


def backward(
    x: Tensor,
    recurrence_gate: Tensor,
    input_gate: Tensor,
    rate: Tensor,
    opens: Tensor,
    h: Tensor,
    d_h: Tensor,
) -> tuple[Tensor, ...]:
    d_inputs = x.new_empty((3, *x.shape), dtype=torch.float32)
    d_rate = x.new_zeros(x.shape[1:], dtype=torch.float32)
    _backward(*_arrays(x, recurrence_gate, input_gate, rate, opens, h, d_h, d_inputs, d_rate))
    return *d_inputs.to(x.dtype), d_rate.sum(0)
