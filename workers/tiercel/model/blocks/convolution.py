"""The short causal depthwise convolution that comes before a recurrence. Tensor ranks divide its width."""

import torch
from torch import Tensor, nn

from tiercel.kernels.convolution import convolution
from tiercel.kinds.recurrent import CONVOLUTION_TAPS
from tiercel.model.blocks.base import State
from tiercel.model.context_parallel import with_earlier
from tiercel.model.layers import Blueprint
from tiercel.model.parameters import ZEROS, Normal, Traits, new_parameter


class Convolution(nn.Module):
    """A causal depthwise convolution, which stops at a document's start. `variance` is that of its initial taps."""

    def __init__(self, blueprint: Blueprint, width: int, *, variance: float, bias: bool) -> None:
        super().__init__()
        splits = {0: blueprint.groups.tensor}
        self.context = blueprint.groups.context
        self.weight = new_parameter(Traits((width, CONVOLUTION_TAPS), Normal(variance), decays=True, splits=splits))
        self.bias = new_parameter(Traits((width,), ZEROS, splits=splits)) if bias else None

    def forward(self, x: Tensor, positions: Tensor, state: State | None) -> Tensor:
        """Convolve `x`. The inputs before it come from `state` in generation, or else from earlier context ranks."""
        if state is None:
            inputs = with_earlier(x, CONVOLUTION_TAPS - 1, self.context)
        else:
            inputs = torch.cat([state.get("recent", x[:0]), x])
            state["recent"] = inputs[1 - CONVOLUTION_TAPS :]
        bias = x.new_zeros(x.shape[2]) if self.bias is None else self.bias
        earlier = len(inputs) - len(x)
        if not earlier:
            return convolution(inputs, self.weight, bias, positions)
        return convolution(inputs, self.weight, bias, nn.functional.pad(positions, (0, 0, earlier, 0)))[earlier:]
