"""AdamW on megatron-core's optimizer, seen as pieces of the whole model."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, ParamKey, get_megatron_optimizer
from torch import Tensor, nn

from tiercel.checkpoints.shards import WEIGHTS, Placement, Shard, shards_of
from tiercel.megatron.cpu import cuda_type_names
from tiercel.precision.plugin import MegatronMixedPrecision

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Update(NamedTuple):
    grad_norm: float  # before clipping
    skipped: bool
    loss_scale: float  # that this step used
    scale_could_fall: bool  # so a skip is fp16 finding its range, not a failure


class _Piece(NamedTuple):
    """The elements of a parameter, from `start` on, that this rank updates."""

    placement: Placement
    start: int
    master: Tensor  # fp32
    state: dict[str, Tensor]  # Adam's
    is_copy: bool  # exactly one rank in the world speaks for each element


def _masters(optimizer: Any, parameters: list[nn.Parameter]) -> Iterator[tuple[nn.Parameter, int, Tensor]]:
    """Each parameter that one of Megatron's optimizers updates here, with its first element and master."""
    if not isinstance(optimizer, DistributedOptimizer):
        updated = {id(master) for master in optimizer.get_parameters()}
        pairs = ((parameter, getattr(parameter, "main_param", parameter)) for parameter in parameters)
        yield from ((parameter, 0, master) for parameter, master in pairs if id(master) in updated)
        return
    model_groups = optimizer.model_fp32_groups + optimizer.model_float16_groups
    master_groups = optimizer.shard_fp32_groups + optimizer.shard_fp32_from_float16_groups
    for model_group, master_group in zip(model_groups, master_groups, strict=True):
        for parameter, master in zip(model_group, master_group, strict=True):
            yield parameter, optimizer._get_model_param_range_map(parameter)["param"].start, master


class MegatronAdamW:
    """Megatron shards the state, keeps the master weights and gathers the parameters.

    Its own checkpoints either gather the whole state on every rank or fit one layout only, and without
    Transformer Engine its gradient norm waits for the device once per tensor. Both are done here instead.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        ddp: DistributedDataParallel,
        placements: Mapping[nn.Parameter, Placement],
        precision: MegatronMixedPrecision,
    ) -> None:
        self._precision = precision
        self.config, self.defaults, self._ddp = config, dict[str, Any](), ddp
        self._device = next(ddp.parameters()).device
        self._updates = 0  # Adam's step: skipped steps do not count
        with cuda_type_names():
            self._megatron = get_megatron_optimizer(
                # Under bf16 it keeps master weights as under fp16, but leaves the loss scale to the plugin.
                replace(config, bf16=config.bf16 or config.fp16, fp16=False, loss_scale=None),
                [ddp],
                {ParamKey(attr="no_weight_decay"): {"wd_mult": 0.0}},
                use_gloo_process_groups=False,
            )
        # One for dense and one for expert parameters; a stub where this pipeline stage has none of a kind.
        self._optimizers = [each for each in self._megatron.chained_optimizers if not each.is_stub_optimizer]
        for group in self.param_groups:
            group.update(weight_decay=config.weight_decay * group["wd_mult"], fused=True)

        self._pieces = []
        for optimizer in self._optimizers:
            for parameter, start, master in _masters(optimizer, list(placements)):
                state = optimizer.state[master]
                state.update({name: torch.zeros_like(master.detach()) for name in _MOMENTS})
                state["step"] = torch.zeros((), device=self._device)
                placement = placements[parameter]
                is_spare = not config.use_distributed_optimizer and placement.replica > 0
                self._pieces.append(_Piece(placement, start, master, state, is_spare or placement.is_copy))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._megatron.param_groups

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        return {piece.master: piece.state for piece in self._pieces}

    def zero_grad(self) -> None:
        self._ddp.zero_grad_buffer()
        self._megatron.zero_grad()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Update:
        """Clip and apply the reduced gradients. If any is not finite, every rank leaves its weights alone."""
        self._megatron.prepare_grads()
        if closure:
            closure()
        scale = self._precision.loss_scale
        norm = self._gradient_norm() / scale.value
        update = Update(norm, not math.isfinite(norm), scale.value, scale.can_fall)
        self._precision.end_step(overflowed=update.skipped)
        if update.skipped:
            return update
        factor = (self.config.clip_grad / (norm + 1e-6) if 0 < self.config.clip_grad < norm else 1) / update.loss_scale
        if factor != 1 and self._pieces:
            torch._foreach_mul_(self._gradients(self._pieces), factor)
        for optimizer in self._optimizers:
            optimizer.optimizer.step()
        self._publish_weights(gather=not self._ddp.ddp_config.overlap_param_gather)
        self._updates += 1
        return update

    def _publish_weights(self, *, gather: bool) -> None:
        """From the masters to the model on every rank. Megatron's own step gathers once for each optimizer."""
        for optimizer in self._optimizers:
            if self.config.reuse_grad_buf_for_mxfp8_param_ag:
                optimizer._copy_main_params_to_param_buffer()
            elif hasattr(optimizer, "_copy_main_params_to_model_params"):  # in plain fp32 they are one tensor
                optimizer._copy_main_params_to_model_params()
        if gather and self.config.use_distributed_optimizer:
            self._ddp.start_param_sync(force_sync=True)

    @staticmethod
    def _gradients(pieces: list[_Piece]) -> list[Tensor]:
        return [piece.master.grad.view(-1) for piece in pieces if piece.master.grad is not None]

    def _gradient_norm(self) -> float:
        squares = torch.zeros((), dtype=torch.float64, device=self._device)
        if gradients := self._gradients([piece for piece in self._pieces if not piece.is_copy]):
            if self._device.type == "cpu":  # where torch's norm loses digits on long tensors
                squares += torch.stack([gradient @ gradient for gradient in gradients]).double().sum()
            else:
                squares += torch.stack(torch._foreach_norm(gradients)).double().square().sum()
        dist.all_reduce(squares)
        return squares.sqrt().item()

    def shards(self, *, weights_only: bool = False) -> list[Shard]:
        """Views of the master weights and moments, to save or to fill."""
        return [
            shard
            for placement, start, master, state, is_copy in self._pieces
            for prefix in (WEIGHTS, *(() if weights_only else _MOMENTS))
            for shard in shards_of(prefix, placement, state.get(prefix, master).view(-1), start, is_copy=is_copy)
        ]

    def state_dict(self) -> dict[str, Any]:
        """What `shards` leaves out."""
        return {"updates": self._updates}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call after filling `shards`: it also brings the model's weights in line with the masters."""
        self._updates = state_dict["updates"]
        for piece in self._pieces:
            piece.state["step"].fill_(self._updates)
        self._publish_weights(gather=True)
