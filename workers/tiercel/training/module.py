"""A Griffin under `ShardedStrategy`: how it is built, and one step's passes and update."""

from typing import Any, NamedTuple, cast

import lightning.pytorch as pl
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from tiercel.megatron.configs import model_config
from tiercel.model.griffin import Griffin
from tiercel.model.initialization import copy_weights, initialize
from tiercel.model.layers import Blueprint
from tiercel.model.weights import read_weights
from tiercel.optimizers.sharded import ShardedOptimizer, Update
from tiercel.resolving.pretrained import model_folder
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.optimizer import OptimizerSpec
from tiercel.training import compiling, fusing
from tiercel.training.batches import StepBatch
from tiercel.training.replica import Replica, Scorer
from tiercel.training.routing import RoutingTally
from tiercel.training.strategy import ShardedStrategy


class StepResult(NamedTuple):
    totals: Tensor  # the summed loss, and the tokens that count
    lr: float
    update: Update
    routing: RoutingTally | None


class Evaluation:
    """Sums over the batches of one pass. Every rank makes the same calls."""

    def __init__(self, replica: Replica, score: Scorer | None = None) -> None:
        self._replica, self._score, self.routing = replica, score, replica.new_tally()
        self._totals = torch.zeros(2, dtype=torch.float64, device=replica.device)

    def add(self, batch: StepBatch) -> None:
        self._totals += self._replica.run(batch, self.routing, backward=False, score=self._score)

    def finish(self) -> Tensor:
        """The mean loss."""
        if self.routing:
            self.routing.finish()
        return self._totals[0] / self._totals[1]


class GriffinModule(pl.LightningModule):
    def __init__(self, model: ModelSpec, moe: MoESpec | None, optimizer: OptimizerSpec, seed: int) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model_spec, self.moe_spec, self.optimizer_spec, self.seed = model, moe, optimizer, seed
        self.griffin: Griffin | None = None  # built once the layout is known, so no rank holds it whole

    @property
    def _strategy(self) -> ShardedStrategy:
        if not isinstance(self.trainer.strategy, ShardedStrategy):
            raise TypeError("MegatronGriffinModel needs Trainer(strategy=MegatronStrategy(...))")
        return self.trainer.strategy

    def build_part(self) -> Griffin:
        """This rank's, with the weights of any earlier model. A second call changes nothing."""
        strategy, earlier = self._strategy, self.griffin
        if earlier is not None and earlier.blueprint.groups is strategy.groups:
            return earlier
        config = model_config(self.model_spec, self.moe_spec, strategy.parallel)
        config = strategy.mixed_precision.convert_config(config)
        stages = strategy.stages(self.model_spec, self.moe_spec)
        with strategy.root_device:
            self.griffin = Griffin(Blueprint(self.model_spec, self.moe_spec, config, strategy.groups, stages))
        self.to(strategy.root_device)
        if earlier is None:
            self._initialize(self.griffin)
        else:
            copy_weights(earlier, self.griffin)
        return self.griffin

    def _initialize(self, griffin: Griffin) -> None:
        if self.model_spec.init_from:
            read_weights(model_folder(self.model_spec.init_from), griffin)
        else:
            initialize(griffin, self.seed)

    def configure_optimizers(self) -> Any:
        replica, precision = self._strategy.replica, self._strategy.mixed_precision
        return ShardedOptimizer(self.optimizer_spec, replica.ddp, replica.trained, precision, replica.groups, self.seed)

    def speed_up(self, *, compile_layers: bool) -> None:
        """Turn on fused gradient accumulation and, if asked, per-layer `torch.compile`."""
        replica = self._strategy.replica
        fusing.fuse(replica)
        if compile_layers:
            compiling.compile_layers(replica.griffin)

    def take_step(self, batch: StepBatch) -> StepResult:
        replica, optimizer = self._strategy.replica, cast(ShardedOptimizer, self.optimizers())
        lr = self._learning_rate(self.global_step + 1)
        for group in optimizer.param_groups:
            group["lr"] = lr

        totals, routing = self._forward_backward(batch, optimizer)
        update = self._update(optimizer)

        if routing:
            routing.finish()
            if not update.skipped:
                routing.balance(replica.griffin.routers())
        return StepResult(totals, lr, update, routing)

    def _forward_backward(self, batch: StepBatch, optimizer: ShardedOptimizer) -> tuple[Tensor, RoutingTally | None]:
        """Compute the step's gradients. Under fp16, a batch that overflows is run again at half the loss scale."""
        replica, precision = self._strategy.replica, self._strategy.mixed_precision
        scale, sharded = precision.loss_scale, cast(ShardedOptimizer, self.optimizers(use_pl_optimizer=False))
        first_scale = scale.value
        while True:
            self._clear_gradients(optimizer)
            routing = replica.new_tally()
            totals = replica.run(batch, routing, backward=True, before_backward=self._before_backward)
            if scale.value == first_scale and not scale.can_fall:
                return totals, routing
            # No scale helps a forward pass that has overflowed.
            if not (sharded.has_overflowed() and totals[0].isfinite()):
                return totals, routing
            if not scale.can_fall:  # so the scale was not the cause, and the step is skipped
                scale.value = first_scale
                return totals, routing
            precision.lower_loss_scale()

    @torch.no_grad()
    def evaluate(self, loader: DataLoader[Any], score: Scorer | None = None) -> Evaluation:
        """Between two steps, without Lightning's loop."""
        evaluation, strategy = Evaluation(self._strategy.replica, score), self._strategy
        self.eval()
        for batch in strategy.step_loader(loader, "validation"):
            evaluation.add(strategy.batch_to_device(batch))
        self.train()
        return evaluation

    def _learning_rate(self, step: int) -> float:
        return self.optimizer_spec.learning_rate(step, self.trainer.max_steps, self._strategy.pace)

    def _clear_gradients(self, optimizer: ShardedOptimizer) -> None:
        optimizer.zero_grad()

    def _before_backward(self, loss: Tensor) -> None:
        """Of each micro-batch, on the last pipeline stage."""

    def _update(self, optimizer: ShardedOptimizer) -> Update:
        return optimizer.step()
