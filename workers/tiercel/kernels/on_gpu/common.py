# mypy: disable-error-code="no-untyped-def"
"""What the Triton kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], first: Tensor, *others: Any, **options: Any) -> None:
    with torch.cuda.device_of(first):
        kernel[grid](first, *others, **options)


@triton.jit
def load_wide(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def block_of(axis: tl.constexpr, SIZE: tl.constexpr):
    """The indices that this program owns along an axis of its grid."""
    return tl.program_id(axis).to(tl.int64) * SIZE + tl.arange(0, SIZE)
