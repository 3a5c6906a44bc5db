# mypy: disable-error-code="no-untyped-def, assignment, var-annotated"
"""The RG-LRU with its gates. A program owns some channels of one chunk of one sequence, and scans it tile by tile.

Where whole sequences give too few programs to fill a GPU, time is cut into chunks. A first pass then summarises what
each chunk does to a state that enters it, and the second starts each chunk from the summaries before it. Only the
state that enters each tile is kept, and the backward pass scans the tile again.

A scan across threads costs many more instructions than the recurrence. So a tile is cut into segments, whose steps
each thread takes one after another, and only the segments' summaries are scanned.

`vectors` is [3, width]: `rate`, and the biases of the recurrence gate and the input gate. The kernels add those
biases and sum their gradients, which would otherwise take passes of their own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels import rglru
from tiercel.kernels.on_gpu.common import block_of, exp, gelu_and_slope, launch, load_wide, reciprocal, sigmoid, sqrt

_SEGMENTS, _STEPS, _TILE_WIDTH = 8, 4, 32
_TILE_TIME = _SEGMENTS * _STEPS
_TILE: dict[str, Any] = {"SEGMENTS": _SEGMENTS, "STEPS": _STEPS, "TILE_WIDTH": _TILE_WIDTH, "num_warps": 4}
_TILE["maxnreg"] = 168  # the most with which a multiprocessor runs three programs at once
# An H100 has 132 multiprocessors. Constants, so that the rounding does not depend on the device.
_ENOUGH_PROGRAMS, _PROGRAMS_WHEN_CUT = 256, 512
_ROOT_FLOOR = tl.constexpr(rglru.ROOT_FLOOR)


@triton.jit
def _compose(first_decay, first_input, second_decay, second_input):
    return first_decay * second_decay, first_input * second_decay + second_input


@triton.jit
def _row(tile, ROW: tl.constexpr):
    """Broadcast one row of a tile to all its rows."""
    return tl.gather(tile, tl.full(tile.shape, ROW, tl.int32), 0)


@triton.jit
def _through_segments(gain, offset, state, REVERSE: tl.constexpr):
    """Scan a tile's segments. Give the state that enters each, the state that leaves the tile, and the tile's gain."""
    gains, offsets = tl.associative_scan((gain, offset), 0, _compose, reverse=REVERSE)
    leaving, last = gains * state + offsets, gain.shape[0] - 1
    before = tl.broadcast_to(tl.arange(0, gain.shape[0])[:, None], gain.shape) + (1 if REVERSE else -1)
    entering = tl.where((before < 0) | (before > last), state, tl.gather(leaving, before & last, 0))
    END: tl.constexpr = 0 if REVERSE else gain.shape[0] - 1
    return entering, _row(leaving, END), _row(gains, END)


@triton.jit
def _root(log_decay, decay):
    """Compute sqrt(1 - a^2). Near a = 1 the subtraction would cancel, so a series stands in for it."""
    z = 2.0 * log_decay
    series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120 + z * (1 / 720))))))
    return sqrt(-tl.where(z > -0.25, series, decay * decay - 1.0))


@triton.jit
def _slot(index, batch, width, channels):
    """Give the offsets into [index, batch, width] for this program's sequence."""
    return (tl.cast(index, tl.int64) * batch + tl.program_id(2)) * width + channels


@triton.jit
def _load_vectors(vectors, width, channels):
    rates = load_wide(vectors, channels, channels < width)
    recurrence_bias = load_wide(vectors, width + channels, channels < width)
    return rates, recurrence_bias, load_wide(vectors, 2 * width + channels, channels < width)


@triton.jit
def _step(t, recurrence_gate, bias, rates, opens, time, batch, width, channels):
    """Give a step's offsets, their mask, its recurrence gate, its decay and its input's scale.

    Past the end of the sequence, these leave a state unchanged.
    """
    offsets, inside = _slot(t, batch, width, channels), (t < time) & (channels < width)
    opening = tl.load(opens + _slot(t, batch, 1, 0), mask=t < time, other=0) != 0
    r = tl.where(t < time, sigmoid(load_wide(recurrence_gate, offsets, inside) + bias), 0.0)
    decay = exp(rates * r)
    return offsets, inside, r, tl.where(opening, 0.0, decay), tl.where(opening, 1.0, _root(rates * r, decay))


@triton.jit
def _entering(summaries, first, count, STEP: tl.constexpr, batch, width, channels):
    """Pass a state of zero through `count` chunks. summaries: [chunks, 2, batch, width], the gain and the offset."""
    state = tl.zeros(channels.shape, tl.float32)
    for done in range(count):
        chunk = first + STEP * done
        gain = load_wide(summaries, _slot(2 * chunk, batch, width, channels), channels < width)
        state = gain * state + load_wide(summaries, _slot(2 * chunk + 1, batch, width, channels), channels < width)
    return state


@triton.jit
def _store_row(pointer, tile, index, batch, width, channels):
    """Store the first row of a tile whose rows are all equal."""
    rows = tl.arange(0, tile.shape[0])[:, None]
    tl.store(pointer + _slot(index, batch, width, channels) + 0 * rows, tile, mask=(channels < width) & (rows == 0))


