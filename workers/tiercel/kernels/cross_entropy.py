"""The tied head, its soft cap and the cross-entropy, a few tokens at a time so the logits are never all held.

hidden: [tokens, width]. weight: [vocabulary, width]. labels: [tokens]; a negative label has no loss.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tiercel.kernels.products import at_least_fp32, linear, operand

# Logits per chunk. A CPU wants them in its cache; a GPU wants few passes over the weight's gradient.
_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**28}
_MIN_CHUNK_TOKENS = 64


@dataclass(frozen=True)
class Head:
    soft_cap: float | None
    vocabulary: int
    first_token: int = 0  # the id of the weight's first row
    group: dist.ProcessGroup | None = None  # the ranks that hold the other rows


def capped_logits(hidden: Tensor, weight: Tensor, soft_cap: float | None) -> Tensor:
    logits = at_least_fp32(linear(hidden, weight))
    return soft_cap * torch.tanh(logits / soft_cap) if soft_cap else logits


def cross_entropy_reference(hidden: Tensor, weight: Tensor, labels: Tensor, soft_cap: float | None) -> Tensor:
    logits = capped_logits(hidden, weight, soft_cap)
    return torch.nn.functional.cross_entropy(logits, labels.clamp(min=-1), reduction="none", ignore_index=-1)


def _chunked(
    hidden: Tensor, weight: Tensor, labels: Tensor, head: Head, d_losses: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The losses and, given their gradient, those of `hidden` and `weight` (else empty tensors)."""
    dtype, wide = hidden.dtype, torch.promote_types(hidden.dtype, torch.float32)
    hidden, weight = operand(hidden), operand(weight)
    losses = hidden.new_empty(len(hidden), dtype=wide)
    d_hidden = hidden.new_empty(0 if d_losses is None else hidden.shape)
    d_weight = weight.new_zeros(0 if d_losses is None else weight.shape, dtype=wide)
    rows = labels[:, None] - head.first_token
    is_here = ((rows >= 0) & (rows < len(weight))).to(wide)
    rows = rows.clamp(0, len(weight) - 1)
    counts = labels >= 0

    ranks = head.group.size() if head.group else 1
    chunk_tokens = max(_MIN_CHUNK_TOKENS, _CHUNK_LOGITS[hidden.device.type] * ranks // head.vocabulary)
    for start in range(0, len(hidden), chunk_tokens):
        chunk = slice(start, start + chunk_tokens)
        logits = (hidden[chunk] @ weight.T).to(dtype).to(wide)
        if head.soft_cap:
            tanh = logits.div_(head.soft_cap).tanh_()
            logits = tanh * head.soft_cap
        peak = _combine(logits.amax(1, keepdim=True), dist.ReduceOp.MAX, head)
        target = logits.sub_(peak).gather(1, rows[chunk]) * is_here[chunk]
        total, target = _combine(torch.stack([logits.exp_().sum(1, keepdim=True), target]), dist.ReduceOp.SUM, head)
        losses[chunk] = (total.log() - target)[:, 0] * counts[chunk]
        if d_losses is None:
            continue

        scale = (d_losses[chunk] * counts[chunk])[:, None]
        d_logits = logits.mul_(scale / total).scatter_add_(1, rows[chunk], -scale * is_here[chunk])
        if head.soft_cap:
            torch.ops.aten.tanh_backward.grad_input(d_logits, tanh, grad_input=d_logits)
        d_logits = operand(d_logits.to(dtype))
        torch.mm(d_logits, weight, out=d_hidden[chunk])
        if d_logits.dtype == wide:
            d_weight.addmm_(d_logits.T, hidden[chunk])
        else:
            d_weight += d_logits.T @ hidden[chunk]
    return losses, d_hidden, d_weight


def _combine(values: Tensor, operation: Any, head: Head) -> Tensor:
    if head.group is not None:
        dist.all_reduce(values, operation, head.group)
    return values


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: Head) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(hidden, weight, labels)
        return _chunked(hidden, weight, labels, head, None)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        return *_chunked(hidden, weight, labels, ctx.head, grad)[1:], None, None


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: Head) -> Tensor:
        losses, *gradients = _chunked(hidden, weight, labels, head, torch.ones_like(labels, dtype=torch.float32))
        ctx.save_for_backward(*gradients)
        return losses.sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight = ctx.saved_tensors
        return d_hidden * grad, d_weight.mul_(grad), None, None


def _autocast_type(tensor: Tensor) -> torch.dtype | None:
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def token_losses(hidden: Tensor, weight: Tensor, labels: Tensor, head: Head) -> Tensor:
    """The loss of each token. The backward pass computes the logits a second time."""
    return _TokenLosses.apply(hidden, weight, labels, head)


def summed_loss(hidden: Tensor, weight: Tensor, labels: Tensor, head: Head) -> Tensor:
    """`token_losses(...).sum()`, with the gradients taken while each chunk's logits are at hand."""
    needs_loss_scale = torch.float16 in (hidden.dtype, _autocast_type(hidden))  # which only the backward pass knows
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad) and not needs_loss_scale:
        return _SummedLoss.apply(hidden, weight, labels, head)
    return token_losses(hidden, weight, labels, head).sum()
