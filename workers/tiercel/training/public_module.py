"""`MegatronGriffinModel`: the module for a Trainer of your own, with Lightning's hooks and logging."""

from collections.abc import Mapping
from typing import Any, NoReturn, cast

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.data import sized_len
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from tiercel.model.griffin import Griffin
from tiercel.model.loading import whole_griffin
from tiercel.optimizers.sharded import ShardedOptimizer, Update
from tiercel.resolving.pretrained import with_init_from
from tiercel.spec.errors import SpecError
from tiercel.spec.model import ModelSpec
from tiercel.spec.moe import MoESpec
from tiercel.spec.optimizer import OptimizerSpec
from tiercel.training.batches import StepBatch
from tiercel.training.module import Evaluation, GriffinModule
from tiercel.training.subclassing import call_hook, is_hooked


class MegatronGriffinModel(GriffinModule):
    """`model`, `optimizer` and `moe` are those sections of a job spec. The model needs its `vocab_size`."""

    def __init__(
        self,
        model: Mapping[str, Any] | ModelSpec,
        optimizer: Mapping[str, Any] | OptimizerSpec | None = None,
        *,
        moe: Mapping[str, Any] | MoESpec | None = None,
        seed: int = 1234,
    ) -> None:
        sections = with_init_from({"model": model} | ({} if moe is None else {"moe": moe}))
        super().__init__(
            ModelSpec.parse(sections["model"], "model"),
            MoESpec.parse(sections["moe"], "moe") if "moe" in sections else None,
            OptimizerSpec.parse(optimizer, "optimizer"),
            seed,
        )
        kinds = self.model_spec, self.optimizer_spec.kind
        if problems := [found for each in kinds for found in each.check_installed(by_trial=False)]:
            raise SpecError(problems)
        self.evaluation: Evaluation | None = None  # while one is under way

    @classmethod
    def load_from_checkpoint(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("its checkpoints are sharded folders; build the model, and give the Trainer ckpt_path=...")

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

    def configure_model(self) -> None:
        if self._trainer is None or self._fabric is not None:
            self._built()
        else:
            self.build_part()

    def configure_optimizers(self) -> Any:
        spec, steps = self.optimizer_spec, self.trainer.max_steps
        if spec.decay != "constant" and not (spec.lr_decay_steps or spec.lr_decay_tokens) and steps < 1:
            raise ValueError("the learning rate's decay needs Trainer(max_steps=...) or lr_decay_steps")
        if problems := list(spec.check_length(steps, self._strategy.pace)):
            raise SpecError(problems)
        return self._strategy.mixed_precision.convert_optimizer(super().configure_optimizers())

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
        padding_mask = None if attention_mask is None else ~attention_mask.bool()
        return griffin(input_ids, position_ids, labels=labels, padding_mask=padding_mask)

    def training_step(self, batch: StepBatch, batch_idx: int = 0) -> dict[str, Any]:
        (summed_loss, tokens), lr, update, routing = self.take_step(batch)
        loss = summed_loss / tokens
        counts = {"global_batch_size": (size := batch.step.size), "consumed_samples": batch.step.first + size}
        self.log("loss", loss, prog_bar=True, batch_size=size)
        if routing:
            self.log_dict(routing.metrics(), batch_size=size)
        for key, count in counts.items() if self._strategy.data_sampler.output_log else ():
            # Host tensors need no device synchronisation, and fp64 counts exactly past 2^24.
            self.log(key, torch.tensor(count, dtype=torch.float64), prog_bar=True, batch_size=size)
        return {"loss": loss, "lr": lr, "routing": routing, **update._asdict(), **counts}

    @property
    def _batch_index(self) -> int:
        return self.trainer.fit_loop.batch_idx

    def _clear_gradients(self, optimizer: ShardedOptimizer) -> None:
        call_hook(self, "on_before_zero_grad", optimizer)
        self.optimizer_zero_grad(self.current_epoch, self._batch_index, optimizer)

    def _before_backward(self, loss: Tensor) -> None:
        call_hook(self, "on_before_backward", loss)

    def _update(self, optimizer: ShardedOptimizer) -> Update:
        sharded = cast(ShardedOptimizer, self.optimizers(use_pl_optimizer=False))
        if is_hooked(self, "on_after_backward"):
            with sharded.gradients_shown():
                call_hook(self, "on_after_backward")
        sharded.last_update, sharded.shows_gradients = None, is_hooked(self, "on_before_optimizer_step")
        self.optimizer_step(self.current_epoch, self._batch_index, optimizer, lambda: None)
        if sharded.last_update is None:
            raise TypeError(f"{type(self).__name__}.optimizer_step took no step; end it with super().optimizer_step")
        return sharded.last_update

    def validation_step(self, batch: StepBatch, batch_idx: int = 0) -> None:
        self.evaluation = self.evaluation or Evaluation(self._strategy.replica)
        self.evaluation.add(batch)

    test_step = validation_step

    def predict_step(self, batch: StepBatch, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """The logits of this rank's share of the step. Fillers run too, because other ranks' experts wait for them."""
        logits = [self(micro["input_ids"], micro.get("position_ids")) for micro in batch.micro_batches]
        return torch.cat(logits)[: batch.real * batch.step.micro_batch_size]


class EpochEnds(pl.Callback):
    """No part of the module, so that a subclass may override these hooks without calling `super`."""

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if sized_len(trainer.train_dataloader) == 0:  # a single pass is over; Lightning would run empty epochs for ever
            trainer.should_stop = True

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        evaluation, pl_module.evaluation = pl_module.evaluation, None
        if evaluation:
            pl_module.log("test_loss" if trainer.testing else "val_loss", evaluation.finish(), prog_bar=True)

    on_test_epoch_end = on_validation_epoch_end
