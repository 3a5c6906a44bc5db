"""The callback that makes experts drop the tokens beyond their capacity."""

from typing import Self

import lightning.pytorch as pl

from tiercel.spec.moe import MoESpec
from tiercel.training.lightning.module import GriffinModule
from tiercel.training.lightning.strategy import ShardedStrategy


class MegatronTokenDropCallback(pl.Callback):
    """Gives every expert a capacity in training. A factor that is None or negative means dropless."""

    def __init__(
        self, moe_expert_capacity_factor: float | None = 1.0, moe_pad_expert_input_to_capacity: bool = True
    ) -> None:
        if moe_expert_capacity_factor == 0:
            raise ValueError("moe_expert_capacity_factor: 0 would drop every token; use None for dropless")
        self.moe_expert_capacity_factor = moe_expert_capacity_factor
        self.moe_pad_expert_input_to_capacity = moe_pad_expert_input_to_capacity
        self._moe: MoESpec | None = None

    @classmethod
    def from_spec(cls, moe: MoESpec) -> Self:
        """Make a job's callback, from a section that has its capacity already."""
        callback = cls(moe.capacity_factor, moe.pads)
        callback._moe = moe
        return callback

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Give the module its experts' capacity, and turn token dropping on. The model is built after this."""
        if not isinstance(trainer.strategy, ShardedStrategy):
            raise TypeError("MegatronTokenDropCallback needs Trainer(strategy=MegatronStrategy(...))")
        if not isinstance(pl_module, GriffinModule) or not pl_module.moe_spec:
            raise TypeError("MegatronTokenDropCallback needs a MegatronGriffinModel with experts: pass it moe={...}")
        pl_module.moe_spec = self._moe or self._with_capacity(pl_module.moe_spec)
        pl_module.drops_tokens = True

    def _with_capacity(self, moe: MoESpec) -> MoESpec:
        """Build the `moe` section that a job would have, from NeMo's two arguments."""
        keys = {**moe.model_dump(), "capacity_factor": self.moe_expert_capacity_factor, "pad_to_capacity": None}
        wanted = MoESpec.parse(keys, "moe")
        if wanted.drop_factor:
            wanted = MoESpec.parse({**keys, "pad_to_capacity": self.moe_pad_expert_input_to_capacity}, "moe")
        if moe.drop_factor and (moe.drop_factor, moe.pads) != (wanted.drop_factor, wanted.pads):
            raise ValueError("the model's moe.capacity_factor or padding differs from the callback's; set only one")
        return wanted
