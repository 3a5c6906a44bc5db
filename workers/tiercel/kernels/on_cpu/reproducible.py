"""The binned sum of squares. It is all integer arithmetic."""

import numba
import numpy as np
import torch
from torch import Tensor

from tiercel.kernels.on_cpu.common import Array

_BLOCK = 1024
_LANES = 4  # sets of bins, since neighbours mostly share a bin and would wait for each other


@numba.njit(cache=True, nogil=True)
def _bin_squares(slots: Array, elements: Array) -> None:
    lanes = np.zeros((len(slots) - 2) * _LANES, np.int64)
    squares, places = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.uint64)
    not_finite, checksum = np.int64(0), np.uint64(0)
    for start in range(0, len(elements), _BLOCK):
        block = elements[start : start + _BLOCK]
        for index in range(len(block)):  # this loop vectorises, and the next cannot
            bits = np.int64(block[index])
            exponent = (bits >> 23) & 255
            mantissa = (bits & 0x7FFFFF) | 0x800000
            square = ((mantissa * mantissa + 2**25) >> 26) << (2 * (exponent & 3))
            squares[index] = square if exponent else 0
            places[index] = (exponent >> 2) * _LANES + (index & (_LANES - 1))
            not_finite += exponent == 255
            checksum += np.uint64(bits) * np.uint64(bits)
        for index in range(len(block)):
            lanes[places[index]] += squares[index]
    for place in range(len(lanes)):
        slots[place // _LANES] += lanes[place]
    slots[-2] += not_finite
    slots[-1] = np.int64(np.uint64(slots[-1]) + checksum)


def bin_squares(slots: Tensor, x: Tensor) -> None:
    """Add the squares of `x` to their bins, and fill the two slots after those."""
    _bin_squares(slots.numpy(), x.detach().view(torch.uint32).numpy())
