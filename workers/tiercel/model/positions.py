"""What the layers of one forward pass derive from the tokens' positions, computed once."""

from functools import cached_property

import torch
from torch import Tensor

from tiercel.kernels.attention import Band
from tiercel.kernels.products import at_least_fp32
from tiercel.spec.model import ModelSpec


class Positions:
    def __init__(self, position_ids: Tensor, model: ModelSpec, dtype: torch.dtype) -> None:
        self.ids = position_ids.T.contiguous()  # [time, batch]
        self.opens = self.ids == 0
        self._model, self._dtype = model, dtype

    @cached_property
    def band(self) -> Band:
        return Band(self.ids, self._model.window_size, self._dtype)

    @cached_property
    def _rotation(self) -> tuple[Tensor, Tensor]:
        pairs = self._model.rotary_size // 2
        exponents = torch.arange(pairs, device=self.ids.device, dtype=torch.float32) / pairs
        angles = self.ids[:, :, None, None] / self._model.rotary_base**exponents
        return angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary embedding of the leading coordinates of [time, batch, heads, size]."""
        pairs = self._model.rotary_size // 2
        if not pairs:
            return x
        cos, sin = self._rotation
        first, second, rest = at_least_fp32(x).split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)
