"""The soft cap and the softmax over a chunk of logits. Threads divide the tokens."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from tiercel.kernels.on_cpu.common import Array, exp_and_expm1, f32, inline, launch, parallel, serial, vector_sum


@inline
def _capped(logit: Any, cap: Any) -> Any:
    less_one = exp_and_expm1(logit * (f32(2) / cap))[1]
    return cap * less_one / (less_one + f32(2))


@serial
def _measure_row(logits: Array, peak: Any, cap: Any) -> tuple[Any, Any]:
    if cap:
        peak = _capped(peak, cap)
        for v in range(len(logits)):
            logits[v] = _capped(logits[v], cap)
    terms = np.empty_like(logits)
    for v in range(len(logits)):
        terms[v] = exp_and_expm1(logits[v] - peak)[0]
    return peak, vector_sum(terms)


@serial
def _differentiate_row(capped: Array, label: int, peak: Any, total: Any, scale: Any, cap: Any) -> None:
    flatness, share = f32(1) / (cap * cap) if cap else f32(0), scale / total
    is_here = 0 <= label < len(capped)
    target = capped[label] if is_here else f32(0)
    for v in range(len(capped)):
        capped[v] = share * exp_and_expm1(capped[v] - peak)[0] * (f32(1) - capped[v] * capped[v] * flatness)
    if is_here:
        capped[label] -= scale * (f32(1) - target * target * flatness)


@parallel
def _measure(logits: Array, labels: Array, peaks: Array, cap: float, found: Array) -> None:
    for token in prange(len(logits)):
        found[0, token], found[1, token] = _measure_row(logits[token], peaks[token], f32(cap))
        found[2, token] = logits[token, labels[token]] if 0 <= labels[token] < logits.shape[1] else f32(0)


@parallel
def _differentiate(capped: Array, labels: Array, peaks: Array, totals: Array, scales: Array, cap: float) -> None:
    for token in prange(len(capped)):
        _differentiate_row(capped[token], labels[token], peaks[token], totals[token], scales[token], f32(cap))


def measure(logits: Tensor, labels: Tensor, cap: float, _real: int) -> Tensor:
    """Give [3, tokens]: the highest capped logit, the sum of exp(logit - highest), and the label's logit or else 0.

    It caps the logits in place, which is how `differentiate` takes them.
    """
    stats = logits.new_empty(3, len(logits))
    launch(_measure, logits, labels, logits.amax(1), cap, stats)
    return stats


def differentiate(
    logits: Tensor, labels: Tensor, peaks: Tensor, totals: Tensor, scales: Tensor, cap: float, _real: int
) -> None:
    """Overwrite the logits with their gradient. `scales` is the gradient of each token's loss."""
    launch(_differentiate, logits, labels, peaks, totals, scales, cap)
