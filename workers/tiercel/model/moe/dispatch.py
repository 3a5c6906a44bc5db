"""The token dispatcher: permute tokens to their experts, and unpermute the outputs.

A row is one token's assignment to one expert, and rows are sorted by expert. EP is expert parallelism, and ETP is
tensor parallelism within an expert.

megatron-core's dispatchers make up to nine host-device syncs in a layer, sum with atomics, and overlap nothing without
Transformer Engine. These make one sync, or none where the sizes are padded, and only ever gather.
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
    """Concatenate the ranges of indices with these starts and lengths. Only those are copied to the device."""
    starts, lengths = starts.flatten(), lengths.flatten()
    total = int(lengths.sum())
    table = torch.from_numpy(np.stack([starts - _starts(lengths), lengths])).to(device, non_blocking=True)
    return table[0].repeat_interleave(table[1], output_size=total) + torch.arange(total, device=device)


def _starts(lengths: Counts) -> Counts:
    return lengths.cumsum().reshape(lengths.shape) - lengths


class _Permute(torch.autograd.Function):
    """Gathers tokens into rows. Its backward pass is `_Unpermute`, and the reverse."""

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


class _Permutation(NamedTuple):
    """The map between tokens and rows. A padding row has a token that its expert did not take, and so a weight of 0."""

    weights: Tensor  # [rows]
    tokens: Tensor  # [rows]
    places: Tensor  # [tokens, top k]: each token's rows
    is_taken: Tensor  # [tokens, top k]

    @classmethod
    def of(cls, weights: Tensor, taken: Tensor, counts: Counts, top_k: int) -> "_Permutation":
        """Build the map for `counts` [chunks, experts], the numbers of rows in their order."""
        size, experts = taken.shape
        device = taken.device
        marks = taken.to(torch.int8)
        queues = marks.T.argsort(dim=1, descending=True, stable=True)  # [experts, tokens]: those taken come first
        entries = _ranges(size * np.arange(experts) + counts.cumsum(0) - counts, counts, device)
        tokens = queues.flatten().index_select(0, entries)
        cells = tokens * experts + entries // size
        rows = torch.zeros_like(taken, dtype=torch.int64)
        rows.view(-1).scatter_(0, cells, torch.arange(len(cells), device=device))
        own = marks.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        return cls(weights.flatten().index_select(0, cells), tokens, rows.gather(1, own), taken.gather(1, own))

    def permute(self, x: Tensor) -> Tensor:
        """Copy each token to its rows."""
        return _Permute.apply(x, self.tokens, self.places, self.is_taken)

    def unpermute(self, rows: Tensor) -> Tensor:
        """Sum each token's rows."""
        return _Unpermute.apply(rows, self.tokens, self.places, self.is_taken)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def _by_expert(experts: Experts, x: Tensor, weights: Tensor, counts: Counts) -> Tensor:
    """Run the experts on rows that are sorted by sender, and keep that order. counts: [senders, local experts]."""
    if 1 in counts.shape:
        return experts(x, counts.sum(0).tolist(), weights)
    there = _ranges(_starts(counts).T, counts.T, x.device)
    back = _ranges(_starts(counts.T).T, counts, x.device)
    output = experts(_Reorder.apply(x, there, back), counts.sum(0).tolist(), _Reorder.apply(weights, there, back))
    return _Reorder.apply(output, back, there)


def _all_gather(group: Group, sizes: list[int] | None, *tensors: Tensor) -> Sequence[Tensor]:
    if group.size() == 1:
        return tensors
    return [gather_from_sequence_parallel_region(x, group=group, output_split_sizes=sizes) for x in tensors]


def _reduce_scatter(group: Group, sizes: list[int] | None, x: Tensor) -> Tensor:
    return x if group.size() == 1 else reduce_scatter_to_sequence_parallel_region(x, group, sizes)


def _gather_expert_counts(taken: Tensor, slots: int | None, group: Group) -> Counts:
    """Count each rank's rows for each expert, [ranks, experts]. Without `slots`, this is a host-device sync."""
    if slots is not None:
        return np.full((group.size(), taken.shape[1]), slots)
    counts = taken.sum(0)
    if group.size() > 1:
        own = counts
        counts = own.new_empty(group.size() * len(own))
        dist.all_gather_into_tensor(counts, own, group)
    return counts.cpu().numpy().reshape(group.size(), -1)


