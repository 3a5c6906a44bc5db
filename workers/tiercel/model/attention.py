"""The attention block, with or without a window. Tensor ranks divide the query heads."""

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from tiercel.kernels.attention import LastQueries, local_window
from tiercel.kernels.products import at_least_fp32
from tiercel.kinds.attention import Attention
from tiercel.model.block import Block, Positions, State
from tiercel.model.layers import Blueprint, ColumnLinear, Product, RowLinear
from tiercel.model.parameters import Normal, Traits, new_parameter


class Sight:
    """Which keys each query of a forward pass sees, and how both are turned."""

    def __init__(self, positions: Positions, kind: Attention) -> None:
        self.positions, model = positions.ids, kind.model
        self.window = local_window(positions.ids, kind.window, positions.dtype, model.head_size)
        self._pairs = model.rotary_size // 2
        exponents = torch.arange(self._pairs, device=positions.ids.device, dtype=torch.float32) / self._pairs
        angles = positions.ids[:, :, None, None] / model.rotary_base**exponents
        self._rotation = angles.cos(), angles.sin()

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary embedding of the leading coordinates of [time, batch, heads, size]."""
        if not (pairs := self._pairs):
            return x
        cos, sin = self._rotation
        first, second, rest = at_least_fp32(x).split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


class _SharedHeads(nn.Module):
    """Keys or values when there are fewer such heads than tensor ranks: each rank holds all, and uses one."""

    def __init__(self, blueprint: Blueprint, outputs: int) -> None:
        super().__init__()
        model, self.group = blueprint.model, blueprint.groups.tensor
        draw = Normal(1 / model.hidden_size)
        self.weight = new_parameter(Traits((outputs, model.hidden_size), draw, decays=True, role="projection"))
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


class Attend(nn.Module):
    """The precision plugin may swap it for an FP8 one."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sight: Sight, state: State | None) -> Tensor:
        if state is None:
            return sight.window.attend(query, key, value).flatten(2)
        key, value = (torch.cat([state.get(name, new[:0]), new]) for name, new in (("keys", key), ("values", value)))
        kept = slice(0 if self.window is None else max(0, len(key) - self.window), None)
        state.update(keys=key[kept], values=value[kept])
        return LastQueries(sight.positions, len(key), self.window, query.dtype).attend(query, key, value).flatten(2)


class AttentionBlock(Block):
    def __init__(self, blueprint: Blueprint, kind: Attention, layer: int) -> None:
        super().__init__()
        self.blueprint, self._kind = blueprint, kind
        self.query = ColumnLinear(blueprint, blueprint.model.hidden_size, bias=False)
        self.key = _key_or_value(blueprint)
        self.value = _key_or_value(blueprint)
        self.attend = Attend(kind.window)
        self.output = RowLinear(blueprint, blueprint.model.hidden_size)

    def prepare(self, positions: Positions) -> Sight:
        return Sight(positions, self._kind)

    def forward(self, x: Tensor, context: Sight, state: State | None = None) -> Tensor:
        x = self.blueprint.enter_tensor_region(x)
        query, key, value = (
            project(x).unflatten(-1, (-1, self.blueprint.model.head_size))
            for project in (self.query, self.key, self.value)
        )
        return self.output(self.attend(context.rotate(query), context.rotate(key), value, context, state))