@triton.jit(do_not_specialize=["known", "chunk_tiles"])
def forward_kernel(
    x, recurrence_gate, input_gate, output_gate, vectors, opens, saved, out, summaries, known, time, batch, width,
    chunk_tiles, SUMMARY: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Scan one chunk forward, or with SUMMARY only summarise it.

    The last of the `known` summaries are those of this tensor's chunks.
    """
    channels, chunk = block_of(0, TILE_WIDTH)[None, :], tl.program_id(1)
    rates, recurrence_bias, input_bias = _load_vectors(vectors, width, channels)
    ones = tl.full([SEGMENTS, TILE_WIDTH], 1, tl.float32)
    earlier = 0 if SUMMARY else known - tl.num_programs(1) + chunk
    state, chunk_gain = ones * _entering(summaries, 0, earlier, 1, batch, width, channels), ones
    end = tl.minimum((chunk + 1) * chunk_tiles, tl.cdiv(time, SEGMENTS * STEPS))
    for tile in tl.range(chunk * chunk_tiles, end, num_stages=3):
        firsts, gain, offset, steps = (tile * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]) * STEPS, ones, 0 * ones, ()
        for step in tl.static_range(STEPS):
            at, inside, _, decay, root = _step(
                firsts + step, recurrence_gate, recurrence_bias, rates, opens, time, batch, width, channels
            )
            gated = sigmoid(load_wide(input_gate, at, inside) + input_bias) * load_wide(x, at, inside)
            gain, offset = gain * decay, offset * decay + root * gated
            steps = steps + ((at, inside, gain, offset),)  # noqa: RUF005 - Triton has no unpacking
        if not SUMMARY:
            _store_row(saved, state, tile, batch, width, channels)
        entering, state, tile_gain = _through_segments(gain, offset, state, False)
        if SUMMARY:
            chunk_gain *= tile_gain
        else:
            for step in tl.static_range(STEPS):
                at, inside, gain, offset = steps[step]
                gelu, _slope = gelu_and_slope(load_wide(output_gate, at, inside))
                tl.store(out + at, (gain * entering + offset) * gelu, mask=inside)
    if SUMMARY:
        _store_row(summaries, chunk_gain, 2 * chunk, batch, width, channels)
        _store_row(summaries, state, 2 * chunk + 1, batch, width, channels)


@triton.jit(do_not_specialize=["known", "chunk_tiles"])
def backward_kernel(
    x, recurrence_gate, input_gate, output_gate, vectors, opens, saved, d_out,
    d_x, d_recurrence_gate, d_input_gate, d_output_gate, d_vectors, summaries, known, time, batch, width, chunk_tiles,
    SUMMARY: tl.constexpr, SEGMENTS: tl.constexpr, STEPS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Scan one chunk backward, or with SUMMARY only summarise it.

    The first of the `known` summaries are those of this tensor's chunks.
    """
    channels, chunk = block_of(0, TILE_WIDTH)[None, :], tl.program_id(1)
    rates, recurrence_bias, input_bias = _load_vectors(vectors, width, channels)
    ones = tl.full([SEGMENTS, TILE_WIDTH], 1, tl.float32)
    later = 0 if SUMMARY else known - 1 - chunk
    incoming, chunk_gain = ones * _entering(summaries, known - 1, later, -1, batch, width, channels), ones
    d_rates, d_recurrence_bias, d_input_bias = 0 * ones, 0 * ones, 0 * ones
    end = tl.minimum((chunk + 1) * chunk_tiles, tl.cdiv(time, SEGMENTS * STEPS))
    for done in tl.range(0, end - chunk * chunk_tiles, num_stages=3):
        tile = end - 1 - done
        firsts, steps = (tile * SEGMENTS + tl.arange(0, SEGMENTS)[:, None]) * STEPS, ()
        gain, offset, passed_back = ones, 0 * ones, 0 * ones
        for step in tl.static_range(STEPS):
            at, inside, r, decay, root = _step(
                firsts + step, recurrence_gate, recurrence_bias, rates, opens, time, batch, width, channels
            )
            grad = load_wide(d_out, at, inside)
            gelu, slope = gelu_and_slope(load_wide(output_gate, at, inside))
            gain *= decay
            passed_back += gain * grad * gelu
            if not SUMMARY:
                i = sigmoid(load_wide(input_gate, at, inside) + input_bias)
                gated = i * load_wide(x, at, inside)
                offset = offset * decay + root * gated
                steps = steps + ((at, inside, r, decay, root, i, gated, grad * gelu, grad * slope, gain, offset),)  # noqa: RUF005
        d_h, incoming, tile_gain = _through_segments(gain, passed_back, incoming, True)
        if SUMMARY:
            chunk_gain *= tile_gain
        else:
            state = ones * load_wide(saved, _slot(tile, batch, width, channels), channels < width)
            entering = _through_segments(gain, offset, state, False)[0]
            for step in tl.static_range(STEPS - 1, -1, -1):
                at, inside, r, decay, root, i, gated, direct, to_gate, gain, offset = steps[step]
                d_h += direct
                h = gain * entering + offset
                # h less this step's input is the decayed state before it.
                d_log_decay = d_h * (
                    h - root * gated - gated * decay * decay * reciprocal(tl.maximum(root, _ROOT_FLOOR))
                )
                d_r = tl.where(decay == 0, 0.0, d_log_decay) * r
                d_recurrence, d_input = d_r * rates * (1.0 - r), d_h * root * gated * (1.0 - i)
                tl.store(d_x + at, d_h * root * i, mask=inside)
                tl.store(d_recurrence_gate + at, d_recurrence, mask=inside)
                tl.store(d_input_gate + at, d_input, mask=inside)
                tl.store(d_output_gate + at, to_gate * h, mask=inside)
                d_rates += d_r
                d_recurrence_bias += d_recurrence
                d_input_bias += d_input
                d_h *= decay
    if SUMMARY:
        _store_row(summaries, chunk_gain, 2 * chunk, batch, width, channels)
        _store_row(summaries, incoming, 2 * chunk + 1, batch, width, channels)
    else:
        sums = d_rates, d_recurrence_bias, d_input_bias
        for row in tl.static_range(3):
            place = d_vectors + _slot(3 * chunk + row, batch, width, channels)
            tl.store(place, tl.sum(sums[row], 0)[None, :], mask=channels < width)


def saved_states(time: int) -> int:
    """Count the states kept for the backward pass: one for each tile."""
    return triton.cdiv(time, _TILE_TIME)


def _chunk_tiles(x: Tensor) -> int:
    tiles = saved_states(len(x))
    programs = x.shape[1] * triton.cdiv(x.shape[2], _TILE_WIDTH)
    return tiles if programs >= _ENOUGH_PROGRAMS else triton.cdiv(tiles, triton.cdiv(_PROGRAMS_WHEN_CUT, programs))


def chunk_count(x: Tensor) -> int:
    """Count the chunks that the sequence is scanned in."""
    return triton.cdiv(saved_states(len(x)), _chunk_tiles(x))


def _scan(kernel: triton.JITFunction, tensors: Sequence[Tensor], known: Tensor | None, *, is_summary: bool) -> Tensor:
    x = tensors[0]
    tensors = [each.view(torch.uint8) if each.dtype == torch.bool else each for each in tensors]
    if known is None:
        known = x.new_empty(chunk_count(x), 2, *x.shape[1:], dtype=torch.float32)
    grid = (triton.cdiv(x.shape[2], _TILE_WIDTH), chunk_count(x), x.shape[1])
    launch(kernel, grid, *tensors, known, len(known), *x.shape, _chunk_tiles(x), SUMMARY=is_summary, **_TILE)
    return known


def summaries(x: Tensor, r: Tensor, i: Tensor, y: Tensor, vectors: Tensor, opens: Tensor) -> Tensor:
    """Summarise what each chunk does to a state that enters it. `r`, `i` and `y` are the three gates."""
    unused_saved, unused_out = x.new_empty(1, dtype=torch.float32), x.new_empty(1)
    return _scan(forward_kernel, (x, r, i, y, vectors, opens, unused_saved, unused_out), None, is_summary=True)


def gradient_summaries(
    x: Tensor, r: Tensor, i: Tensor, y: Tensor, vectors: Tensor, opens: Tensor, d_out: Tensor
) -> Tensor:
    """Summarise what each chunk does to a gradient that enters it from its end."""
    unused, unused_fp32 = x.new_empty(1), x.new_empty(1, dtype=torch.float32)
    tensors = (x, r, i, y, vectors, opens, unused_fp32, d_out, unused, unused, unused, unused, unused_fp32)
    return _scan(backward_kernel, tensors, None, is_summary=True)


def forward(
    x: Tensor, r: Tensor, i: Tensor, y: Tensor, vectors: Tensor, opens: Tensor, known: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Give the output and the saved states. `known` holds the earlier ranks' summaries, and then this rank's."""
    inputs = x, r, i, y, vectors, opens
    if known is None and chunk_count(x) > 1:
        known = summaries(*inputs)
    saved = x.new_empty(saved_states(len(x)), *x.shape[1:], dtype=torch.float32)
    out = torch.empty_like(x)
    _scan(forward_kernel, (*inputs, saved, out), known, is_summary=False)
    return out, saved


def backward(
    x: Tensor, r: Tensor, i: Tensor, y: Tensor, vectors: Tensor, opens: Tensor, saved: Tensor, d_out: Tensor,
    known: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """Give the gradients of `x`, the gates and `vectors`. `known` has this rank's summaries, then later ranks'."""
    inputs = x, r, i, y, vectors, opens
    if known is None and chunk_count(x) > 1:
        known = gradient_summaries(*inputs, d_out)
    d_inputs = [torch.empty_like(x) for _ in range(4)]
    d_vectors = x.new_empty(chunk_count(x), 3, *x.shape[1:], dtype=torch.float32)
    _scan(backward_kernel, (*inputs, saved, d_out, *d_inputs, d_vectors), known, is_summary=False)
    return [*d_inputs, d_vectors.sum((0, 2))]
