"""`MegatronGriffinModel`: the LightningModule. `training_step` is the whole of a step."""

from collections.abc import Mapping
from typing import Any, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import sized_len
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from tiercel.megatron.configs import model_config, optimizer_config
from tiercel.model.griffin import Griffin
from tiercel.model.initialization import copy_weights, initialize
from tiercel.model.layers import Blueprint
from tiercel.model.loading import whole_griffin
from tiercel.model.weights import read_weights
from tiercel.resolving.pretrained import model_folder, with_init_from
from tiercel.spec.errors import SpecError
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.optimizer import OptimizerSpec
from tiercel.training.batches import StepBatch
from tiercel.training.optimizer import MegatronAdamW, Update
from tiercel.training.strategy import MegatronStrategy


class MegatronGriffinModel(pl.LightningModule):
    """`model`, `optimizer` and `moe` are those sections of a job spec. The model needs its `vocab_size`."""

    def __init__(
        self,
        model: Mapping[str, Any] | ModelSpec,
        optimizer: Mapping[str, Any] | OptimizerSpec | None = None,
        *,
        moe: Mapping[str, Any] | MoESpec | None = None,
        seed: int = 1234,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        sections = with_init_from({"model": model} | ({} if moe is None else {"moe": moe}))
        self.model_spec = ModelSpec.parse(sections["model"], "model")
        self.moe_spec = MoESpec.parse(sections["moe"], "moe") if "moe" in sections else None
        self._optimizer_spec = OptimizerSpec.parse(optimizer, "optimizer")
        self._seed = seed
        self.griffin: Griffin | None = None  # built once the layout is known, so no rank holds it whole

    @property
    def _strategy(self) -> MegatronStrategy:
        if not isinstance(self.trainer.strategy, MegatronStrategy):
            raise TypeError("MegatronGriffinModel needs Trainer(strategy=MegatronStrategy(...))")
        return self.trainer.strategy

    @property
    def config(self) -> TransformerConfig:
        """Megatron's, by which a precision plugin knows this for a model that it can convert."""
        return self._built().config

    def _built(self) -> Griffin:
        """Outside a Trainer the model is built whole, on first use."""
        if self.griffin is None:
            self.griffin = whole_griffin(self.model_spec, self.moe_spec).to(self.device).train(self.training)
            self._initialize(self.griffin)
        return self.griffin

    def _initialize(self, griffin: Griffin) -> None:
        if self.model_spec.init_from:
            read_weights(model_folder(self.model_spec.init_from), griffin)
        else:
            initialize(griffin, self._seed)

    def configure_model(self) -> None:
        if self._trainer is None or self._fabric is not None:
            self._built()
            return
        strategy, earlier = self._strategy, self.griffin
        if earlier is not None and earlier.blueprint.groups is strategy.groups:
            return
        config = strategy.mixed_precision.convert_config(
            model_config(self.model_spec, self.moe_spec, strategy.parallel)
        )
        with strategy.root_device:
            self.griffin = Griffin(Blueprint(self.model_spec, self.moe_spec, config, strategy.groups))
        self.to(strategy.root_device)
        if earlier is None:
            self._initialize(self.griffin)
        else:
            copy_weights(earlier, self.griffin)

    def configure_optimizers(self) -> Any:
        spec, strategy = self._optimizer_spec, self._strategy
        if spec.decay != "constant" and not spec.lr_decay_steps and self.trainer.max_steps < 1:
            raise ValueError("the learning rate's decay needs Trainer(max_steps=...) or lr_decay_steps")
        if problems := list(spec.check_length(self.trainer.max_steps)):
            raise SpecError(problems)
        precision = strategy.mixed_precision
        config = precision.convert_config(optimizer_config(spec, distributed=strategy.parallel.distributed_optimizer))
        return precision.convert_optimizer(
            MegatronAdamW(config, strategy.replica.ddp, strategy.replica.placements, precision)
        )

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Logits [batch, time, vocab_size], or with `labels` the loss per token [batch, time].

        Position 0 opens a document. A mask may only mark padding on the right, which no real token sees.
        """
        if attention_mask is not None and (
            attention_mask.shape != input_ids.shape or (attention_mask.int().diff() > 0).any()
        ):
            raise ValueError("attention_mask may only mark right padding; separate documents by position_ids")
        griffin = self._built()
        if griffin.blueprint.groups.pipeline.size() > 1:
            raise RuntimeError("this process holds one pipeline stage; call a model that is loaded from a checkpoint")
        return griffin(input_ids, position_ids, labels=labels)

    def training_step(self, batch: StepBatch) -> dict[str, Any]:
        optimizer = cast(MegatronAdamW, self.optimizers())
        lr = self._optimizer_spec.learning_rate(self.global_step + 1, self.trainer.max_steps)
        for group in optimizer.param_groups:
            group["lr"] = lr

        optimizer.zero_grad()
        routing = self._strategy.replica.new_tally()
        totals = self._strategy.replica.run(batch, routing, backward=True)
        update: Update = optimizer.step()

        if routing:
            routing.finish()
        outputs = {"loss": totals.loss / totals.tokens, "lr": lr, "routing": routing, **update._asdict()}
        outputs.update(global_batch_size=batch.step.size, consumed_samples=batch.step.first + batch.step.size)
        if not self._strategy.runs_a_job:  # a job has its event log, and Lightning's logging takes milliseconds
            self._log_step(outputs)
        return outputs

    def _log_step(self, outputs: dict[str, Any]) -> None:
        size = outputs["global_batch_size"]
        self.log("loss", outputs["loss"], prog_bar=True, batch_size=size)
        if outputs["routing"]:
            self.log_dict(outputs["routing"].metrics(), batch_size=size)
        if self._strategy.data_sampler.output_log:
            # Host tensors need no device synchronisation, and fp64 counts exactly past 2^24.
            for key in ("global_batch_size", "consumed_samples"):
                self.log(key, torch.tensor(outputs[key], dtype=torch.float64), prog_bar=True, batch_size=size)

    def on_train_epoch_end(self) -> None:
        loader = self.trainer.train_dataloader
        if sized_len(loader) == 0:  # a single pass is over; Lightning would run empty epochs for ever
            self.trainer.should_stop = True

    def on_validation_epoch_start(self) -> None:
        self._evaluated = torch.zeros(2, dtype=torch.float64, device=self.device)
        self.evaluated_routing = self._strategy.replica.new_tally()

    def validation_step(self, batch: StepBatch) -> None:
        self._evaluated += torch.stack(self._strategy.replica.run(batch, self.evaluated_routing, backward=False))

    def on_validation_epoch_end(self) -> None:
        if self.evaluated_routing:
            self.evaluated_routing.finish()
        self.log(
            "test_loss" if self.trainer.testing else "val_loss", self._evaluated[0] / self._evaluated[1], prog_bar=True
        )

    on_test_epoch_start, test_step, on_test_epoch_end = (
        on_validation_epoch_start,
        validation_step,
        on_validation_epoch_end,
    )

    def predict_step(self, batch: StepBatch) -> Tensor:
        """The logits of this rank's share of the step. Fillers run too, because other ranks' experts wait for them."""
        logits = [self(micro["input_ids"], micro.get("position_ids")) for micro in batch.micro_batches]
        return torch.cat(logits)[: batch.real * batch.step.micro_batch_size]
