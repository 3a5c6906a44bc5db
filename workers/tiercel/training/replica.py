"""One rank's part of the model inside Megatron's DDP, and the passes over a step's micro-batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from tiercel.checkpoints.shards import WEIGHTS, Placement, Shard, shards_of
from tiercel.megatron.configs import ddp_config
from tiercel.megatron.overlap import wait_by_module
from tiercel.megatron.repairs import CollectableDDP
from tiercel.model.griffin import Griffin
from tiercel.model.parameters import placements
from tiercel.model.router import RouterReport
from tiercel.precision.plugin import MegatronMixedPrecision
from tiercel.spec.layout import ParallelSpec
from tiercel.training.batches import MicroBatch, StepBatch, counted_labels
from tiercel.training.routing import RoutingTally, with_router_losses

Scorer = Callable[[MicroBatch, Tensor], None]  # is given each label's loss, [batch, time]


def _reduce_gradients(model: list[nn.Module], _tokens: Tensor, **options: Any) -> None:
    """Given no token count, Megatron leaves the summed gradients unscaled."""
    finalize_model_grads(model, None, **options)


def _readers(griffin: Griffin) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The module that first needs each part's weights, and that part. The head never calls the embedding."""
    for name, part in griffin.named_children():
        for each in part.children() if name == "layers" else [part]:
            yield griffin if name == "embedding" else each, each


class Replica:
    def __init__(
        self,
        griffin: Griffin,
        precision: MegatronMixedPrecision,
        parallel: ParallelSpec,
        seed: int,
        *,
        gathers_late: bool,
    ) -> None:
        """With `gathers_late`, an update reaches the other ranks' weights only during the next forward pass."""
        self.griffin, self.groups = griffin, griffin.blueprint.groups
        config = ddp_config(
            parallel,
            overlap_reduce=self.groups.data.size() > 1,
            overlap_gather=gathers_late and not precision.spec.fp8_param_gather,
        )
        self.ddp = CollectableDDP(griffin.config, precision.convert_config(config), precision.convert_module(griffin))
        if config.overlap_param_gather:
            wait_by_module(self.ddp, _readers(griffin))
        self._precision, self._seed = precision, seed
        griffin.config.enable_autocast = False  # Megatron's knows only CUDA; `run` enters the plugin's
        griffin.config.no_sync_func = self.ddp.no_sync
        griffin.config.finalize_model_grads_func = _reduce_gradients
        self.device = next(griffin.parameters()).device
        self.trained = {tensor: at for tensor, at in placements(griffin, self.groups) if tensor.requires_grad}

    def new_tally(self) -> RoutingTally | None:
        blueprint = self.griffin.blueprint
        return RoutingTally(blueprint, blueprint.moe, self.device) if blueprint.moe else None

    def run(
        self,
        batch: StepBatch,
        tally: RoutingTally | None,
        *,
        backward: bool,
        before_backward: Callable[[Tensor], None] = lambda _: None,
        score: Scorer | None = None,
    ) -> Tensor:
        """Run this rank's micro-batches. With `backward`, leave the global mean loss's scaled gradient.

        Gives the global batch's summed loss and counted tokens. One rank tells `score` of each micro-batch.
        """
        if "labels" not in batch.micro_batches[0]:
            raise ValueError("a sample needs labels, except to predict")
        samples, time = batch.micro_batches[0]["input_ids"].shape
        totals = torch.zeros(2, dtype=torch.float64, device=self.device)
        moe, shares = (
            self.griffin.blueprint.moe,
            list(batch.step.share(self.groups.data.rank(), self.groups.data.size())),
        )
        counted = self._counted_tokens(batch) if backward and "loss_mask" in batch.micro_batches[0] else None

        def forward(
            numbered: Iterator[tuple[int, MicroBatch]], model: nn.Module
        ) -> tuple[Tensor, Callable[[Tensor], Any]]:
            index, micro_batch = next(numbered)
            is_real = index < batch.real
            weight = is_real * self._precision.loss_scale.value / batch.step.micro_batches
            reports: dict[int, RouterReport] = {}
            inputs, labels = (micro_batch["input_ids"], micro_batch.get("position_ids")), counted_labels(micro_batch)
            seed = self._seed, shares[index].start
            with self._precision.forward_context():
                output = model(*inputs, labels=labels, summed=not score, reports=reports, seed=seed)
            if moe and reports and backward:
                output = with_router_losses(output, reports, moe, weight)
            if tally and reports and is_real:
                tally.add(reports, samples * time)

            def finish(losses: Tensor) -> tuple[Tensor, int, None]:
                """Called on the last pipeline stage only."""
                summed_loss = losses.T.sum() if score else losses
                if is_real and self.groups.tensor.rank() == 0:
                    totals[0] += summed_loss.detach()
                    totals[1] += (labels >= 0).sum()
                    if score:
                        score(micro_batch, losses)
                if counted is None:
                    loss = summed_loss * (weight / (samples * batch.seq_len))
                else:
                    loss = summed_loss * (weight * batch.step.micro_batches / counted)
                before_backward(loss)
                return loss, 0, None

            return output, finish

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=enumerate(batch.micro_batches),
            model=self.ddp,
            num_microbatches=len(batch.micro_batches),
            seq_length=time,
            micro_batch_size=samples,
            forward_only=not backward,
        )
        dist.all_reduce(totals)
        return totals

    def _counted_tokens(self, batch: StepBatch) -> Tensor:
        """Of the global batch. A mean of the micro-batches' means would depend on how it is cut."""
        count = torch.zeros((), dtype=torch.int64, device=self.device)
        for micro_batch in batch.micro_batches[: batch.real]:
            count += (counted_labels(micro_batch) >= 0).sum()
        dist.all_reduce(count, group=self.groups.data)
        return count.clamp(min=1)

    def weight_shards(self) -> list[Shard]:
        """Views of the model's own weights, for when there is no optimizer with masters."""
        if self._precision.spec.fp8_param_gather:
            raise ValueError("with fp8_param_gather, only `fit` saves and loads checkpoints; remove the key")
        return self._shards(self.trained.items())

    def untrained_shards(self) -> list[Shard]:
        """Views of its buffers and frozen parameters."""
        return self._shards(each for each in placements(self.griffin, self.groups) if each[0] not in self.trained)

    @staticmethod
    def _shards(placed: Iterable[tuple[Tensor, Placement]]) -> list[Shard]:
        return [
            shard
            for tensor, at in placed
            for shard in shards_of(WEIGHTS, at, tensor.view(-1), is_copy=at.replica > 0 or at.is_copy)
        ]
