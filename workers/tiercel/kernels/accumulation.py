"""Gradients that are added to their sum by the kernel that computes them.

Autograd would write each one out, and it or Megatron would then read it and add it. A weight's sum is the step's,
in fp32. An input's is over the products that read it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tiercel.kernels.matmul import add_matmul, matmul_into, operand


class MainGrad(NamedTuple):
    total: Tensor  # fp32, shaped like the weight
    receipt: Tensor  # a scalar leaf, which gets a gradient in the weight's place once all has been added


@torch.library.custom_op("tiercel::accumulate", mutates_args=())
def _accumulate(total: Tensor, grad: Tensor, x: Tensor, rows: list[int]) -> Tensor:
    """torch.compile allows no declared write in a backward pass. This one is safe to hide: no graph reads `total`,
    and the result, which means nothing, keeps the call alive."""
    matrices = total.data.view(len(rows), *total.shape[-2:])
    for matrix, own_grad, own_x in zip(matrices, operand(grad).split(rows), operand(x).split(rows), strict=True):
        if len(own_x):
            add_matmul(matrix, own_grad.T, own_x)
    return total.new_empty(())


_accumulate.register_fake(lambda total, *_: total.new_empty(()))


def _multiplied_in(x: Tensor) -> torch.dtype:
    device = x.device.type
    is_autocast = not x.is_cpu and torch.is_autocast_enabled(device)  # a CPU multiplies in fp32 all the same
    return torch.get_autocast_dtype(device) if is_autocast else x.dtype


class _AccumulateWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, total: Tensor, receipt: Tensor, rows: list[int] | None) -> Tensor:
        ctx.save_for_backward(x, total)
        ctx.rows, ctx.dtype = rows, _multiplied_in(output)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, total = ctx.saved_tensors
        x, flat = x.flatten(0, -2).to(ctx.dtype), grad.flatten(0, -2).to(ctx.dtype)
        return grad, None, None, _accumulate(total, flat, x, ctx.rows or [x.shape[0]]), None


def accumulating(output: Tensor, x: Tensor, sink: MainGrad, rows: list[int] | None = None) -> Tensor:
    """`output` is the product of `x` and the detached weight."""
    return _AccumulateWeightGradient.apply(output, x.detach(), *sink, rows)


@torch.library.custom_op("tiercel::input_gradient", mutates_args=())
def _input_gradient(grads: list[Tensor], weights: list[Tensor], rows: list[int] | None) -> Tensor:
    """An operator, because torch.compile would take the sum out of the products again."""
    operands = [(operand(grad), operand(weight)) for grad, weight in zip(grads, weights, strict=True)]
    total = operands[0][0].new_empty(len(grads[0]), weights[0].shape[-1])
    for index, (grad, weight) in enumerate(operands):
        matmul_into(total, grad, weight, rows, adds=index > 0)
    return total.to(grads[0].dtype)


_input_gradient.register_fake(lambda grads, weights, _: grads[0].new_empty(grads[0].shape[0], weights[0].shape[-1]))


class _SumInputGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: list[int] | None, *weights_and_outputs: Tensor) -> tuple[Tensor, ...]:
        count = len(weights_and_outputs) // 2
        ctx.save_for_backward(*weights_and_outputs[:count])
        ctx.rows, ctx.dtype = rows, _multiplied_in(x)
        return tuple(output.view_as(output) for output in weights_and_outputs[count:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        flat = [grad.flatten(0, -2).to(ctx.dtype) for grad in grads]
        d_x = _input_gradient(flat, [weight.to(ctx.dtype) for weight in ctx.saved_tensors], ctx.rows)
        return d_x.unflatten(0, grads[0].shape[:-1]).to(grads[0].dtype), None, *[None] * len(grads), *grads


def sharing_input(
    outputs: Sequence[Tensor], x: Tensor, weights: Sequence[Tensor], rows: list[int] | None = None
) -> list[Tensor]:
    """`outputs` are the products of the detached `x` with each of `weights`."""
    return list(_SumInputGradients.apply(x, rows, *[weight.detach() for weight in weights], *outputs))


class _AccumulatedLookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, total: Tensor, receipt: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.total = total  # not among the saved tensors, which nothing may change: the head adds to it meanwhile
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ids, rows = ctx.saved_tensors[0].flatten(), grad.flatten(0, -2).float()
        # Each of the two sums a repeated token's rows in a fixed order on its own device only.
        if rows.is_cpu:
            ctx.total.index_add_(0, ids, rows)
        else:
            ctx.total.index_put_((ids,), rows, accumulate=True)
        return None, None, None, rows.new_empty(())


def accumulated_look_up(ids: Tensor, weight: Tensor, sink: MainGrad) -> Tensor:
    """The rows of an embedding. Its backward pass touches those alone, where autograd would write all the others."""
    return _AccumulatedLookUp.apply(ids, weight.detach(), *sink)
