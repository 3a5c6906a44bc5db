"""AdamW. It works element by element, so each rank updates its pieces where they lie."""

from typing import Any

import torch
from torch import Tensor

from tiercel.distributed.placement import Shard
from tiercel.kinds.adamw import MOMENTS
from tiercel.optimizers.pieces import OptimizerShard, Setting, Updater
from tiercel.spec.optimizer import OptimizerSpec


class AdamW:
    def __init__(self, spec: OptimizerSpec, pieces: list[OptimizerShard]) -> None:
        self._pieces = pieces
        groups = [{"params": [], "weight_decay": decay} for decay in (spec.weight_decay, 0.0)]
        self._torch = torch.optim.AdamW(groups, spec.lr, spec.betas, spec.eps, fused=True)
        for piece in pieces:  # its constructor would refuse a master that is a view of a parameter
            self.param_groups[not piece.traits.decays]["params"].append(piece.master)
            self.state[piece.master] = {name: torch.zeros_like(piece.master.detach()) for name in MOMENTS}
            self.state[piece.master]["step"] = torch.zeros((), device=piece.master.device)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._torch.param_groups

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        return self._torch.state

    def step(self, updates: int) -> None:
        self._torch.step()

    def describe(self) -> dict[str, Any]:
        return {}

    def shards(self) -> list[Shard]:
        moments = ((piece, name, self.state[piece.master][name]) for piece in self._pieces for name in MOMENTS)
        return [shard for piece, name, moment in moments for shard in piece.shards(name, moment)]

    def begin_loading(self, stored: dict[str, Any]) -> list[Shard]:
        for state in self.state.values():
            state["step"].fill_(stored["updates"])
        return self.shards()

    def finish_loading(self) -> None:
        """Its tensors were filled in place."""


def updaters(spec: OptimizerSpec, pieces: list[OptimizerShard], setting: Setting) -> list[Updater]:
    return [AdamW(spec, pieces)]
