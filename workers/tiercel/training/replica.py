"""One rank's part of the model inside Megatron's DDP, and the passes over a step's micro-batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tiercel.checkpoints.shards import WEIGHTS, Placement, Shard, shards_of
from tiercel.megatron.configs import ddp_config
from tiercel.megatron.overlap import wait_by_module
from tiercel.megatron.repairs import CollectableDDP
from tiercel.megatron.schedules import run_schedule
from tiercel.model.griffin import Griffin
from tiercel.model.layers import Linear
from tiercel.model.parameters import placements
from tiercel.model.router import RouterReport
from tiercel.precision.plugin import MegatronMixedPrecision
from tiercel.spec.layout import ParallelSpec
from tiercel.spec.stages import PipelineStages
from tiercel.training.batches import MicroBatch, StepBatch, counted_labels
from tiercel.training.routing import RoutingTally, with_router_losses

Scorer = Callable[[MicroBatch, Tensor], None]  # is given each label's loss, [batch, time]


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
            overlap_reduce=self.groups.replicas.size() > 1,
            overlap_gather=gathers_late and not precision.spec.fp8_param_gather,
        )
        self.ddp = CollectableDDP(griffin.config, precision.convert_config(config), precision.convert_module(griffin))
        if config.overlap_param_gather:
            wait_by_module(self.ddp, _readers(griffin))
        self._precision, self._seed = precision, seed
        self._stages = griffin.blueprint.stages or PipelineStages(1, [range(griffin.blueprint.model.num_layers)], [1])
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

        def forward(index: int, run: int) -> tuple[Tensor, Callable[[Tensor], Any]]:
            is_real, index = (
                index < batch.real,
                min(index, len(shares) - 1),
            )  # a short interleaved step has more fillers
            micro_batch, reports = self._own_piece(batch.micro_batches[index]), dict[int, RouterReport]()
            weight = is_real * self._precision.loss_scale.value / batch.step.micro_batches
            scale = (
                weight / (samples * batch.seq_len) if counted is None else weight * batch.step.micro_batches / counted
            )
            inputs, labels = (micro_batch["input_ids"], micro_batch.get("position_ids")), counted_labels(micro_batch)
            options = {"seed": (self._seed, shares[index].start), "run": run, "gradient": scale if backward else None}
            masks = {"labels": labels, "padding_mask": micro_batch.get("padding_mask")}
            with self._precision.forward_context():
                output = self.ddp(*inputs, **masks, summed=not score, reports=reports, **options)
            if not self.griffin.has_the_head(run):  # Megatron's wrapper widens all that the last stage gives
                output = output.to(self.griffin.config.pipeline_dtype)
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
                before_backward(loss := summed_loss * scale)
                return loss, 0, None

            return output, finish

        rounds = self._stages.rounds(len(batch.micro_batches))
        with self._weights_held() if backward and self._precision.fp8 else nullcontext():
            run_schedule(self.ddp, self.griffin, self._stages, forward, rounds, (samples, time), backward=backward)
        dist.all_reduce(totals)
        return totals

    def _own_piece(self, micro_batch: MicroBatch) -> MicroBatch:
        context = self.groups.context
        if context.size() == 1:
            return micro_batch
        return {key: each.chunk(context.size(), dim=1)[context.rank()] for key, each in micro_batch.items()}

    @contextmanager
    def _weights_held(self) -> Iterator[None]:
        """Tells each layer's products of their weights, before its first pass and after the gather that it awaits."""
        linears = {
            layer: [each for each in layer.modules() if isinstance(each, Linear)]
            for layer in self.griffin.own_layers().values()
        }

        @torch.no_grad()
        def begin(layer: Any, _inputs: object) -> None:
            hooks.pop(layer).remove()
            for linear in linears[layer]:
                linear.product.begin_step(linear.operand())

        hooks = {layer: layer.register_forward_pre_hook(begin) for layer in linears}
        try:
            yield
        finally:
            for hook in hooks.values():
                hook.remove()
            for linear in (linear for own in linears.values() for linear in own):
                linear.product.end_step()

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
