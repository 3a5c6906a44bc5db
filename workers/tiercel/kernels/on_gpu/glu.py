# mypy: disable-error-code="no-untyped-def"
"""GeGLU and SwiGLU with their inputs' biases. The backward kernel also sums the biases' gradients.

torch.compile fuses the same arithmetic, but reads both gradients once more for those sums.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tiercel.kernels.on_gpu.common import block_of, gelu_and_slope, launch, load_wide, sigmoid

_TILE: dict[str, Any] = {"TILE_ROWS": 16, "TILE_WIDTH": 128, "num_warps": 4}
_TILES_PER_SUM = 8  # so the partial sums add under 1% to the bytes that the backward pass moves


@triton.jit
def _activation_and_slope(x, IS_GELU: tl.constexpr):
    if IS_GELU:
        return gelu_and_slope(x)
    opened = sigmoid(x)
    return x * opened, opened + x * opened * (1.0 - opened)


@triton.jit
def forward_kernel(
    gate, up, gate_bias, up_bias, out, tokens, width,
    IS_GELU: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Compute one tile of the output."""
    rows, columns = block_of(0, TILE_ROWS)[:, None], block_of(1, TILE_WIDTH)[None, :]
    at, inside = rows * width + columns, (rows < tokens) & (columns < width)
    own_gate = load_wide(gate, at, inside) + load_wide(gate_bias, columns, columns < width)
    own_up = load_wide(up, at, inside) + load_wide(up_bias, columns, columns < width)
    tl.store(out + at, _activation_and_slope(own_gate, IS_GELU)[0] * own_up, mask=inside)


@triton.jit
def backward_kernel(
    gate, up, gate_bias, up_bias, grad, d_gate, d_up, d_biases, tokens, width,
    IS_GELU: tl.constexpr, TILES: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Compute the gradients of a column of tiles, and its part of the biases'."""
    part, columns = tl.program_id(0).to(tl.int64), block_of(1, TILE_WIDTH)[None, :]
    gate_offset = load_wide(gate_bias, columns, columns < width)
    up_offset = load_wide(up_bias, columns, columns < width)
    gate_sum, up_sum = tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32), tl.zeros([TILE_ROWS, TILE_WIDTH], tl.float32)
    for tile in range(TILES):
        rows = (part * TILES + tile) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        at, inside = rows * width + columns, (rows < tokens) & (columns < width)
        opened, slope = _activation_and_slope(load_wide(gate, at, inside) + gate_offset, IS_GELU)
        own_grad = load_wide(grad, at, inside)
        to_gate, to_up = own_grad * slope * (load_wide(up, at, inside) + up_offset), own_grad * opened
        tl.store(d_gate + at, to_gate, mask=inside)
        tl.store(d_up + at, to_up, mask=inside)
        gate_sum += to_gate
        up_sum += to_up
    tl.store(d_biases + 2 * part * width + columns, tl.sum(gate_sum, 0)[None, :], mask=columns < width)
    tl.store(d_biases + (2 * part + 1) * width + columns, tl.sum(up_sum, 0)[None, :], mask=columns < width)


def _grid(x: Tensor, tiles: int) -> tuple[int, int]:
    return triton.cdiv(len(x), tiles * _TILE["TILE_ROWS"]), triton.cdiv(x.shape[1], _TILE["TILE_WIDTH"])


def biased_forward(gate: Tensor, up: Tensor, gate_bias: Tensor, up_bias: Tensor, activation: str) -> Tensor:
    """Compute activation(gate + gate_bias) * (up + up_bias). gate, up: [tokens, width]."""
    out = torch.empty_like(up)
    tensors = gate, up, gate_bias, up_bias, out
    launch(forward_kernel, _grid(up, 1), *tensors, *up.shape, IS_GELU=activation == "gelu", **_TILE)
    return out


def biased_backward(
    gate: Tensor, up: Tensor, gate_bias: Tensor, up_bias: Tensor, grad: Tensor, activation: str
) -> list[Tensor]:
    """Give the gradients of `gate` and `up`, and those of the biases as [2, width]."""
    grid = _grid(up, _TILES_PER_SUM)
    d_gate, d_up = torch.empty_like(gate), torch.empty_like(up)
    d_biases = up.new_empty(grid[0], 2, up.shape[1], dtype=torch.float32)
    tensors = gate, up, gate_bias, up_bias, grad, d_gate, d_up, d_biases
    launch(backward_kernel, grid, *tensors, *up.shape, IS_GELU=activation == "gelu", TILES=_TILES_PER_SUM, **_TILE)
    return [d_gate, d_up, d_biases.sum(0)]
