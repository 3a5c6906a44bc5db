# mypy: disable-error-code="no-untyped-def"
"""The RG-LRU on GPU. A program owns some channels of one sequence, and scans time tile by tile."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels import rglru

TILE = {"TILE_TIME": 32, "TILE_WIDTH": 32}
_ROOT_FLOOR = tl.constexpr(rglru.ROOT_FLOOR)


@triton.jit
def _compose(first_decay, first_input, second_decay, second_input):
    return first_decay * second_decay, first_input * second_decay + second_input


@triton.jit
def _scan(decay, inputs, carried, TILE_TIME: tl.constexpr):
    """Run state = decay * state + input down a tile's rows. Returns every state, and the last."""
    decay, states = tl.associative_scan((decay, inputs), 0, _compose)
    states += decay * carried[None, :]
    is_last = (tl.arange(0, TILE_TIME) == TILE_TIME - 1)[:, None]
    return states, tl.sum(tl.where(is_last, states, 0.0), 0)


@triton.jit
def _root(log_decay):
    """sqrt(1 - a^2). Near a = 1 the subtraction would cancel, so a series stands in for it."""
    z = 2.0 * log_decay
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720))))))
    return tl.sqrt(-tl.where(z > -0.25, series, tl.exp(z) - 1.0))


@triton.jit
def _load(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def forward_kernel(
    x, recurrence_gate, input_gate, rate, opens, h,
    time, batch, width, TILE_TIME: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    rates = _load(rate, channels, channels < width)[None, :]
    carried = tl.zeros([TILE_WIDTH], tl.float32)
    for start in range(0, time, TILE_TIME):
        t = (start + tl.arange(0, TILE_TIME)).to(tl.int64)[:, None]
        token = t * batch + tl.program_id(0)
        offsets = token * width + channels[None, :]
        inside = (t < time) & (channels < width)[None, :]

        opening = tl.load(opens + token, mask=t < time, other=1) != 0
        log_decay = rates * tl.sigmoid(_load(recurrence_gate, offsets, inside))
        gated = tl.sigmoid(_load(input_gate, offsets, inside)) * _load(x, offsets, inside)
        decay = tl.where(opening, 0.0, tl.exp(log_decay))
        states, carried = _scan(decay, tl.where(opening, gated, _root(log_decay) * gated), carried, TILE_TIME)
        tl.store(h + offsets, states, mask=inside)


@triton.jit
def backward_kernel(
    x, recurrence_gate, input_gate, rate, opens, h, d_h, d_x, d_recurrence_gate, d_input_gate, d_rate,
    time, batch, width, TILE_TIME: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(1) * TILE_WIDTH + tl.arange(0, TILE_WIDTH)
    rates = _load(rate, channels, channels < width)[None, :]
    carried = tl.zeros([TILE_WIDTH], tl.float32)
    d_rates = tl.zeros([TILE_WIDTH], tl.float32)
    for start in range(0, time, TILE_TIME):
        t = (time - 1 - start - tl.arange(0, TILE_TIME)).to(tl.int64)[:, None]  # rows run back in time
        token = t * batch + tl.program_id(0)
        offsets = token * width + channels[None, :]
        inside = (t >= 0) & (channels < width)[None, :]

        # The gradient of state t + 1 flows back through that step's decay.
        has_next = (t >= 0) & (t + 1 < time)
        next_opening = tl.load(opens + token + batch, mask=has_next, other=1) != 0
        next_gate = _load(recurrence_gate, (token + batch) * width + channels[None, :], inside & has_next)
        next_decay = tl.where(next_opening, 0.0, tl.exp(rates * tl.sigmoid(next_gate)))
        d_state, carried = _scan(next_decay, _load(d_h, offsets, inside), carried, TILE_TIME)

        opening = tl.load(opens + token, mask=t >= 0, other=1) != 0
        r = tl.sigmoid(_load(recurrence_gate, offsets, inside))
        i = tl.sigmoid(_load(input_gate, offsets, inside))
        gated = i * _load(x, offsets, inside)
        previous = _load(h, (token - batch) * width + channels[None, :], inside & (t > 0))
        decay, root = tl.exp(rates * r), _root(rates * r)
        d_gated = tl.where(opening, d_state, d_state * root)
        d_log_decay = d_state * decay * (previous - gated * decay / tl.maximum(root, _ROOT_FLOOR))
        d_log_decay = tl.where(opening, 0.0, d_log_decay)

        tl.store(d_x + offsets, d_gated * i, mask=inside)
        tl.store(d_recurrence_gate + offsets, d_log_decay * rates * r * (1.0 - r), mask=inside)
        tl.store(d_input_gate + offsets, d_gated * gated * (1.0 - i), mask=inside)
        d_rates += tl.sum(d_log_decay * r, 0)
    tl.store(d_rate + tl.program_id(0) * width + channels, d_rates, mask=channels < width)


def _launch(kernel: triton.JITFunction, x: Tensor, *others: Tensor) -> None:
    time, batch, width = x.shape
    with torch.cuda.device_of(x):
        kernel[batch, triton.cdiv(width, TILE["TILE_WIDTH"])](x, *others, time, batch, width, **TILE)


def forward(x: Tensor, recurrence_gate: Tensor, input_gate: Tensor, rate: Tensor, opens: Tensor) -> Tensor:
    h = torch.empty_like(x)
    _launch(forward_kernel, x, recurrence_gate, input_gate, rate, opens.view(torch.uint8), h)
    return h


def backward(
    x: Tensor,
    recurrence_gate: Tensor,
    input_gate: Tensor,
    rate: Tensor,
    opens: Tensor,
    h: Tensor,
    d_h: Tensor,
) -> tuple[Tensor, ...]:
    d_inputs = [torch.empty_like(x) for _ in range(3)]
    d_rate = x.new_empty(x.shape[1:], dtype=torch.float32)  # summed here, not by atomics, to be repeatable
    inputs = (x, recurrence_gate, input_gate, rate, opens.view(torch.uint8))
    _launch(backward_kernel, *inputs, h, d_h, *d_inputs, d_rate)
    return *d_inputs, d_rate.sum(0)
