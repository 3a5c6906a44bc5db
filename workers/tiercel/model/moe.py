"""The mixture of experts: megatron-core's MoE layer moves the tokens between Tiercel's router and experts."""

from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from tiercel.megatron.dispatcher import AllToAllDispatcher
from tiercel.model.layers import Blueprint, Product
from tiercel.model.mlp import MLP, Activation
from tiercel.model.parameters import Normal, Traits, new_parameter
from tiercel.model.router import Router, RouterReport
from tiercel.spec.moe import MoESpec


class ExpertLinear(nn.Module):
    """One projection of all this rank's experts: a weight [experts, outputs, inputs], and no bias."""

    def __init__(self, blueprint: Blueprint, moe: MoESpec, *, is_output: bool) -> None:
        super().__init__()
        groups, hidden, inner = blueprint.groups, blueprint.model.hidden_size, moe.expert_width(blueprint.model)
        shape = (moe.num_experts, hidden, inner) if is_output else (moe.num_experts, inner, hidden)
        draw = Normal(blueprint.output_variance(inner) if is_output else 1 / hidden)
        splits = {0: groups.expert, 2 if is_output else 1: groups.expert_tensor}
        self.weight = new_parameter(Traits(shape, draw, decays=True, splits=splits, is_expert=True, role="projection"))
        self.product = Product()

    def forward(self, x: Tensor, rows: list[int]) -> Tensor:
        return self.product(x, self.weight, rows=rows)


class Experts(nn.Module):
    def __init__(self, *_: object, blueprint: Blueprint, moe: MoESpec, **__: object) -> None:
        super().__init__()
        self.gate = ExpertLinear(blueprint, moe, is_output=False) if blueprint.model.gated_linear_unit else None
        self.up = ExpertLinear(blueprint, moe, is_output=False)
        self.activation = Activation()
        self.down = ExpertLinear(blueprint, moe, is_output=True)

    def forward(self, x: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """x: [assignments, width], expert after expert. The None is the bias that Megatron asks for."""
        rows = tokens_per_expert.tolist()
        return self.down(self.activation(self.gate and self.gate(x, rows), self.up(x, rows), weights), rows), None


class MoE(MoELayer):
    def __init__(self, blueprint: Blueprint, moe: MoESpec) -> None:
        groups = blueprint.groups.for_megatron()
        experts = ModuleSpec(Experts, params={"blueprint": blueprint, "moe": moe})
        parts = MoESubmodules(experts, router=lambda **_: Router(blueprint, moe))
        super().__init__(blueprint.config, parts, pg_collection=groups)  # with the all-gather dispatcher
        self.moe = moe
        self.shared_expert = MLP(blueprint, moe.shared_expert_size, bias=False) if moe.shared_expert_size else None
        if moe.dispatcher == "alltoall":
            self.token_dispatcher = AllToAllDispatcher(
                self.num_local_experts, self.local_expert_indices, config=self.config, pg_collection=groups
            )

    def forward(self, x: Tensor) -> tuple[Tensor, RouterReport]:
        weights, taken, report = self.router(x)
        capacity = self.router.capacity(len(taken)) if self.moe.pads else None
        if capacity and self.tp_group.size() > 1:
            output = self._run_shared_slots(x, weights, taken, capacity)
        else:
            output = self._run_experts(x, weights, taken, capacity)
        return output + self.shared_expert(x) if self.shared_expert else output, report

    def _run_experts(self, x: Tensor, weights: Tensor, taken: Tensor, slots: int | None) -> Tensor:
        if self.moe.dispatcher == "alltoall":
            self.token_dispatcher.pad_to(slots)
        received = self.dispatch(*self.preprocess(x.contiguous(), weights, taken))
        output, _ = self.routed_experts_compute(*received)
        return self.postprocess(self.combine(output), None)

    def _run_shared_slots(self, x: Tensor, weights: Tensor, taken: Tensor, capacity: int) -> Tensor:
        """Any one stretch of time may fill an expert, so padding each to the capacity would multiply the work.
        Instead every tensor rank sees the whole sequence, and sends its share of each expert's slots."""
        group = self.tp_group
        x, weights, taken = (gather_from_sequence_parallel_region(part, group=group) for part in (x, weights, taken))
        own = taken & ((taken.cumsum(0) - 1) % group.size() == group.rank())
        output = self._run_experts(x, weights * own, own, -(-capacity // group.size()))
        return reduce_scatter_to_sequence_parallel_region(output, group=group)
