"""All-to-alls that run beside other work, in the backward pass too."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tiercel.distributed.groups import Group


@dataclass
class _Transfer:
    group: Group
    sent: list[int]  # rows, to each rank
    received: list[int]
    pending: list[Any] = field(default_factory=list)
    returning: list[tuple[Tensor, ...]] = field(default_factory=list)  # the gradients, while they travel

    def launch(self, tensors: tuple[Tensor, ...], sent: list[int], received: list[int]) -> tuple[Tensor, ...]:
        results = tuple(x.new_empty(sum(received), *x.shape[1:]) for x in tensors)
        self.pending = [
            dist.all_to_all_single(result, x.contiguous(), received, sent, self.group, async_op=True)
            for result, x in zip(results, tensors, strict=True)
        ]
        return results

    def wait(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """On a GPU it is the stream that waits, and not the host."""
        while self.pending:
            self.pending.pop().wait()
        return tensors


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        return transfer.launch(tensors, transfer.sent, transfer.received)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.transfer.wait(ctx.transfer.returning.pop())


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        return transfer.wait(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """What it launches has the shapes of `_Launch`'s inputs, and so goes past autograd."""
        transfer = ctx.transfer
        transfer.returning.append(transfer.launch(grads, transfer.received, transfer.sent))
        return None, *grads


class Exchange:
    """Under way from here until `result`. Autograd undoes the two in reverse, and so overlaps the same work."""

    def __init__(self, group: Group, sent: list[int], received: list[int], *tensors: Tensor) -> None:
        self._transfer = _Transfer(group, sent, received) if group.size() > 1 else None
        self._tensors = _Launch.apply(self._transfer, *tensors) if self._transfer else tensors

    def result(self) -> tuple[Tensor, ...]:
        tensors, self._tensors = self._tensors, ()
        return _Wait.apply(self._transfer, *tensors) if self._transfer else tensors
