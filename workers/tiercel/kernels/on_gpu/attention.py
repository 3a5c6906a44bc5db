# mypy: disable-error-code="no-untyped-def"
"""Flash attention over the keys that each query sees. A program owns a block of one head of one sequence.

The keys begin `earlier` tokens before the queries. first_keys: [batch, time], the earliest key of each query.
query_ends: [batch, 2, keys], one past the last query that may see each key, and the first for which it is too early.
log_totals (the log-sum-exp of the scores) and deltas: [batch, heads, time].
Exponents are in base 2, which the hardware has. Only blocks on an edge of what is seen are masked.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import launch


class _Tile(NamedTuple):
    own: int  # the rows that a program writes
    visited: int  # the rows that it reads in each iteration
    warps: int
    stages: int


# By head size, for the forward pass, the queries' gradient and the keys'. All fit the 99 KiB of sm_86 and sm_89.
_TILES = {
    64: (_Tile(128, 64, 8, 3), _Tile(128, 32, 8, 3), _Tile(128, 32, 8, 3)),
    128: (_Tile(128, 64, 8, 2), _Tile(64, 32, 4, 3), _Tile(64, 32, 4, 3)),
    256: (_Tile(64, 32, 8, 2), _Tile(64, 16, 4, 2), _Tile(32, 16, 8, 2)),
}
# Hopper's fast matmul, wgmma, takes 64 rows for every four warps. Both of the keys' gradients would then not fit into
# the registers at heads of 256, so each has its own launch.
_HOPPER_TILES = _TILES | {256: (_Tile(128, 32, 8, 3), _Tile(128, 32, 8, 2), _Tile(128, 32, 8, 2))}
_MOST_SUMS_PER_THREAD = 128
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rows(steps, head, heads, time, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Give the offsets into [time, batch, heads, size] for this program's sequence, and their mask."""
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
    """Give this program's steps, head, heads and group, and the offsets of its sequence and its head."""
    head, heads, sequence = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    steps = tl.program_id(0) * OWN + tl.arange(0, OWN)
    return steps, head, heads, head * groups // heads, sequence * time, (sequence * heads + head) * time


@triton.jit
def _masked(scores, keys, first, last, is_on_an_edge):
    if is_on_an_edge:
        scores = tl.where((keys >= first) & (keys <= last), scores, float("-inf"))
    return scores


@triton.jit(do_not_specialize=["earlier"])
def forward_kernel(
    query, key, value, first_keys, out, log_totals, time, earlier, groups,
    SCALE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    """Compute a block of queries' output and log-sum-exp, with an online softmax."""
    steps, head, heads, group, at_sequence, at_head = _place(time, groups, OWN)
    q = _load(query, steps, head, heads, time, SIZE, PADDED)
    first = tl.load(first_keys + at_sequence + tl.minimum(steps, time - 1))
    latest_first, corner = tl.max(first, 0), tl.program_id(0) * OWN + earlier
    peak, total = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)  # finite: a block may hide every key
    mixed = tl.zeros([OWN, PADDED], tl.float32)
    for start in range(tl.min(first, 0) // VISITED * VISITED, tl.minimum(corner + OWN, time + earlier), VISITED):
        keys, is_on_an_edge = start + tl.arange(0, VISITED), (start < latest_first) | (start + VISITED - 1 > corner)
        k = _load(key, keys, group, groups, time + earlier, SIZE, PADDED)
        scores = tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E)
        scores = _masked(scores, keys[None, :], first[:, None], steps[:, None] + earlier, is_on_an_edge)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        v = _load(value, keys, group, groups, time + earlier, SIZE, PADDED)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None])
        peak, total = higher, total * fade + tl.sum(weights, 1)
    _store(out, mixed / total[:, None], steps, head, heads, time, SIZE, PADDED)
    tl.store(log_totals + at_head + steps, peak + tl.log2(total), mask=steps < time)


