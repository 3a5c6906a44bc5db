# mypy: disable-error-code="no-untyped-def"
"""The RG-LRU with its gates. A program owns some channels of one chunk of one sequence, and scans it tile by tile.

Where whole sequences give too few programs to fill a GPU, time is cut into chunks. A first pass then summarises what
each chunk does to a state that enters it, and the second starts each chunk from the summaries before it. Only the
state that enters each tile is kept, and the backward pass scans the tile again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels import rglru
from tiercel.kernels.on_gpu.common import block_of, launch, load_wide

STEPS_PER_SAVED_STATE = 32
_TILE_WIDTH = 32
_TILE: dict[str, Any] = {"TILE_TIME": STEPS_PER_SAVED_STATE, "TILE_WIDTH": _TILE_WIDTH}
# An H100 has 132 multiprocessors. Constants, so that the rounding does not depend on the device.
_ENOUGH_PROGRAMS, _PROGRAMS_WHEN_CUT = 256, 512
_ROOT_FLOOR = tl.constexpr(rglru.ROOT_FLOOR)


@triton.jit
def _compose(first_decay, first_input, second_decay, second_input):
    return first_decay * second_decay, first_input * second_decay + second_input


@triton.jit
def _compose_gradients(later_gain, later_grad, later_decay, gain, grad, decay):
    """A step gives its state the gradient `grad + gain * incoming`, and passes that on times its `decay`."""
    between = gain * later_decay
    return between * later_gain, grad + between * later_grad, decay


@triton.jit
def _row(tile, ROW: tl.constexpr):
    return tl.sum(tl.where((tl.arange(0, tile.shape[0]) == ROW)[:, None], tile, 0.0), 0)


@triton.jit
def _root(log_decay, decay):
    """sqrt(1 - a^2). Near a = 1 the subtraction would cancel, so a series stands in for it."""
    z = 2.0 * log_decay
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720))))))
    return tl.sqrt(-tl.where(z > -0.25, series, decay * decay - 1.0))


@triton.jit
def _gelu_and_slope(y):
    opened = tl.sigmoid(y * (1.5957691216 + 0.0713548163 * y * y))  # 2 sqrt(2 / pi) (1 + 0.044715 y^2)
    return y * opened, opened + y * opened * (1.0 - opened) * (1.5957691216 + 3 * 0.0713548163 * y * y)


@triton.jit
def _slot(index, batch, width, channels):
    """Into [index, batch, width], for this program's sequence."""
    return (tl.cast(index, tl.int64) * batch + tl.program_id(2)) * width + channels


@triton.jit
def _tile(tile, opens, time, batch, width, channels, TILE_TIME: tl.constexpr):
    t = (tile * TILE_TIME + tl.arange(0, TILE_TIME))[:, None]
    opening = tl.load(opens + _slot(t, batch, 1, 0), mask=t < time, other=1) != 0
    return _slot(t, batch, width, channels[None, :]), (t < time) & (channels < width)[None, :], opening


@triton.jit
def _entering(summaries, first, count, STEP: tl.constexpr, batch, width, channels):
    """What `count` chunks make of a state of zero. summaries: [chunks, 2, batch, width], the gain and the offset."""
    state = tl.zeros(channels.shape, tl.float32)
    for done in range(count):
        chunk = first + STEP * done
        gain = load_wide(summaries, _slot(2 * chunk, batch, width, channels), channels < width)
        state = gain * state + load_wide(summaries, _slot(2 * chunk + 1, batch, width, channels), channels < width)
    return state


@triton.jit
def _summarise(summaries, gain, offset, batch, width, channels):
    tl.store(summaries + _slot(2 * tl.program_id(1), batch, width, channels), gain, mask=channels < width)
    tl.store(summaries + _slot(2 * tl.program_id(1) + 1, batch, width, channels), offset, mask=channels < width)


