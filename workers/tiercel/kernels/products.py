"""Matrix products that are fast in half precision on every device.

Many CPUs multiply half-precision matrices dozens of times slower than fp32. There the rounded operands are
multiplied in fp32 and the result is rounded, which is also what tensor cores do.
"""

import torch
from torch import Tensor


def operand(tensor: Tensor) -> Tensor:
    """`tensor` in the type that its device multiplies in."""
    return tensor.float() if tensor.is_cpu and tensor.element_size() < 4 else tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide_bias = None if bias is None else operand(bias)
    return torch.nn.functional.linear(operand(x), operand(weight), wide_bias).to(x.dtype)


def block_diagonal_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x: [..., blocks * side]; weight: [blocks, side in, side out]; bias: [blocks, side]."""
    by_block = x.reshape(-1, *bias.shape).transpose(0, 1)
    product = torch.baddbmm(operand(bias)[:, None], operand(by_block), operand(weight))
    return product.transpose(0, 1).to(x.dtype).reshape(x.shape)


def grouped_linear(x: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
    """x: [rows, inputs], whose first rows[0] rows meet weight[0], and so on. weight: [groups, outputs, inputs]."""
    if len(set(rows)) == 1:
        by_group = operand(x).view(len(rows), rows[0], x.shape[1])
        return torch.bmm(by_group, operand(weight).mT).flatten(0, 1).to(x.dtype)
    return torch.cat([linear(part, matrix) for part, matrix in zip(x.split(rows), weight.unbind(), strict=True)])
