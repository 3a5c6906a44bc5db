"""How tokens reach their experts and come back. An assignment is a row, and rows lie expert after expert.

megatron-core's dispatchers wait for the device up to nine times in a layer, sum with atomics, and overlap nothing
without Transformer Engine. These read the sizes once, or never where they are padded, and only ever gather.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from numpy.typing import NDArray
from torch import Tensor

from tiercel.distributed.all_to_all import Exchange
from tiercel.distributed.groups import Alone, Group, Groups
from tiercel.kernels.matmul import operand

Counts = NDArray[np.int64]
Experts = Callable[[Tensor, list[int], Tensor], Tensor]  # is given rows, how many each expert has, and their weights


def _ranges(starts: Counts, lengths: Counts, device: torch.device) -> Tensor:
    """All of them end to end. The host sends only their ends."""
    starts, lengths, total = starts.flatten(), lengths.flatten(), int(lengths.sum())
    table = torch.from_numpy(np.stack([starts - _starts(lengths), lengths])).to(device, non_blocking=True)
    return table[0].repeat_interleave(table[1], output_size=total) + torch.arange(total, device=device)


def _starts(lengths: Counts) -> Counts:
    return lengths.cumsum().reshape(lengths.shape) - lengths


class _Permute(torch.autograd.Function):
    """From tokens to rows. Its backward pass is `_Unpermute`, and the reverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor, is_taken: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places, is_taken)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Unpermute.apply(grad, *ctx.saved_tensors), None, None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor, is_taken: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places, is_taken)
        if not len(rows):
            return rows.new_zeros(len(places), rows.shape[1])
        terms = operand(rows.detach()).contiguous()  # a CPU's own bf16 sum rounds every tie away from zero
        sums = torch.nn.functional.embedding_bag(places, terms, mode="sum", per_sample_weights=is_taken.to(terms.dtype))
        return sums.to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Permute.apply(grad, *ctx.saved_tensors), None, None, None


class _Rows(NamedTuple):
    """A row that only pads has a token that its expert did not take, and so a weight of 0."""

    weights: Tensor  # [rows]
    tokens: Tensor  # [rows]
    places: Tensor  # [tokens, top k]: each token's rows
    is_taken: Tensor  # [tokens, top k]

    @classmethod
    def of(cls, weights: Tensor, taken: Tensor, counts: Counts, top_k: int) -> "_Rows":
        """counts: [portions, experts], the rows in their order."""
        (size, experts), device = taken.shape, taken.device
        marks = taken.to(torch.int8)
        queues = marks.T.argsort(dim=1, descending=True, stable=True)  # [experts, tokens]: those taken come first
        entries = _ranges(size * np.arange(experts) + counts.cumsum(0) - counts, counts, device)
        tokens = queues.flatten().index_select(0, entries)
        cells = tokens * experts + entries // size
        rows = torch.zeros_like(taken, dtype=torch.int64)
        rows.view(-1).scatter_(0, cells, torch.arange(len(cells), device=device))
        own = marks.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        return cls(weights.flatten().index_select(0, cells), tokens, rows.gather(1, own), taken.gather(1, own))

    def spread(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, *self[1:])

    def collect(self, rows: Tensor) -> Tensor:
        return _Unpermute.apply(rows, *self[1:])


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def _by_expert(experts: Experts, x: Tensor, weights: Tensor, counts: Counts) -> Tensor:
    """counts: [senders, experts here], as the rows have come and as they leave."""
    if 1 in counts.shape:
        return experts(x, counts.sum(0).tolist(), weights)
    there, back = _ranges(_starts(counts).T, counts.T, x.device), _ranges(_starts(counts.T).T, counts, x.device)
    output = experts(_Reorder.apply(x, there, back), counts.sum(0).tolist(), _Reorder.apply(weights, there, back))
    return _Reorder.apply(output, back, there)


def _gathered(group: Group, sizes: list[int] | None, *tensors: Tensor) -> Sequence[Tensor]:
    if group.size() == 1:
        return tensors
    return [gather_from_sequence_parallel_region(x, group=group, output_split_sizes=sizes) for x in tensors]


