"""What the layers of one forward pass derive from the tokens' positions, computed once."""

import torch
from torch import Tensor

from tiercel.kernels.attention import local_window
from tiercel.kernels.products import at_least_fp32
from tiercel.spec.model import ModelSpec


class Positions:
    def __init__(self, position_ids: Tensor, model: ModelSpec, dtype: torch.dtype) -> None:
        self.ids = position_ids.T.contiguous()  # [time, batch]
        self.opens = self.ids == 0
        self._pairs = model.rotary_size // 2
        if "attention" in model.blocks:
            self.window = local_window(self.ids, model.window_size, dtype, model.head_size)
            exponents = torch.arange(self._pairs, device=self.ids.device, dtype=torch.float32) / self._pairs
            angles = self.ids[:, :, None, None] / model.rotary_base**exponents
            self._rotation = angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary embedding of the leading coordinates of [time, batch, heads, size]."""
        if not (pairs := self._pairs):
            return x
        cos, sin = self._rotation
        first, second, rest = at_least_fp32(x).split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)
