"""Weight gradients that their product adds straight onto the step's fp32 sum.

Autograd would write each in the weight's type, and Megatron would then read it and add it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiercel.kernels.products import add_product, operand


class GradientSink(NamedTuple):
    total: Tensor  # fp32, shaped like the weight
    receipt: Tensor  # a scalar leaf, which gets a gradient in the weight's place once all has been added


@torch.library.custom_op("tiercel::accumulate", mutates_args=())
def _accumulate(total: Tensor, grad: Tensor, x: Tensor, rows: list[int]) -> Tensor:
    """torch.compile allows no declared write in a backward pass. This one is safe to hide: no graph reads `total`,
    and the result, which means nothing, keeps the call alive."""
    matrices = total.data.view(len(rows), *total.shape[-2:])
    for matrix, own_grad, own_x in zip(matrices, operand(grad).split(rows), operand(x).split(rows), strict=True):
        if len(own_x):
            add_product(matrix, own_grad.T, own_x)
    return total.new_empty(())


_accumulate.register_fake(lambda total, *_: total.new_empty(()))


class _AccumulateWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, total: Tensor, receipt: Tensor, rows: list[int] | None) -> Tensor:
        ctx.save_for_backward(x, total)
        device = x.device.type
        is_autocast = not x.is_cpu and torch.is_autocast_enabled(device)  # a CPU multiplies in fp32 all the same
        ctx.rows, ctx.dtype = rows, torch.get_autocast_dtype(device) if is_autocast else output.dtype
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, total = ctx.saved_tensors
        x, flat = x.flatten(0, -2).to(ctx.dtype), grad.flatten(0, -2).to(ctx.dtype)
        return grad, None, None, _accumulate(total, flat, x, ctx.rows or [x.shape[0]]), None


def accumulating(output: Tensor, x: Tensor, sink: GradientSink, rows: list[int] | None = None) -> Tensor:
    """`output` is the product of `x` and the detached weight."""
    return _AccumulateWeightGradient.apply(output, x.detach(), *sink, rows)
