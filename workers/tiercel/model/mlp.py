"""The MLP block. Tensor ranks divide its inner width."""

from torch import Tensor, nn

from tiercel.kernels.backends import uses_triton
from tiercel.kernels.glu import ACTIVATIONS, biased_glu, glu, weighted
from tiercel.model.layers import Blueprint, ColumnLinear, RowLinear, fused_linear


class Activation(nn.Module):
    """GeGLU or SwiGLU, or with no gate a plain GeLU or SiLU."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, gate: Tensor | None, up: Tensor, weights: Tensor | None = None) -> Tensor:
        """Apply the activation. In an expert, `weights` are the routing weights, one for each row."""
        if gate is None:
            return weighted(ACTIVATIONS[self.name](up), weights)
        return glu(gate, up, weights, self.name)


class MLP(nn.Module):
    """A feed-forward block: column-parallel gate and up projections, and a row-parallel down projection."""

    def __init__(self, blueprint: Blueprint, width: int, *, bias: bool = True) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.gate = ColumnLinear(blueprint, width, bias=bias) if blueprint.model.gated_linear_unit else None
        self.up = ColumnLinear(blueprint, width, bias=bias)
        self.activation = Activation(blueprint.model.activation)
        self.down = RowLinear(blueprint, width, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block to x [time, batch, hidden]."""
        x = self.blueprint.enter_tensor_region(x)
        if not self.gate:
            return self.down(self.activation(None, self.up(x)))
        # Under FP8, torch.compile's own kernel also finds the amax, which saves as much.
        if self.up.bias is not None and uses_triton(x.device) and not self.up.matmul.is_fp8:
            gate, up = fused_linear(x, self.gate, self.up, skip_bias_add=True)
            return self.down(biased_glu(gate, up, self.gate.bias, self.up.bias, self.activation.name))
        gate, up = fused_linear(x, self.gate, self.up)
        return self.down(self.activation(gate, up))
