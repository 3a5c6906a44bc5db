"""The MLP block. Tensor ranks divide its inner width."""

from torch import Tensor, nn

from tiercel.model.layers import Blueprint, ColumnLinear, RowLinear, gelu


class MLP(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        width = blueprint.model.mlp_width
        self.gate = ColumnLinear(blueprint, width) if blueprint.model.gated_linear_unit else None
        self.up = ColumnLinear(blueprint, width)
        self.down = RowLinear(blueprint, width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blueprint.enter_tensor_region(x)
        return self.down(gelu(self.gate(x)) * self.up(x) if self.gate else gelu(self.up(x)))