class Dispatch(NamedTuple):
    """The ways to send tokens to their experts and combine the outputs.

    Each method takes x [tokens, width], with `weights` and `taken` [tokens, experts], and gives the shape of `x`.
    """

    experts: Experts
    groups: Groups
    top_k: int
    chunks: int  # of each expert's rows; computing one overlaps the next one's all-to-all

    def all_to_all(self, x: Tensor, weights: Tensor, taken: Tensor, slots: int | None) -> Tensor:
        """Dispatch and combine with all-to-alls. With `slots`, each rank sends exactly so many rows to each expert."""
        ep, etp = self.groups.expert, self.groups.expert_tensor
        whole = _gather_expert_counts(taken, slots, self.groups.expert_and_tensor)
        whole = whole.reshape(ep.size(), etp.size(), ep.size(), -1).swapaxes(0, 1)
        # [chunks, the sender's ETP rank, the sender's EP rank, the receiver's EP rank, its local experts]
        counts = np.diff([whole * end // self.chunks for end in range(self.chunks + 1)], axis=0).astype(np.int64)
        sent = counts[:, etp.rank(), ep.rank()]
        arriving = counts[:, :, :, ep.rank()]
        send_sizes = sent.sum(2).tolist()  # [chunks, EP ranks]
        receive_sizes = arriving[:, etp.rank()].sum(2).tolist()

        permutation = _Permutation.of(weights, taken, sent.reshape(self.chunks, -1), self.top_k)
        lengths = sent.sum((1, 2)).tolist()
        chunk_rows = _split(permutation.permute(x), lengths)
        chunk_weights = _split(permutation.weights, lengths)
        dispatches = [
            Exchange(ep, send_sizes[chunk], receive_sizes[chunk], chunk_rows[chunk], chunk_weights[chunk])
            for chunk in range(self.chunks)
        ]
        combines = []
        for chunk, dispatch in enumerate(dispatches):
            received = arriving[chunk]
            etp_sizes = None if slots is not None else received.sum((1, 2)).tolist()
            inputs, own_weights = _all_gather(etp, etp_sizes, *dispatch.result())
            output = _by_expert(self.experts, inputs, own_weights, received.reshape(-1, received.shape[-1]))
            output = _reduce_scatter(etp, etp_sizes, output)
            combines.append(Exchange(ep, receive_sizes[chunk], send_sizes[chunk], output))
        outputs = [combine.result()[0] for combine in combines]
        return permutation.unpermute(torch.cat(outputs) if len(outputs) > 1 else outputs[0])

    def shared_slots(self, x: Tensor, weights: Tensor, taken: Tensor, capacity: int) -> Tensor:
        """Dispatch with padding to the capacity, where the sequence is sharded over tensor or context ranks.

        Any one sequence shard may fill an expert, so padding each to the capacity would multiply the work. Instead
        every rank gathers the whole sequence, and sends its share of each expert's slots.
        """
        group = self.groups.tp_cp
        x, weights, taken = _all_gather(group, None, x, weights, taken)
        own = taken & ((taken.cumsum(0) - 1) % group.size() == group.rank())
        return _reduce_scatter(group, None, self.all_to_all(x, weights * own, own, -(-capacity // group.size())))

    def all_gather(self, x: Tensor, weights: Tensor, taken: Tensor) -> Tensor:
        """All-gather the tokens, run the local experts on theirs, and reduce-scatter the outputs."""
        group, ep = self.groups.expert_and_tensor, self.groups.expert
        x, *routing = _all_gather(group, None, x, weights, taken)
        weights, taken = (each.chunk(ep.size(), dim=1)[ep.rank()].contiguous() for each in routing)
        counts = _gather_expert_counts(taken, None, Alone())
        permutation = _Permutation.of(weights, taken, counts, self.top_k)
        output = self.experts(permutation.permute(x), counts[0].tolist(), permutation.weights)
        return _reduce_scatter(group, None, permutation.unpermute(output))


def _split(x: Tensor, lengths: list[int]) -> Sequence[Tensor]:
    """Split into parts. `Tensor.split` would copy the gradient even of a single part."""
    return x.split(lengths) if len(lengths) > 1 else [x]
