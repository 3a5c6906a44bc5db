# mypy: disable-error-code="no-untyped-def"
"""From half precision to FP8 in one pass, which writes the values and their transposes and finds the amax.

Magnitudes are compared by their bits, as integers: there NaN is the largest, and the order does not matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import block_of, launch, load_wide

_TILE = {"TILE": 128, "num_warps": 8}
_BLOCK = {"BLOCK": 16384, "num_warps": 8}
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)
_INFINITE_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _raise_to(amax, values):
    bits = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), bits, sem="relaxed")


@triton.jit
def _is_finite(amax):
    return amax.to(tl.int32, bitcast=True) < _INFINITE_BITS


@triton.jit
def amax_kernel(x, amax, size, BLOCK: tl.constexpr):
    """Raise `amax` to the largest magnitude in one block of `x`."""
    offsets = block_of(0, BLOCK)
    _raise_to(amax, load_wide(x, offsets, offsets < size))


@triton.jit(do_not_specialize_on_alignment=["amax"])
def cast_kernel(
    x, amax, values, transposed, factor, own, rows, columns,
    TO_FACTOR: tl.constexpr, LARGEST: tl.constexpr, MEASURE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Scale and cast one tile, and store it in both layouts. With MEASURE, also raise `own` to its amax."""
    row, column = block_of(0, TILE)[:, None], block_of(1, TILE)[None, :]
    group, inside = tl.program_id(2).to(tl.int64) * rows * columns, (row < rows) & (column < columns)
    tile, known = load_wide(x, group + row * columns + column, inside), tl.load(amax)
    if MEASURE:
        _raise_to(own, tile)
    divisor = tl.maximum(known * TO_FACTOR, _TINY)
    rounded = tl.clamp(tile * (1.0 / divisor), -LARGEST, LARGEST).to(values.dtype.element_ty)
    tl.store(values + group + row * columns + column, rounded, mask=inside)
    tl.store(transposed + group + column * rows + row, rounded, mask=inside)
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        tl.store(factor, tl.where(_is_finite(known), divisor, float("nan")))


@triton.jit
def note_kernel(amax, factor, checked, seen, ROLE: tl.constexpr):
    """Record a finite amax in `seen`, and copy the factor to `checked`, or NaN if the amax is not finite."""
    own = tl.load(amax)
    tl.store(seen + ROLE, tl.maximum(tl.load(seen + ROLE), tl.where(_is_finite(own), own, 0.0)))
    tl.store(checked, tl.where(_is_finite(own), tl.load(factor), float("nan")))


def quantize(x: Tensor, amax: Tensor | None, dtype: torch.dtype, to_factor: float) -> list[Tensor]:
    """Give the FP8 values, their transposes, the factor and the amax of `x`. The factor is `amax * to_factor`."""
    groups, rows, columns = x.shape
    own = x.new_zeros((), dtype=torch.float32)  # the amax of `x`
    results = [x.new_empty(x.shape, dtype=dtype), x.new_empty(x.mT.shape, dtype=dtype), torch.empty_like(own), own]
    if amax is None:
        launch(amax_kernel, (triton.cdiv(x.numel(), _BLOCK["BLOCK"]),), x, own, x.numel(), **_BLOCK)
    grid = (triton.cdiv(rows, _TILE["TILE"]), triton.cdiv(columns, _TILE["TILE"]), groups)
    settings = {"TO_FACTOR": to_factor, "LARGEST": torch.finfo(dtype).max, "MEASURE": amax is not None}
    launch(cast_kernel, grid, x, own if amax is None else amax, *results, rows, columns, **settings, **_TILE)
    return results


def record_amax(seen: list[Tensor], role: int, amax: Tensor, factor: Tensor) -> Tensor:
    """Record `amax` in each of `seen`, and give the factor, or NaN if the amax is not finite."""
    checked = torch.empty_like(factor)
    for table in seen:
        launch(note_kernel, (1,), amax, factor, checked, table, ROLE=role, num_warps=1)
    return checked
