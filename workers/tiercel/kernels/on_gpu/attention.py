# mypy: disable-error-code="no-untyped-def"
"""Flash attention over the keys that each query sees. A program owns a block of one head of one sequence.

first_keys: [batch, time], the earliest key of each query. query_ends: [batch, time], one past the last query that may
see each key. log_totals and deltas: [batch, heads, time]. Exponents are in base 2, which the hardware has.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import launch

# By head size: the rows that a program owns, the rows that it visits at a time, its warps and its stages.
# All fit the 99 KiB of shared memory that sm_86 and sm_89 give a program.
_FORWARD = {64: (128, 64, 8, 3), 128: (128, 64, 8, 2), 256: (64, 32, 8, 2)}
_FOR_QUERIES = {64: (128, 32, 8, 3), 128: (64, 32, 4, 3), 256: (64, 16, 4, 2)}
_FOR_KEYS = {64: (128, 32, 8, 3), 128: (64, 32, 4, 3), 256: (32, 16, 8, 2)}
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rows(steps, head, heads, time, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Offsets into [time, batch, heads, size] for this program's sequence, and their mask."""
    columns = tl.arange(0, PADDED)[None, :]
    tokens = steps.to(tl.int64)[:, None] * tl.num_programs(2) + tl.program_id(2)
    return (tokens * heads + head) * SIZE + columns, (steps < time)[:, None] & (columns < SIZE)


@triton.jit
def _load(pointer, steps, head, heads, time, SIZE: tl.constexpr, PADDED: tl.constexpr):
    offsets, inside = _rows(steps, head, heads, time, SIZE, PADDED)
    return tl.load(pointer + offsets, mask=inside, other=0.0)


@triton.jit
def _store(pointer, block, steps, head, heads, time, SIZE: tl.constexpr, PADDED: tl.constexpr):
    offsets, inside = _rows(steps, head, heads, time, SIZE, PADDED)
    tl.store(pointer + offsets, block, mask=inside)


@triton.jit
def _place(time, groups, OWN: tl.constexpr):
    """This program's steps, head, heads and group, and where its sequence and its head begin in the small tensors."""
    head, heads, sequence = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    steps = tl.program_id(0) * OWN + tl.arange(0, OWN)
    return steps, head, heads, head * groups // heads, sequence * time, (sequence * heads + head) * time


