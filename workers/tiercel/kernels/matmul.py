"""Matmuls that are fast in half precision on every device.

Many CPUs multiply half-precision matrices dozens of times slower than fp32. There the rounded operands are multiplied
in fp32 and the result is rounded, which is also what tensor cores do.
"""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tiercel.kernels.onednn import onednn_linear, suits_onednn


def operand(tensor: Tensor) -> Tensor:
    """Cast a tensor to the dtype that its device multiplies in: fp32 for half precision on a CPU."""
    return tensor.float() if tensor.is_cpu and tensor.element_size() < 4 else tensor


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Upcast half precision to fp32, and leave fp64 as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias` on the device's fastest path, in the dtype of `x`."""
    operands = operand(x), operand(weight)
    multiply = onednn_linear if suits_onednn(*operands) else torch.nn.functional.linear
    return multiply(*operands, None if bias is None else operand(bias)).to(x.dtype)


def linear_into(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """Write `x @ weight.T` to `out`, in the operands' own dtype even under autocast, and with no gradient."""
    if suits_onednn(x, weight):
        out.copy_(onednn_linear(x, weight, None))
    else:
        torch.mm(x, weight.T, out=out)


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 `total`, multiplying in the operands' own dtype even under autocast."""
    widening: dict[str, Any] = {} if left.dtype == torch.float32 else {"out_dtype": torch.float32}
    torch.addmm(total, left, right, out=total, **widening)


def only_group(rows: list[int]) -> int | None:
    """Give the index of the group that has all the rows, if there is one. It then needs no grouped matmul."""
    total = sum(rows)
    return next((group for group, count in enumerate(rows) if count == total), None)


def matmul_into(total: Tensor, left: Tensor, right: Tensor, rows: list[int] | None, *, adds: bool) -> None:
    """Write `left @ right` to `total`, or add it, all in one dtype.

    With `rows`, it is a grouped matmul: `right` has a matrix for each group of so many rows.
    """
    if rows and (group := only_group(rows)) is not None:
        matmul_into(total, left, right[group], None, adds=adds)
    elif rows and len(set(rows)) == 1:
        groups = len(rows), rows[0]
        total.unflatten(0, groups).baddbmm_(left.unflatten(0, groups), right, beta=int(adds))
    elif rows:
        for place, part, matrix in zip(total.split(rows), left.split(rows), right, strict=True):
            place.addmm_(part, matrix, beta=int(adds))
    elif suits_onednn(left, right.T):
        result = onednn_linear(left, right.T, None)
        if adds:
            total.add_(result)
        else:
            total.copy_(result)
    else:
        total.addmm_(left, right, beta=int(adds))


def linear_onto(base: Tensor, x: Tensor, weight: Tensor, *, beta: float, alpha: float = 1.0) -> Tensor:
    """Compute `beta * base + alpha * x @ weight.T`, in the operands' own dtype and with no gradient."""
    if suits_onednn(x, weight):
        return onednn_linear(x, weight, None).mul_(alpha).add_(base, alpha=beta)
    return torch.addmm(base, x, weight.T, beta=beta, alpha=alpha)


def block_diagonal_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Multiply by a block-diagonal matrix, and add the bias.

    x: [..., blocks * side]. weight: [blocks, side in, side out]. bias: [blocks, side].
    """
    by_block = x.reshape(-1, *bias.shape).transpose(0, 1)
    output = torch.baddbmm(operand(bias)[:, None], operand(by_block), operand(weight))
    return output.transpose(0, 1).to(x.dtype).reshape(x.shape)


def grouped_linear_reference(x: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
    """Compute a grouped matmul plainly: the first rows[0] rows of `x` by weight[0], and so on.

    x: [rows, inputs]. weight: [groups, outputs, inputs].
    """
    return torch.cat([linear(part, matrix) for part, matrix in zip(x.split(rows), weight.unbind(), strict=True)])


class _MatmulPerGroup(torch.autograd.Function):
    """One matmul for each group, each writing into its slice, where autograd would concatenate by copying."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
        ctx.rows = rows
        ctx.save_for_backward(x, weight)
        out = x.new_empty(len(x), weight.shape[1])
        for part, matrix, place in zip(x.split(rows), weight, out.split(rows), strict=True):
            torch.mm(part, matrix.T, out=place)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x = x.new_empty(x.shape)
        d_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        groups = zip(x.split(ctx.rows), d_x.split(ctx.rows), grad.split(ctx.rows), strict=True)
        for group, (part, d_part, d_out) in enumerate(groups):
            torch.mm(d_out, weight[group], out=d_part)
            if d_weight is not None:
                torch.mm(d_out.T, part, out=d_weight[group])
        return d_x, d_weight, None


def grouped_in_one_kernel(x: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
    """Compute a grouped matmul with torch's `grouped_mm`."""
    ends = torch.tensor(list(accumulate(rows)), dtype=torch.int32).to(x.device, non_blocking=True)
    transposed = weight.mT
    if transposed.requires_grad and 0 in rows:
        # On Blackwell, torch leaves an empty group's weight gradient uninitialised.
        is_empty = (ends.diff(prepend=ends.new_zeros(1)) == 0)[:, None, None]
        transposed.register_hook(lambda grad: grad.masked_fill(is_empty, 0))
    return torch.nn.functional.grouped_mm(x.contiguous(), transposed, offs=ends)


def grouped_linear(x: Tensor, weight: Tensor, rows: list[int]) -> Tensor:
    """Compute a grouped matmul (grouped GEMM) on the fastest path that the sizes and the device allow."""
    if (group := only_group(rows)) is not None:
        return linear(x, weight[group])
    if len(set(rows)) == 1:
        by_group = operand(x).view(len(rows), rows[0], x.shape[1])
        return torch.bmm(by_group, operand(weight).mT).flatten(0, 1).to(x.dtype)
    is_aligned = not (weight.shape[1] % 8 or weight.shape[2] % 8 or weight.data_ptr() % 16)
    is_recent_gpu = not x.is_cpu and torch.cuda.get_device_capability(x.device)[0] >= 9
    if is_recent_gpu and x.dtype == torch.bfloat16 and is_aligned:
        return grouped_in_one_kernel(x, weight, rows)
    if torch.is_autocast_enabled(x.device.type):  # which leaves matmuls with `out` alone
        return grouped_linear_reference(x, weight, rows)
    return _MatmulPerGroup.apply(operand(x), operand(weight), rows).to(x.dtype)
