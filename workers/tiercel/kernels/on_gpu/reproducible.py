# mypy: disable-error-code="no-untyped-def"
"""The ordered sum and the binned sum of squares. The atomics add integers, so their order does not matter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import block_of, launch, load_wide

_ADDING = {"BLOCK": 2048, "num_warps": 4}
_BINNING = {"BLOCK": 8192, "num_warps": 8}


@triton.jit(do_not_specialize=["count", "size"], do_not_specialize_on_alignment=["total", "terms"])
def add_kernel(total, terms, count, size, BLOCK: tl.constexpr):
    """Add one block of each of `count` rows to `total`, in the rows' order."""
    offsets = block_of(0, BLOCK)
    inside = offsets < size
    sums = load_wide(total, offsets, inside)
    for _ in range(count):
        sums += load_wide(terms, offsets, inside)
        terms += size
    tl.store(total + offsets, sums, mask=inside)


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["elements"])
def bin_kernel(elements, slots, size, BINS: tl.constexpr, BLOCK: tl.constexpr):
    """Add the squares of one block to their bins. A block's values lie in a few of them."""
    offsets = block_of(0, BLOCK)
    bits = tl.load(elements + offsets, mask=offsets < size, other=0)
    exponent = (bits >> 23) & 255
    mantissa = ((bits & 0x7FFFFF) | 0x800000).to(tl.int64)
    squares = ((mantissa * mantissa + 0x2000000) >> 26).to(tl.int32) << (2 * (exponent & 3))
    bins = tl.where(exponent > 0, exponent >> 2, -1)
    for index in range(tl.min(tl.where(bins < 0, BINS, bins)), tl.max(bins) + 1):
        tl.atomic_add(slots + index, tl.sum(tl.where(bins == index, squares, 0).to(tl.int64)), sem="relaxed")
    tl.atomic_add(slots + BINS, tl.sum((exponent == 255).to(tl.int64)), sem="relaxed")
    unsigned = bits.to(tl.uint32, bitcast=True).to(tl.uint64)
    tl.atomic_add(slots + BINS + 1, tl.sum(unsigned * unsigned).to(tl.int64, bitcast=True), sem="relaxed")


def add_in_order(total: Tensor, terms: Tensor) -> None:
    """Add the rows of the contiguous `terms` to `total`."""
    launch(add_kernel, (triton.cdiv(len(total), _ADDING["BLOCK"]),), total, terms, *terms.shape, **_ADDING)


def bin_squares(slots: Tensor, x: Tensor) -> None:
    """Add the squares of `x` to their bins, and fill the two slots after those."""
    grid = (triton.cdiv(len(x), _BINNING["BLOCK"]),)
    launch(bin_kernel, grid, x.view(torch.int32), slots, len(x), BINS=len(slots) - 2, **_BINNING)