@triton.jit
def forward_kernel(
    x, recurrence_gate, input_gate, output_gate, rate, opens, saved, out, summaries, time, batch, width, chunk_tiles,
    SUMMARY: tl.constexpr, TILE_TIME: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    channels, chunk = block_of(0, TILE_WIDTH), tl.program_id(1)
    rates, gain = load_wide(rate, channels, channels < width)[None, :], tl.full([TILE_WIDTH], 1, tl.float32)
    state = _entering(summaries, 0, 0 if SUMMARY else chunk, 1, batch, width, channels)
    end = tl.minimum((chunk + 1) * chunk_tiles, tl.cdiv(time, TILE_TIME))
    for tile in tl.range(chunk * chunk_tiles, end, num_stages=3):
        offsets, inside, opening = _tile(tile, opens, time, batch, width, channels, TILE_TIME)
        log_decay = rates * tl.sigmoid(load_wide(recurrence_gate, offsets, inside))
        gated = tl.sigmoid(load_wide(input_gate, offsets, inside)) * load_wide(x, offsets, inside)
        decay = tl.exp(log_decay)
        inputs = tl.where(opening, gated, _root(log_decay, decay) * gated)
        decays, h = tl.associative_scan((tl.where(opening, 0.0, decay), inputs), 0, _compose)
        h += decays * state[None, :]
        if SUMMARY:
            gain *= _row(decays, TILE_TIME - 1)
        else:
            gelu, _ = _gelu_and_slope(load_wide(output_gate, offsets, inside))
            tl.store(out + offsets, h * gelu, mask=inside)
            tl.store(saved + _slot(tile, batch, width, channels), state, mask=channels < width)
        state = _row(h, TILE_TIME - 1)
    if SUMMARY:
        _summarise(summaries, gain, state, batch, width, channels)


@triton.jit
def backward_kernel(
    x, recurrence_gate, input_gate, output_gate, rate, opens, saved, d_out,
    d_x, d_recurrence_gate, d_input_gate, d_output_gate, d_rate, summaries, time, batch, width, chunk_tiles,
    SUMMARY: tl.constexpr, TILE_TIME: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    channels, chunk, last = block_of(0, TILE_WIDTH), tl.program_id(1), tl.num_programs(1) - 1
    rates, gain = load_wide(rate, channels, channels < width)[None, :], tl.full([TILE_WIDTH], 1, tl.float32)
    incoming = _entering(summaries, last, 0 if SUMMARY else last - chunk, -1, batch, width, channels)
    d_rates = tl.zeros([TILE_TIME, TILE_WIDTH], tl.float32)
    end = tl.minimum((chunk + 1) * chunk_tiles, tl.cdiv(time, TILE_TIME))
    for done in tl.range(0, end - chunk * chunk_tiles, num_stages=3):
        tile = end - 1 - done
        offsets, inside, opening = _tile(tile, opens, time, batch, width, channels, TILE_TIME)
        r, grad = tl.sigmoid(load_wide(recurrence_gate, offsets, inside)), load_wide(d_out, offsets, inside)
        gelu, slope = _gelu_and_slope(load_wide(output_gate, offsets, inside))
        decay = tl.where(opening, 0.0, tl.exp(rates * r))
        steps = (tl.full(decay.shape, 1, tl.float32), grad * gelu, decay)
        gains, d_h, _ = tl.associative_scan(steps, 0, _compose_gradients, reverse=True)
        d_h += gains * incoming[None, :]
        incoming = _row(decay * d_h, 0)
        if SUMMARY:
            gain *= _row(decay * gains, 0)
        else:
            i = tl.sigmoid(load_wide(input_gate, offsets, inside))
            gated, root = i * load_wide(x, offsets, inside), tl.where(opening, 1.0, _root(rates * r, decay))
            decays, h = tl.associative_scan((decay, root * gated), 0, _compose)
            h += decays * load_wide(saved, _slot(tile, batch, width, channels), channels < width)[None, :]
            # h less this step's input is the decayed state before it.
            d_log_decay = d_h * (h - root * gated - gated * decay * decay / tl.maximum(root, _ROOT_FLOOR))
            d_log_decay = tl.where(opening, 0.0, d_log_decay)
            tl.store(d_x + offsets, d_h * root * i, mask=inside)
            tl.store(d_recurrence_gate + offsets, d_log_decay * rates * r * (1.0 - r), mask=inside)
            tl.store(d_input_gate + offsets, d_h * root * gated * (1.0 - i), mask=inside)
            tl.store(d_output_gate + offsets, grad * h * slope, mask=inside)
            d_rates += d_log_decay * r
    if SUMMARY:
        _summarise(summaries, gain, incoming, batch, width, channels)
    else:
        tl.store(d_rate + _slot(chunk, batch, width, channels), tl.sum(d_rates, 0), mask=channels < width)


def _chunks(x: Tensor) -> tuple[int, int]:
    """How many, and the tiles in each."""
    tiles, programs = triton.cdiv(len(x), STEPS_PER_SAVED_STATE), x.shape[1] * triton.cdiv(x.shape[2], _TILE_WIDTH)
    chunk_tiles = (
        tiles if programs >= _ENOUGH_PROGRAMS else triton.cdiv(tiles, triton.cdiv(_PROGRAMS_WHEN_CUT, programs))
    )
    return triton.cdiv(tiles, chunk_tiles), chunk_tiles


def _scan(kernel: triton.JITFunction, warps: int, x: Tensor, *others: Tensor) -> None:
    (time, batch, width), (chunks, chunk_tiles) = x.shape, _chunks(x)
    tensors = [tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor for tensor in (x, *others)]
    tensors.append(x.new_empty(chunks, 2, batch, width, dtype=torch.float32))
    grid = (triton.cdiv(width, _TILE_WIDTH), chunks, batch)
    for is_summary in (True, False) if chunks > 1 else (False,):
        launch(kernel, grid, *tensors, time, batch, width, chunk_tiles, SUMMARY=is_summary, num_warps=warps, **_TILE)


def forward(x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
    saved = x.new_empty(triton.cdiv(len(x), STEPS_PER_SAVED_STATE), *x.shape[1:], dtype=torch.float32)
    _scan(forward_kernel, 4, x, *others, saved, out := torch.empty_like(x))
    return out, saved


def backward(x: Tensor, *others: Tensor) -> list[Tensor]:
    d_inputs, d_rate = (
        [torch.empty_like(x) for _ in range(4)],
        x.new_empty(_chunks(x)[0], *x.shape[1:], dtype=torch.float32),
    )
    _scan(backward_kernel, 8, x, *others, *d_inputs, d_rate)
    return [*d_inputs, d_rate.sum((0, 1))]
