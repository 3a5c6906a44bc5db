"""All-to-alls: of lists of tensors, and asynchronous ones that overlap with compute, in the backward pass too."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tiercel.distributed.groups import Group

Messages = list[tuple[int, Tensor]]  # each tensor with the group's rank at its other end


def exchange_tensors(sent: Messages, received: Messages, group: Group, device: torch.device) -> None:
    """Send some fp32 tensors and fill others, in one collective. Two ranks list what they exchange in one order."""
    own = group.rank()
    kept = ([tensor for rank, tensor in messages if rank == own] for messages in (sent, received))
    for source, target in zip(*kept, strict=True):
        target.copy_(source)
    if group.size() == 1:
        return
    sources, sent_sizes = _by_rank(sent, group)
    targets, received_sizes = _by_rank(received, group)
    outgoing = torch.cat([torch.empty(0, device=device), *(tensor.flatten() for tensor in sources)])
    incoming = torch.empty(sum(received_sizes), device=device)
    dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group)
    for target, values in zip(targets, incoming.split([target.numel() for target in targets]), strict=True):
        target.copy_(values.view(target.shape))


def _by_rank(messages: Messages, group: Group) -> tuple[list[Tensor], list[int]]:
    """Sort the tensors of the other ranks by rank, and count each rank's elements."""
    tensors, sizes = [], [0] * group.size()
    for rank, tensor in sorted(messages, key=lambda message: message[0]):
        if rank != group.rank():
            tensors.append(tensor)
            sizes[rank] += tensor.numel()
    return tensors, sizes


@dataclass
class _Transfer:
    """The state that an all-to-all's launch and wait share, in the forward and the backward pass."""

    group: Group
    sent: list[int]  # rows, to each rank
    received: list[int]  # rows, from each rank
    pending: list[Any] = field(default_factory=list)
    returning: list[tuple[Tensor, ...]] = field(default_factory=list)  # the gradients, while they are in flight

    def launch(self, tensors: tuple[Tensor, ...], sent: list[int], received: list[int]) -> tuple[Tensor, ...]:
        """Start an all-to-all for each tensor, and give the buffers that they will fill."""
        results = tuple(x.new_empty(sum(received), *x.shape[1:]) for x in tensors)
        self.pending = [
            dist.all_to_all_single(result, x.contiguous(), received, sent, self.group, async_op=True)
            for result, x in zip(results, tensors, strict=True)
        ]
        return results

    def wait(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Wait for the pending all-to-alls, and give `tensors` back. On a GPU the stream waits, and not the host."""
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
        """Launch the reverse all-to-all. Its results have the shapes of `_Launch`'s inputs, so they bypass autograd."""
        transfer = ctx.transfer
        transfer.returning.append(transfer.launch(grads, transfer.received, transfer.sent))
        return None, *grads


class Exchange:
    """A differentiable all-to-all that is in flight from its construction until `result`.

    The backward pass launches at `result` and waits at the construction, and so overlaps with the same work.
    """

    def __init__(self, group: Group, sent: list[int], received: list[int], *tensors: Tensor) -> None:
        self._transfer = _Transfer(group, sent, received) if group.size() > 1 else None
        self._tensors = _Launch.apply(self._transfer, *tensors) if self._transfer else tensors

    def result(self) -> tuple[Tensor, ...]:
        """Wait for the received tensors, and give them. Call it once."""
        tensors = self._tensors
        self._tensors = ()
        return _Wait.apply(self._transfer, *tensors) if self._transfer else tensors
