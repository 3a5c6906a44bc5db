"""The local attention block. Tensor ranks divide the query heads."""

from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from tiercel.model.layers import Blueprint, ColumnLinear, Product, RowLinear
from tiercel.model.parameters import Normal, Traits, new_parameter
from tiercel.model.positions import Positions


class _SharedHeads(nn.Module):
    """Keys or values when there are fewer such heads than tensor ranks: each rank holds all, and uses one."""

    def __init__(self, blueprint: Blueprint, outputs: int) -> None:
        super().__init__()
        model, self.group = blueprint.model, blueprint.groups.tensor
        self.weight = new_parameter(Traits((outputs, model.hidden_size), Normal(1 / model.hidden_size), decays=True))
        head = self.group.rank() * model.num_query_groups // self.group.size()
        self.rows = slice(head * model.head_size, (head + 1) * model.head_size)
        self.outputs, self.product = model.head_size, Product()

    def forward(self, x: Tensor) -> Tensor:
        weight = copy_to_tensor_model_parallel_region(self.weight, self.group)  # sums the ranks' gradients
        return self.product(x, weight[self.rows])


def _key_or_value(blueprint: Blueprint) -> nn.Module:
    model = blueprint.model
    outputs = model.num_query_groups * model.head_size
    if model.num_query_groups < blueprint.groups.tensor.size():
        return _SharedHeads(blueprint, outputs)
    return ColumnLinear(blueprint, outputs, bias=False)


class LocalAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, positions: Positions) -> Tensor:
        return positions.window.attend(query, key, value).flatten(2)


class AttentionBlock(nn.Module):
    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.query = ColumnLinear(blueprint, blueprint.model.hidden_size, bias=False)
        self.key = _key_or_value(blueprint)
        self.value = _key_or_value(blueprint)
        self.attend = LocalAttention()
        self.output = RowLinear(blueprint, blueprint.model.hidden_size)

    def forward(self, x: Tensor, positions: Positions) -> Tensor:
        x = self.blueprint.enter_tensor_region(x)
        query, key, value = (
            project(x).unflatten(-1, (-1, self.blueprint.model.head_size))
            for project in (self.query, self.key, self.value)
        )
        return self.output(self.attend(positions.rotate(query), positions.rotate(key), value, positions))