@triton.jit(do_not_specialize=["earlier"])
def query_kernel(
    query, key, value, first_keys, out, log_totals, d_out, deltas, d_query, time, earlier, groups,
    SCALE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
):  # fmt: skip
    """Compute a block of queries' gradient, and the deltas that `key_kernel` reads."""
    steps, head, heads, group, at_sequence, at_head = _place(time, groups, OWN)
    q = _load(query, steps, head, heads, time, SIZE, PADDED)
    grad = _load(d_out, steps, head, heads, time, SIZE, PADDED)
    delta = tl.sum(_load(out, steps, head, heads, time, SIZE, PADDED).to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(deltas + at_head + steps, delta, mask=steps < time)
    first = tl.load(first_keys + at_sequence + tl.minimum(steps, time - 1))
    latest_first, corner = tl.max(first, 0), tl.program_id(0) * OWN + earlier
    log_total = tl.load(log_totals + at_head + steps, mask=steps < time, other=0.0)
    d_q = tl.zeros([OWN, PADDED], tl.float32)
    for start in range(tl.min(first, 0) // VISITED * VISITED, tl.minimum(corner + OWN, time + earlier), VISITED):
        keys, is_on_an_edge = start + tl.arange(0, VISITED), (start < latest_first) | (start + VISITED - 1 > corner)
        k = _load(key, keys, group, groups, time + earlier, SIZE, PADDED)
        v = _load(value, keys, group, groups, time + earlier, SIZE, PADDED)
        scores = tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E) - log_total[:, None]
        weights = tl.exp2(_masked(scores, keys[None, :], first[:, None], steps[:, None] + earlier, is_on_an_edge))
        d_q = tl.dot((weights * (tl.dot(grad, tl.trans(v)) - delta[:, None])).to(k.dtype), k, d_q)
    _store(d_query, d_q * SCALE, steps, head, heads, time, SIZE, PADDED)


@triton.jit(do_not_specialize=["earlier"])
def key_kernel(
    query, key, value, first_keys, query_ends, log_totals, d_out, deltas, d_keys, d_values, time, earlier, groups,
    SCALE: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, OWN: tl.constexpr, VISITED: tl.constexpr,
    OF_KEYS: tl.constexpr, OF_VALUES: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of a block of keys, of values, or of both.

    Each query head gets gradients of its own: one shared head alone would give too few programs. Queries past the end
    are zeros, and so add nothing.
    """
    keys, head, heads, group, at_sequence, at_head = _place(time, groups, OWN)
    k = _load(key, keys, group, groups, time + earlier, SIZE, PADDED)
    v = _load(value, keys, group, groups, time + earlier, SIZE, PADDED)
    query_ends += 2 * (at_sequence + tl.program_id(2).to(tl.int64) * earlier)
    end, corner = tl.max(tl.load(query_ends + keys, mask=keys < time + earlier, other=0), 0), tl.program_id(0) * OWN
    open_until = tl.load(query_ends + time + earlier + corner)
    d_k, d_v = tl.zeros([OWN, PADDED], tl.float32), tl.zeros([OWN, PADDED], tl.float32)
    for start in range(tl.maximum(corner - earlier, 0) // VISITED * VISITED, end, VISITED):
        steps = start + tl.arange(0, VISITED)
        q = _load(query, steps, head, heads, time, SIZE, PADDED)
        grad = _load(d_out, steps, head, heads, time, SIZE, PADDED)
        log_total = tl.load(log_totals + at_head + steps, mask=steps < time, other=0.0)
        scores = tl.dot(k, tl.trans(q)) * (SCALE * _LOG2_E) - log_total[None, :]
        if (start + earlier < corner + OWN - 1) | (start + VISITED > open_until):
            first = tl.load(first_keys + at_sequence + steps, mask=steps < time, other=0)
            scores = _masked(scores, keys[:, None], first[None, :], steps[None, :] + earlier, True)
        weights = tl.exp2(scores)
        if OF_VALUES:
            d_v = tl.dot(weights.to(q.dtype), grad, d_v)
        if OF_KEYS:
            delta = tl.load(deltas + at_head + steps, mask=steps < time, other=0.0)
            d_k = tl.dot((weights * (tl.dot(v, tl.trans(grad)) - delta[None, :])).to(q.dtype), q, d_k)
    if OF_KEYS:
        _store(d_keys, d_k * SCALE, keys, head, heads, time + earlier, SIZE, PADDED)
    if OF_VALUES:
        _store(d_values, d_v, keys, head, heads, time + earlier, SIZE, PADDED)


def _padded(query: Tensor) -> int:
    return max(16, triton.next_power_of_2(query.shape[3]))


def _tiles(query: Tensor) -> tuple[_Tile, _Tile, _Tile]:
    is_hopper = not query.is_cpu and torch.cuda.get_device_capability(query.device)[0] == 9
    return (_HOPPER_TILES if is_hopper else _TILES)[max(64, _padded(query))]


def _run(kernel: triton.JITFunction, tile: _Tile, query: Tensor, key: Tensor, *others: Tensor, **wanted: bool) -> None:
    time, batch, heads, size = query.shape
    sizes = {"SCALE": size**-0.5, "SIZE": size, "PADDED": _padded(query), "OWN": tile.own, "VISITED": tile.visited}
    rows = len(key) if wanted else time  # only `key_kernel` is told which gradients are wanted
    grid = (triton.cdiv(rows, tile.own), heads, batch)
    arguments = (key, *others, time, len(key) - time, key.shape[2])
    launch(kernel, grid, query, *arguments, **sizes, **wanted, num_warps=tile.warps, num_stages=tile.stages)


def forward(query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor) -> tuple[Tensor, Tensor]:
    """Give the attention output, and the log-sum-exp that the backward pass needs."""
    out = torch.empty_like(query)
    log_totals = query.new_empty(*query.shape[1:3], len(query), dtype=torch.float32)
    _run(forward_kernel, _tiles(query)[0], query, key, value, first_keys, out, log_totals)
    return out, log_totals


def backward(
    query: Tensor, key: Tensor, value: Tensor, first_keys: Tensor, query_ends: Tensor, out: Tensor, log_totals: Tensor,
    d_out: Tensor,
) -> list[Tensor]:  # fmt: skip
    """Give the gradients of the queries, keys and values."""
    deltas, d_query = torch.empty_like(log_totals), torch.empty_like(query)
    by_head = [query.new_empty(len(key), *query.shape[1:]) for _ in range(2)]  # the keys' and the values' gradients
    _, for_queries, for_keys = _tiles(query)
    _run(query_kernel, for_queries, query, key, value, first_keys, out, log_totals, d_out, deltas, d_query)
    both_fit = 2 * for_keys.own * _padded(query) <= _MOST_SUMS_PER_THREAD * 32 * for_keys.warps
    launches = [(True, True)] if both_fit else [(True, False), (False, True)]
    for of_keys, of_values in launches:
        tensors = (query, key, value, first_keys, query_ends, log_totals, d_out, deltas, *by_head)
        _run(key_kernel, for_keys, *tensors, OF_KEYS=of_keys, OF_VALUES=of_values)
    return [d_query, *(gradient.unflatten(2, (key.shape[2], -1)).sum(3) for gradient in by_head)]
