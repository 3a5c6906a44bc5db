# mypy: disable-error-code="no-untyped-def"
"""The soft cap and the softmax over a chunk of logits, which are read twice and overwritten once.

A row has `width` logits, of which the first `vocabulary` are real. Loads and stores go by the width, which is aligned.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import block_of, exp, launch, load_wide, sigmoid

_BLOCK = {"BLOCK": 4096, "num_warps": 8}


@triton.jit
def _capped_and_slope(logits, CAP: tl.constexpr):
    slope = 1.0
    if CAP != 0:
        tanh = 2.0 * sigmoid(logits * (2.0 / CAP)) - 1.0
        logits, slope = CAP * tanh, 1.0 - tanh * tanh
    return logits, slope


@triton.jit
def measure_kernel(logits, labels, found, width, vocabulary, CAP: tl.constexpr, BLOCK: tl.constexpr):
    """Compute one token's softmax statistics in a single pass."""
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    logits += token * width
    peak, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    for start in tl.range(0, vocabulary, BLOCK, num_stages=3):
        ids = start + tl.arange(0, BLOCK)
        capped, _ = _capped_and_slope(load_wide(logits, ids, ids < width), CAP)
        capped = tl.where(ids < vocabulary, capped, float("-inf"))
        higher = tl.maximum(peak, tl.max(capped, 0))
        total = total * tl.exp(peak - higher) + tl.sum(exp(capped - higher), 0)
        peak = higher
    label = tl.load(labels + token)
    is_here = (label >= 0) & (label < vocabulary)
    target, _slope = _capped_and_slope(load_wide(logits, label, is_here), CAP)
    tl.store(found + token, peak)
    tl.store(found + tokens + token, total)
    tl.store(found + 2 * tokens + token, tl.where(is_here, target, 0.0))


@triton.jit
def differentiate_kernel(
    logits, labels, peaks, totals, scales, width, vocabulary, CAP: tl.constexpr, BLOCK: tl.constexpr
):
    """Overwrite one block of a token's logits with their gradient."""
    token, ids = tl.program_id(0).to(tl.int64), block_of(1, BLOCK)
    logits += token * width
    capped, slope = _capped_and_slope(load_wide(logits, ids, ids < width), CAP)
    probabilities = exp(capped - tl.load(peaks + token)) * (1.0 / tl.load(totals + token))
    errors = tl.where(ids == tl.load(labels + token), probabilities - 1.0, probabilities)
    tl.store(logits + ids, tl.where(ids < vocabulary, errors * slope * tl.load(scales + token), 0.0), mask=ids < width)


def measure(logits: Tensor, labels: Tensor, cap: float, real_rows: int) -> Tensor:
    """Give [3, tokens]: the highest capped logit, the sum of exp(logit - highest), and the label's logit or else 0."""
    found = logits.new_empty(3, len(logits), dtype=torch.float32)
    launch(measure_kernel, (len(logits),), logits, labels, found, logits.shape[1], real_rows, CAP=cap, **_BLOCK)
    return found


def differentiate(
    logits: Tensor, labels: Tensor, peaks: Tensor, totals: Tensor, scales: Tensor, cap: float, real_rows: int
) -> None:
    """Overwrite the logits with their gradient. `scales` is the gradient of each token's loss."""
    grid = (len(logits), triton.cdiv(logits.shape[1], _BLOCK["BLOCK"]))
    launch(
        differentiate_kernel, grid, logits, labels, peaks, totals, scales, logits.shape[1], real_rows, CAP=cap, **_BLOCK
    )
