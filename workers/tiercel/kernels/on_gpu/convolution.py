# mypy: disable-error-code="no-untyped-def"
"""The masked convolution. Rows are tokens in (time, batch) order, so a lag of one step is `batch` rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import block_of, launch, load_wide

_TILE = {"TILE_ROWS": 64, "TILE_WIDTH": 64, "num_warps": 8}


@triton.jit
def forward_kernel(
    x, taps, bias, positions, out, tokens, batch, width,
    TAPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Convolve one tile of tokens and channels."""
    rows, channels = block_of(0, TILE_ROWS)[:, None], block_of(1, TILE_WIDTH)[None, :]
    inside, position = (rows < tokens) & (channels < width), tl.load(positions + rows, mask=rows < tokens, other=0)
    total = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32) + load_wide(bias, channels, channels < width)
    for lag in tl.static_range(TAPS):
        reaches = inside & (position >= lag) & (rows >= lag * batch)
        earlier = load_wide(x, (rows - lag * batch) * width + channels, reaches)
        total += earlier * load_wide(taps, lag * width + channels, channels < width)
    tl.store(out + rows * width + channels, total, mask=inside)


@triton.jit
def backward_kernel(
    x, taps, positions, grad, d_x, d_taps, tokens, batch, width,
    TAPS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the input's gradient, and its part of the taps' and the bias's."""
    rows, channels = block_of(0, TILE_ROWS)[:, None], block_of(1, TILE_WIDTH)[None, :]
    inside = (rows < tokens) & (channels < width)
    own, total = load_wide(x, rows * width + channels, inside), tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    d_taps += tl.program_id(0).to(tl.int64) * (TAPS + 1) * width + channels
    for lag in tl.static_range(TAPS):
        later = rows + lag * batch
        reaches = inside & (tl.load(positions + later, mask=later < tokens, other=-1) >= lag)
        reaching = load_wide(grad, later * width + channels, reaches)
        total += reaching * load_wide(taps, lag * width + channels, channels < width)
        tl.store(d_taps + lag * width, tl.sum(reaching * own, 0)[None, :], mask=channels < width)
        if lag == 0:
            tl.store(d_taps + TAPS * width, tl.sum(reaching, 0)[None, :], mask=channels < width)
    tl.store(d_x + rows * width + channels, total, mask=inside)


def _grid(x: Tensor) -> tuple[int, int]:
    return triton.cdiv(x.shape[0] * x.shape[1], _TILE["TILE_ROWS"]), triton.cdiv(x.shape[2], _TILE["TILE_WIDTH"])


def forward(x: Tensor, taps: Tensor, bias: Tensor, positions: Tensor) -> Tensor:
    """Convolve `x` with `taps` [lag, width], and add the bias."""
    out = torch.empty_like(x)
    sizes = (positions.numel(), *x.shape[1:])
    launch(forward_kernel, _grid(x), x, taps, bias, positions, out, *sizes, TAPS=len(taps), **_TILE)
    return out


def backward(x: Tensor, taps: Tensor, positions: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Give the gradient of `x`, and that of the taps with the bias's as one more row."""
    d_x = torch.empty_like(x)
    d_taps = taps.new_empty(_grid(x)[0], len(taps) + 1, x.shape[2])  # a partial sum for each tile of rows
    sizes = (positions.numel(), *x.shape[1:])
    launch(backward_kernel, _grid(x), x, taps, positions, grad, d_x, d_taps, *sizes, TAPS=len(taps), **_TILE)
    return d_x, d_taps.sum(0)
