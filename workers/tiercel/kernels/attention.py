"""Local attention: query t sees key j exactly when 0 <= t - j <= min(window, position of t).

query: [time, batch, heads, size]. key, value: [time, batch, groups, size]. positions: [time, batch].
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tiercel.kernels.products import at_least_fp32, operand


def attention_reference(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, window: int) -> Tensor:
    time, _, heads, size = query.shape
    key, value = (at_least_fp32(x).repeat_interleave(heads // x.shape[2], dim=2) for x in (key, value))
    steps = torch.arange(time, device=query.device)
    distance = steps[:, None] - steps
    sees = (distance >= 0) & (distance <= positions.T.clamp(max=window)[:, None, :, None])
    scores = torch.einsum("tbhd,jbhd->bhtj", at_least_fp32(query), key) * size**-0.5
    weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
    return torch.einsum("bhtj,jbhd->tbhd", weights, value).to(query.dtype)


class Band:
    """Cuts time into blocks of queries, each with the stretch of keys that it can reach.

    Work and memory are time x (window + block). One band serves every attention layer of a forward pass.
    """

    def __init__(self, positions: Tensor, window: int, dtype: torch.dtype) -> None:
        self.time, self.batch = positions.shape
        # Smaller blocks waste fewer masked keys, but copy each key more often.
        self.block = min(max(32, 16 * (window // 64)), 256)
        self.lookback = -(-window // 16) * 16  # fused kernels want aligned rows
        if self.time <= self.lookback + self.block:
            self.block, self.lookback = self.time, 0
        self.padding = -self.time % self.block

        steps = torch.arange(self.time, device=positions.device)[:, None]
        # A padding query reaches only itself, which keeps its softmax finite.
        reach = pad(torch.minimum(positions, steps).clamp(max=window), (0, 0, 0, self.padding))
        reach = reach.view(-1, self.block, self.batch).transpose(1, 2).reshape(-1, 1, self.block, 1)
        keys = torch.arange(-self.lookback, self.block, device=positions.device)
        distance = keys[self.lookback :, None] - keys
        hidden = (distance < 0) | (distance > reach)  # [blocks * batch, 1, block, lookback + block]
        self.bias = operand(torch.zeros_like(hidden, dtype=dtype)).masked_fill_(hidden, -torch.inf)

    def blocks(self, x: Tensor, lookback: int) -> Tensor:
        """[time, batch, heads, size] to [blocks * batch, heads, lookback + block, size]."""
        if lookback or self.padding:
            x = pad(x, (0, 0, 0, 0, 0, 0, lookback, self.padding))
        if lookback:
            return x.unfold(0, lookback + self.block, self.block).transpose(-1, -2).flatten(0, 1)
        return x.unflatten(0, (-1, self.block)).permute(0, 2, 3, 1, 4).flatten(0, 1)

    def join(self, blocks: Tensor) -> Tensor:
        joined = blocks.unflatten(0, (-1, self.batch)).permute(0, 3, 1, 2, 4).flatten(0, 1)
        return joined[: self.time] if self.padding else joined


def local_attention(query: Tensor, key: Tensor, value: Tensor, band: Band) -> Tensor:
    heads, groups = query.shape[2], key.shape[2]

    def for_every_head(x: Tensor) -> Tensor:
        blocks = band.blocks(operand(x), band.lookback).contiguous()
        return blocks[:, :, None].expand(-1, -1, heads // groups, -1, -1).flatten(1, 2)

    blocks = scaled_dot_product_attention(
        band.blocks(operand(query), 0), for_every_head(key), for_every_head(value), attn_mask=band.bias
    )
    return band.join(blocks).to(query.dtype)
