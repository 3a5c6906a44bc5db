"""Context parallelism: each rank has one piece of every sample's time, and the pieces lie in the ranks' order."""

import torch
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from tiercel.distributed.groups import Group


def tokens_before(piece: int, count: int | None, rank: int) -> int:
    """How many `with_earlier` adds on that rank."""
    return rank * piece if count is None else min(count, rank * piece)


def with_earlier(x: Tensor, count: int | None, group: Group) -> Tensor:
    """x: [time, ...], behind as many as `count` of the tokens before it, from however many ranks. None: all."""
    if group.size() == 1 or count == 0:
        return x
    piece, rank, ranks = len(x), group.rank(), range(group.size())

    def taken(giver: int, taker: int) -> int:
        between = (taker - giver - 1) * piece
        return max(0, min(piece, tokens_before(piece, count, taker) - between)) if giver < taker else 0

    sent, received = [taken(rank, other) for other in ranks], [taken(other, rank) for other in ranks]
    return torch.cat([all_to_all(group, torch.cat([x[piece - size :] for size in sent]), received, sent), x])
