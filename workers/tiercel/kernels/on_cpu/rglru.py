"""The RG-LRU with its gates: one pass each way. Threads divide the width."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from tiercel.kernels.on_cpu.common import (
    Array,
    exp_and_expm1,
    f32,
    gelu_and_slope,
    inline,
    launch,
    parallel,
    serial,
    share,
    sigmoid,
    threads,
)
from tiercel.kernels.rglru import ROOT_FLOOR


def saved_states(time: int) -> int:
    """Count the states kept for the backward pass: one for each step, and the initial one."""
    return time + 1


def chunk_count(_: Tensor) -> int:
    """Count the chunks that the sequence is scanned in. A CPU does not cut it."""
    return 1


@inline
def _decay_and_root(log_decay: Any) -> tuple[Any, Any]:
    """Compute a and sqrt(1 - a^2), the latter without cancellation as a nears 1."""
    decay, less_one = exp_and_expm1(log_decay)
    return decay, np.sqrt(-less_one * (less_one + f32(2)))


@inline
def _times(gain: Any, decay: Any) -> Any:
    """Multiply, flushing to zero short of the denormal numbers, which are slow to multiply."""
    return f32(0) if gain < f32(1e-12) else gain * decay


@serial
def _forward_channels(
    low: int, high: int, x: Array, recurrence_gate: Array, input_gate: Array, output_gate: Array, rate: Array,
    opens: Array, h: Array, out: Array,
) -> None:  # fmt: skip
    time, batch, _ = x.shape
    state = h[0].copy()
    for t in range(time):
        for b in range(batch):
            opening = opens[t, b]
            for w in range(low, high):
                decay, root = _decay_and_root(rate[w] * sigmoid(recurrence_gate[t, b, w]))
                gated = sigmoid(input_gate[t, b, w]) * x[t, b, w]
                state[b, w] = h[t + 1, b, w] = gated if opening else decay * state[b, w] + root * gated
            for w in range(low, high):
                out[t, b, w] = state[b, w] * gelu_and_slope(output_gate[t, b, w])[0]


@serial
def _backward_channels(
    low: int, high: int, x: Array, recurrence_gate: Array, input_gate: Array, output_gate: Array, rate: Array,
    opens: Array, h: Array, d_out: Array, d_last: Array, d_x: Array, d_recurrence_gate: Array, d_input_gate: Array,
    d_output_gate: Array, d_rate: Array,
) -> None:  # fmt: skip
    time, batch, width = x.shape
    d_state, d_rates = d_last.copy(), np.zeros((batch, width), f32)
    for t in range(time - 1, -1, -1):
        for b in range(batch):
            for w in range(low, high):
                gelu, slope = gelu_and_slope(output_gate[t, b, w])
                d_state[b, w] += d_out[t, b, w] * gelu
                d_output_gate[t, b, w] = d_out[t, b, w] * h[t + 1, b, w] * slope
            going_on = f32(0) if opens[t, b] else f32(1)
            previous = h[t, b]
            for w in range(low, high):
                r, i = sigmoid(recurrence_gate[t, b, w]), sigmoid(input_gate[t, b, w])
                decay, root = _decay_and_root(rate[w] * r)
                gated = i * x[t, b, w]
                d_gated = d_state[b, w] * (going_on * root + (f32(1) - going_on))
                slope = decay / (f32(ROOT_FLOOR) if root < f32(ROOT_FLOOR) else root)
                d_state[b, w] = d_previous = going_on * decay * d_state[b, w]
                d_log_decay = d_previous * (previous[w] - gated * slope)
                d_x[t, b, w] = d_gated * i
                d_recurrence_gate[t, b, w] = d_log_decay * rate[w] * r * (f32(1) - r)
                d_input_gate[t, b, w] = d_gated * gated * (f32(1) - i)
                d_rates[b, w] += d_log_decay * r
    for b in range(batch):
        for w in range(low, high):
            d_rate[w] += d_rates[b, w]


@parallel
def _forward(
    parts: int, x: Array, r: Array, i: Array, y: Array, rate: Array, opens: Array, h: Array, out: Array
) -> None:
    for part in prange(parts):
        low, high = share(part, parts, len(rate))
        _forward_channels(low, high, x, r, i, y, rate, opens, h, out)


@parallel
def _backward(
    parts: int, x: Array, r: Array, i: Array, y: Array, rate: Array, opens: Array, h: Array, d_out: Array,
    d_last: Array, d_x: Array, d_r: Array, d_i: Array, d_y: Array, d_rate: Array,
) -> None:  # fmt: skip
    for part in prange(parts):
        low, high = share(part, parts, len(rate))
        _backward_channels(low, high, x, r, i, y, rate, opens, h, d_out, d_last, d_x, d_r, d_i, d_y, d_rate)


@parallel
def _summarise(parts: int, x: Array, r: Array, i: Array, rate: Array, opens: Array, gain: Array, offset: Array) -> None:
    for part in prange(parts):
        low, high = share(part, parts, len(rate))
        for t in range(len(x)):
            for b in range(x.shape[1]):
                going_on = f32(0) if opens[t, b] else f32(1)
                for w in range(low, high):
                    decay, root = _decay_and_root(rate[w] * sigmoid(r[t, b, w]))
                    gated = sigmoid(i[t, b, w]) * x[t, b, w] * (going_on * root + (f32(1) - going_on))
                    gain[b, w] = _times(gain[b, w], going_on * decay)
                    offset[b, w] = going_on * decay * offset[b, w] + gated


@parallel
def _summarise_gradient(
    parts: int, r: Array, y: Array, rate: Array, opens: Array, d_out: Array, gain: Array, offset: Array
) -> None:
    for part in prange(parts):
        low, high = share(part, parts, len(rate))
        for t in range(len(r) - 1, -1, -1):
            for b in range(r.shape[1]):
                going_on = f32(0) if opens[t, b] else f32(1)
                for w in range(low, high):
                    decay = going_on * exp_and_expm1(rate[w] * sigmoid(r[t, b, w]))[0]
                    gain[b, w] = _times(gain[b, w], decay)
                    offset[b, w] = decay * (offset[b, w] + d_out[t, b, w] * gelu_and_slope(y[t, b, w])[0])


def _summary(kernel: Any, *tensors: Tensor) -> Tensor:
    summary = tensors[0].new_zeros(1, 2, *tensors[0].shape[1:], dtype=torch.float32)
    gain, offset = summary[0]
    launch(kernel, threads(), *tensors, gain.fill_(1), offset)
    return summary


def summaries(x: Tensor, r: Tensor, i: Tensor, _y: Tensor, rate: Tensor, opens: Tensor) -> Tensor:
    """Summarise what the sequence does to a state that enters it. `r`, `i` and `y` are the three gates."""
    return _summary(_summarise, x, r, i, rate, opens)


def gradient_summaries(
    _x: Tensor, r: Tensor, _i: Tensor, y: Tensor, rate: Tensor, opens: Tensor, d_out: Tensor
) -> Tensor:
    """Summarise what the sequence does to a gradient that enters it from its end."""
    return _summary(_summarise_gradient, r, y, rate, opens, d_out)


def _entering(x: Tensor, chunks: Iterable[Tensor]) -> Tensor:
    """Pass a state of zero through the summaries of these chunks."""
    state = x.new_zeros(x.shape[1:], dtype=torch.float32)
    for gain, offset in chunks:
        state = gain * state + offset
    return state


def forward(
    x: Tensor, r: Tensor, i: Tensor, y: Tensor, rate: Tensor, opens: Tensor, known: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Give the output and the saved states. `known` holds the earlier ranks' summaries, and then this rank's."""
    h = x.new_empty(saved_states(len(x)), *x.shape[1:], dtype=torch.float32)
    out = x.new_empty(x.shape, dtype=torch.float32)
    h[0] = _entering(x, [] if known is None else known[:-1])
    launch(_forward, threads(), x, r, i, y, rate, opens, h, out)
    return out.to(x.dtype), h


def backward(
    x: Tensor, r: Tensor, i: Tensor, y: Tensor, rate: Tensor, opens: Tensor, h: Tensor, d_out: Tensor,
    known: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """Give the gradients of `x`, the gates and `rate`. `known` holds this rank's summary, and then the later ranks'."""
    d_inputs = [torch.empty_like(x, dtype=torch.float32) for _ in range(4)]
    d_rate = x.new_zeros(x.shape[2], dtype=torch.float32)
    d_last = _entering(x, [] if known is None else known[1:].flip(0))
    launch(_backward, threads(), x, r, i, y, rate, opens, h, d_out, d_last, *d_inputs, d_rate)
    return [*(gradient.to(x.dtype) for gradient in d_inputs), d_rate]
