# mypy: disable-error-code="no-untyped-def"
"""What the Triton kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], first: Tensor, *others: Any, **options: Any) -> None:
    """Launch a kernel on the device of its first argument."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *others, **options)


@triton.jit
def load_wide(pointer, offsets, mask):
    """Load values as fp32, with zeros where the mask is false."""
    return tl.load(pointer + offsets, mask=mask, other=0.0).to(tl.float32)


# Triton's own exponential, division and root spend most of their instructions on denormal numbers. These three are
# one instruction each, and exact to two units in the last place. The interpreter has no assembly.
@triton.jit
def exp(x):
    """Compute e^x, flushing denormal numbers to zero."""
    if _IS_INTERPRETED:
        return tl.exp(x)
    return tl.inline_asm_elementwise(
        "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x * 1.4426950408889634], tl.float32, True, 1
    )


@triton.jit
def reciprocal(x):
    """Compute 1 / x, flushing denormal numbers to zero."""
    if _IS_INTERPRETED:
        return 1.0 / x
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sqrt(x):
    """Compute the square root, flushing denormal numbers to zero."""
    if _IS_INTERPRETED:
        return tl.sqrt(x)
    return tl.inline_asm_elementwise("sqrt.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid(x):
    """Compute the logistic function."""
    return reciprocal(1.0 + exp(-x))


@triton.jit
def gelu_and_slope(y):
    """Compute GeLU in its tanh approximation, and its derivative."""
    opened = sigmoid(y * (1.5957691216 + 0.0713548163 * y * y))  # 2 sqrt(2 / pi) (1 + 0.044715 y^2)
    return y * opened, opened + y * opened * (1.0 - opened) * (1.5957691216 + 3 * 0.0713548163 * y * y)


@triton.jit
def block_of(axis: tl.constexpr, SIZE: tl.constexpr):
    """Give the indices that this program owns along an axis of its grid."""
    return tl.program_id(axis).to(tl.int64) * SIZE + tl.arange(0, SIZE)
