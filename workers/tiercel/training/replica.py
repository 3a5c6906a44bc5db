"""One rank's part of the model inside Megatron's DDP, and the passes over a step's micro-batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from tiercel.megatron.checkpoints import WEIGHTS
from tiercel.megatron.configs import ddp_config
from tiercel.megatron.shards import sharded_tensors
from tiercel.model.griffin import Griffin
from tiercel.model.parameters import placements
from tiercel.training.batches import MicroBatch, StepBatch
from tiercel.training.precision import MegatronMixedPrecision


class Totals(NamedTuple):
    """Over the whole global batch; the same on every rank."""

    loss: Tensor
    tokens: Tensor


def _reduce_gradients(model: list[nn.Module], _tokens: Tensor, **options: Any) -> None:
    """Given no token count, Megatron leaves the summed gradients unscaled."""
    finalize_model_grads(model, None, **options)


class Replica:
    def __init__(self, griffin: Griffin, precision: MegatronMixedPrecision, distributed_optimizer: bool) -> None:
        self.griffin, self.groups = griffin, griffin.blueprint.groups
        self.ddp = DistributedDataParallel(
            griffin.config,
            precision.convert_config(ddp_config(distributed_optimizer=distributed_optimizer)),
            precision.convert_module(griffin),
        )
        griffin.config.no_sync_func = self.ddp.no_sync
        griffin.config.finalize_model_grads_func = _reduce_gradients
        self.placements = dict(placements(griffin, self.groups))

    def run(self, batch: StepBatch, *, backward: bool) -> Totals:
        """Run this rank's micro-batches. With `backward`, leave the gradient of the global mean loss."""
        samples, time = batch.micro_batches[0]["input_ids"].shape
        totals = torch.zeros(2, dtype=torch.float64, device=batch.micro_batches[0]["input_ids"].device)

        def forward(
            numbered: Iterator[tuple[int, MicroBatch]], model: nn.Module
        ) -> tuple[Tensor, Callable[[Tensor], Any]]:
            index, micro_batch = next(numbered)
            is_real = index < batch.real

            def finish(summed_loss: Tensor) -> tuple[Tensor, int, None]:
                if is_real:
                    totals[0] += summed_loss.detach()
                    totals[1] += (micro_batch["labels"] >= 0).sum()
                return summed_loss * (is_real / (batch.step.size * time)), 0, None

            return model(**micro_batch, summed=True), finish

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=enumerate(batch.micro_batches),
            model=self.ddp,
            num_microbatches=len(batch.micro_batches),
            seq_length=time,
            micro_batch_size=samples,
            forward_only=not backward,
        )
        dist.all_reduce(totals, group=self.groups.data)
        return Totals(*totals)

    def weight_shards(self) -> list[ShardedTensor]:
        """Views of the model's own weights, for when there is no optimizer with masters."""
        is_spare = self.groups.data.rank() > 0
        return [
            shard
            for parameter, at in self.placements.items()
            for shard in sharded_tensors(WEIGHTS, at, parameter.view(-1), is_copy=is_spare or at.is_copy)
        ]
