"""AdamW. It is elementwise, so each rank updates its own ZeRO shards with no communication."""

from typing import Any

import torch
from torch import Tensor

from tiercel.distributed.placement import Shard
from tiercel.kinds.adamw import MOMENTS
from tiercel.optimizers.updater import OptimizerShard, Updater, UpdaterContext
from tiercel.spec.optimizer import OptimizerSpec


class AdamW:
    """The `Updater` that applies torch's fused AdamW to this rank's optimizer shards."""

    def __init__(self, spec: OptimizerSpec, optimizer_shards: list[OptimizerShard]) -> None:
        self._optimizer_shards = optimizer_shards
        groups = [{"params": [], "weight_decay": decay} for decay in (spec.weight_decay, 0.0)]
        self._inner = torch.optim.AdamW(groups, spec.lr, spec.betas, spec.eps, fused=True)
        with_decay, without_decay = self.param_groups
        for shard in optimizer_shards:  # torch's constructor would refuse a master that is a view of a parameter
            group = with_decay if shard.traits.decays else without_decay
            group["params"].append(shard.master)
            self.state[shard.master] = {name: torch.zeros_like(shard.master.detach()) for name in MOMENTS}
            self.state[shard.master]["step"] = torch.zeros((), device=shard.master.device)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        return self._inner.state

    def step(self, updates: int) -> None:
        self._inner.step()

    def describe(self) -> dict[str, Any]:
        return {}

    def shards(self) -> list[Shard]:
        shards: list[Shard] = []
        for own in self._optimizer_shards:
            for name in MOMENTS:
                shards += own.checkpoint_shards(name, self.state[own.master][name])
        return shards

    def begin_loading(self, stored: dict[str, Any]) -> list[Shard]:
        for state in self.state.values():
            state["step"].fill_(stored["updates"])
        return self.shards()

    def finish_loading(self) -> None:
        """Do nothing: the moments were filled in place."""


def updaters(spec: OptimizerSpec, shards: list[OptimizerShard], context: UpdaterContext) -> list[Updater]:
    """Update every parameter with AdamW."""
    return [AdamW(spec, shards)]
