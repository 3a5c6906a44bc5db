"""The mixture of experts."""

from torch import Tensor, nn

from tiercel.model.layers import Blueprint, Linear, fused_linear
from tiercel.model.matmul import LinearMatmul
from tiercel.model.mlp import MLP, Activation
from tiercel.model.moe.dispatch import Dispatch
from tiercel.model.moe.router import Router, RouterReport
from tiercel.model.parameters import Normal, Traits, new_parameter
from tiercel.spec.moe import MoESpec

_OVERLAPPED_PORTIONS = 2  # each more would read and write the experts' gradients again


class ExpertLinear(Linear, nn.Module):
    """One projection of all this rank's experts: a weight [experts, outputs, inputs], and no bias."""

    def __init__(self, blueprint: Blueprint, moe: MoESpec, *, is_output: bool) -> None:
        super().__init__()
        groups, hidden, inner = blueprint.groups, blueprint.model.hidden_size, moe.expert_width(blueprint.model)
        shape = (moe.num_experts, hidden, inner) if is_output else (moe.num_experts, inner, hidden)
        draw = Normal(blueprint.output_variance(inner) if is_output else 1 / hidden)
        splits = {0: groups.expert, 2 if is_output else 1: groups.expert_tensor}
        self.weight = new_parameter(Traits(shape, draw, decays=True, splits=splits, is_expert=True, role="projection"))
        self.matmul, self.bias = LinearMatmul(), None

    def forward(self, x: Tensor, rows: list[int]) -> Tensor:
        return self.matmul(x, self.weight, rows=rows)


class Experts(nn.Module):
    def __init__(self, blueprint: Blueprint, moe: MoESpec) -> None:
        super().__init__()
        self.gate = ExpertLinear(blueprint, moe, is_output=False) if blueprint.model.gated_linear_unit else None
        self.up = ExpertLinear(blueprint, moe, is_output=False)
        self.activation = Activation()
        self.down = ExpertLinear(blueprint, moe, is_output=True)

    def forward(self, x: Tensor, rows: list[int], weights: Tensor) -> Tensor:
        """x: [assignments, width], expert after expert."""
        gate, up = fused_linear(x, self.gate, self.up, rows=rows) if self.gate else (None, self.up(x, rows))
        return self.down(self.activation(gate, up, weights), rows)


class MoE(nn.Module):
    def __init__(self, blueprint: Blueprint, moe: MoESpec) -> None:
        super().__init__()
        self.blueprint, self.moe = blueprint, moe
        self.router = Router(blueprint, moe)
        self.experts = Experts(blueprint, moe)
        self.shared_expert = MLP(blueprint, moe.shared_expert_size, bias=False) if moe.shared_expert_size else None

    def forward(self, x: Tensor, is_token: Tensor | None = None) -> tuple[Tensor, RouterReport]:
        weights, taken, report = self.router(x, is_token)
        groups, routed = self.blueprint.groups, (x.flatten(0, 1), weights, taken)
        overlaps = self.blueprint.execution.is_fused and groups.expert.size() > 1
        dispatch = Dispatch(self.experts, groups, self.moe.router_topk, _OVERLAPPED_PORTIONS if overlaps else 1)
        capacity = self.router.capacity(len(taken)) if self.moe.pads else None
        if self.moe.dispatcher == "allgather":
            output = dispatch.all_gather(*routed)
        elif capacity and groups.tp_cp.size() > 1:
            output = dispatch.shared_slots(*routed, capacity)
        else:
            output = dispatch.all_to_all(*routed, capacity)
        output = output.view_as(x)
        return output + self.shared_expert(x) if self.shared_expert else output, report