@triton.jit
def forward_kernel(
    query, key, value, first_keys, out, log_totals, time, groups,
    SCALE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    steps, head, heads, group, at_sequence, at_head = _place(time, groups, OWN)
    q = _load(query, steps, head, heads, time, SIZE, PADDED)
    first = tl.load(first_keys + at_sequence + steps, mask=steps < time, other=time)
    peak, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)  # finite: a block may hide every key
    mixed = tl.zeros([OWN, PADDED], tl.float32)
    for start in range(tl.min(first, 0) // VISITED * VISITED, tl.minimum((tl.program_id(0) + 1) * OWN, time), VISITED):
        keys = start + tl.arange(0, VISITED)
        k = _load(key, keys, group, groups, time, SIZE, PADDED)
        sees = (keys[None, :] >= first[:, None]) & (keys[None, :] <= steps[:, None])
        scores = tl.where(sees, tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = _load(value, keys, group, groups, time, SIZE, PADDED)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
    total = tl.where(steps < time, total, 1.0)
    _store(out, mixed / total[:, None], steps, head, heads, time, SIZE, PADDED)
    tl.store(log_totals + at_head + steps, peak + tl.log2(total), mask=steps < time)


@triton.jit
def query_kernel(
    query, key, value, first_keys, out, log_totals, d_out, deltas, d_query, time, groups,
    SCALE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    steps, head, heads, group, at_sequence, at_head = _place(time, groups, OWN)
    q = _load(query, steps, head, heads, time, SIZE, PADDED)
    grad = _load(d_out, steps, head, heads, time, SIZE, PADDED)
    delta = tl.sum(_load(out, steps, head, heads, time, SIZE, PADDED).to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(deltas + at_head + steps, delta, mask=steps < time)
    first = tl.load(first_keys + at_sequence + steps, mask=steps < time, other=time)
    log_total = tl.load(log_totals + at_head + steps, mask=steps < time, other=0.0)
    d_q = tl.zeros([OWN, PADDED], tl.float32)
    for start in range(tl.min(first, 0) // VISITED * VISITED, tl.minimum((tl.program_id(0) + 1) * OWN, time), VISITED):
        keys = start + tl.arange(0, VISITED)
        k = _load(key, keys, group, groups, time, SIZE, PADDED)
        v = _load(value, keys, group, groups, time, SIZE, PADDED)
        sees = (keys[None, :] >= first[:, None]) & (keys[None, :] <= steps[:, None])
        weights = tl.where(sees, tl.exp2(tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E) - log_total[:, None]), 0.0)
        d_q = tl.dot((weights * (tl.dot(grad, tl.trans(v)) - delta[:, None])).to(k.dtype), k, d_q)
    _store(d_query, d_q * SCALE, steps, head, heads, time, SIZE, PADDED)


@triton.jit
def key_kernel(
    query, key, value, first_keys, query_ends, log_totals, d_out, deltas, d_keys, d_values, time, groups,
    SCALE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    """Each query head gets gradients of its own: one shared head alone would give too few programs."""
    keys, head, heads, group, at_sequence, at_head = _place(time, groups, OWN)
    k = _load(key, keys, group, groups, time, SIZE, PADDED)
    v = _load(value, keys, group, groups, time, SIZE, PADDED)
    end = tl.max(tl.load(query_ends + at_sequence + keys, mask=keys < time, other=0), 0)
    d_k, d_v = tl.zeros([OWN, PADDED], tl.float32), tl.zeros([OWN, PADDED], tl.float32)
    for start in range(tl.program_id(0) * OWN, end, VISITED):
        steps = start + tl.arange(0, VISITED)
        q = _load(query, steps, head, heads, time, SIZE, PADDED)
        grad = _load(d_out, steps, head, heads, time, SIZE, PADDED)
        first = tl.load(first_keys + at_sequence + steps, mask=steps < time, other=time)
        log_total = tl.load(log_totals + at_head + steps, mask=steps < time, other=0.0)
        delta = tl.load(deltas + at_head + steps, mask=steps < time, other=0.0)
        sees = (keys[:, None] >= first[None, :]) & (keys[:, None] <= steps[None, :])
        weights = tl.where(sees, tl.exp2(tl.dot(k, tl.trans(q)) * (SCALE * _LOG2_E) - log_total[None, :]), 0.0)
        d_v = tl.dot(weights.to(q.dtype), grad, d_v)
        d_k = tl.dot((weights * (tl.dot(v, tl.trans(grad)) - delta[None, :])).to(q.dtype), q, d_k)
    _store(d_keys, d_k * SCALE, keys, head, heads, time, SIZE, PADDED)
    _store(d_values, d_v, keys, head, heads, time, SIZE, PADDED)


def _run(kernel: triton.JITFunction, tiles: dict[int, Any], query: Tensor, key: Tensor, *others: Tensor) -> None:
    time, batch, heads, size = query.shape
    padded = max(16, triton.next_power_of_2(size))
    own, visited, warps, stages = tiles[max(64, padded)]
    sizes = {"SCALE": size**-0.5, "SIZE": size, "PADDED": padded, "OWN": own, "VISITED": visited}
    grid = (triton.cdiv(time, own), heads, batch)
    launch(kernel, grid, query, key, *others, time, key.shape[2], **sizes, num_warps=warps, num_stages=stages)


def forward(query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor) -> tuple[Tensor, Tensor]:
    out, log_totals = torch.empty_like(query), query.new_empty(*query.shape[1:3], len(query), dtype=torch.float32)
    _run(forward_kernel, _FORWARD, query, key, value, first_keys, out, log_totals)
    return out, log_totals


def backward(
    query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, query_ends: Tensor, out: Tensor, log_totals: Tensor,
    d_out: Tensor,
) -> list[Tensor]:  # fmt: skip
    deltas, (d_query, *by_head) = torch.empty_like(log_totals), (torch.empty_like(query) for _ in range(3))
    _run(query_kernel, _FOR_QUERIES, query, key, value, first_keys, out, log_totals, d_out, deltas, d_query)
    _run(key_kernel, _FOR_KEYS, query, key, value, first_keys, query_ends, log_totals, d_out, deltas, *by_head)
    return [d_query, *(gradient.unflatten(2, (key.shape[2], -1)).sum(3) for gradient in by_head)]