def _summed(group: Group, sizes: list[int] | None, x: Tensor) -> Tensor:
    return x if group.size() == 1 else reduce_scatter_to_sequence_parallel_region(x, group, sizes)


def _everyones_counts(taken: Tensor, slots: int | None, group: Group) -> Counts:
    """[ranks, experts]."""
    if slots is not None:
        return np.full((group.size(), taken.shape[1]), slots)
    counts = taken.sum(0)
    if group.size() > 1:
        own, counts = counts, counts.new_empty(group.size() * len(counts))
        dist.all_gather_into_tensor(counts, own, group)
    return counts.cpu().numpy().reshape(group.size(), -1)


class Dispatch(NamedTuple):
    """Each method takes x: [tokens, width], with `weights` and `taken`: [tokens, experts], and gives x's shape."""

    experts: Experts
    groups: Groups
    top_k: int
    portions: int  # of each expert's rows; one is computed while the next travels

    def all_to_all(self, x: Tensor, weights: Tensor, taken: Tensor, slots: int | None) -> Tensor:
        """With `slots`, every rank sends exactly so many rows to every expert."""
        holders, slices = self.groups.expert, self.groups.expert_tensor
        whole = _everyones_counts(taken, slots, self.groups.expert_and_tensor)
        whole = whole.reshape(holders.size(), slices.size(), holders.size(), -1).swapaxes(0, 1)
        # [portions, the sender's slice, its place among the holders, the receiver's, experts there]
        counts = np.diff([whole * end // self.portions for end in range(self.portions + 1)], axis=0).astype(np.int64)
        sent, arriving = counts[:, slices.rank(), holders.rank()], counts[:, :, :, holders.rank()]
        sizes = [
            (own.sum(1).tolist(), come[slices.rank()].sum(1).tolist()) for own, come in zip(sent, arriving, strict=True)
        ]

        rows, lengths = _Rows.of(weights, taken, sent.reshape(self.portions, -1), self.top_k), sent.sum((1, 2)).tolist()
        parts = zip(sizes, _split(rows.spread(x), lengths), _split(rows.weights, lengths), strict=True)
        outward, homeward = [Exchange(holders, *both, *tensors) for both, *tensors in parts], []
        for exchange, both, come in zip(outward, sizes, arriving, strict=True):
            by_slice = None if slots is not None else come.sum((1, 2)).tolist()
            inputs, own_weights = _gathered(slices, by_slice, *exchange.result())
            output = _by_expert(self.experts, inputs, own_weights, come.reshape(-1, come.shape[-1]))
            homeward.append(Exchange(holders, *both[::-1], _summed(slices, by_slice, output)))
        outputs = [exchange.result()[0] for exchange in homeward]
        return rows.collect(torch.cat(outputs) if outputs[1:] else outputs[0])

    def shared_slots(self, x: Tensor, weights: Tensor, taken: Tensor, capacity: int) -> Tensor:
        """Any one stretch of time may fill an expert, so padding each to the capacity would multiply the work.
        Instead every rank sees the whole sequence, and sends its share of each expert's slots."""
        group = self.groups.tp_cp
        x, weights, taken = _gathered(group, None, x, weights, taken)
        own = taken & ((taken.cumsum(0) - 1) % group.size() == group.rank())
        return _summed(group, None, self.all_to_all(x, weights * own, own, -(-capacity // group.size())))

    def all_gather(self, x: Tensor, weights: Tensor, taken: Tensor) -> Tensor:
        group, holders = self.groups.expert_and_tensor, self.groups.expert
        x, *routing = _gathered(group, None, x, weights, taken)
        weights, taken = (each.chunk(holders.size(), dim=1)[holders.rank()].contiguous() for each in routing)
        counts = _everyones_counts(taken, None, Alone())
        rows = _Rows.of(weights, taken, counts, self.top_k)
        return _summed(group, None, rows.collect(self.experts(rows.spread(x), counts[0].tolist(), rows.weights)))


def _split(x: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """`split` would copy even a lone part's gradient."""
    return x.split(lengths) if lengths[1:] else [x]
