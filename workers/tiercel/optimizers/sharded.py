"""The optimizer that a Trainer sees: megatron-core's master weights, updated by the spec's kind of optimizer."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor

from tiercel.adapters.megatron import copy_masters_to_model, cuda_type_names, master_weights
from tiercel.distributed.data_parallel import MegatronDataParallel
from tiercel.distributed.groups import Groups
from tiercel.distributed.megatron_configs import optimizer_config
from tiercel.distributed.placement import WEIGHTS, Placement, Shard
from tiercel.model.parameters import traits_of
from tiercel.optimizers.pieces import OptimizerShard, Setting, Updater
from tiercel.precision.policy import PrecisionPolicy
from tiercel.spec.optimizer import OptimizerSpec


class Update(NamedTuple):
    grad_norm: float  # before clipping
    skipped: bool
    loss_scale: float  # that this step used


class ShardedOptimizer(torch.optim.Optimizer):
    """Megatron shards and keeps the master weights, and gathers the parameters. Its own optimizer never steps.

    Its checkpoints either gather the whole state on every rank or fit one layout only, and without Transformer Engine
    its gradient norm waits for the device once per tensor. Both are done here instead.
    """

    def __init__(
        self,
        spec: OptimizerSpec,
        data_parallel: MegatronDataParallel,
        placements: Mapping[Tensor, Placement],
        precision: PrecisionPolicy,
        groups: Groups,
        seed: int,
    ) -> None:
        ddp, is_distributed = data_parallel.ddp, data_parallel.config.use_distributed_optimizer
        config = precision.convert_config(optimizer_config(spec, distributed=is_distributed))
        self.config, self.defaults, self._data_parallel, self._precision = config, {}, data_parallel, precision
        self._parameters, self._device = list(placements), next(ddp.parameters()).device
        self._updates = 0  # skipped steps do not count
        self.last_update: Update | None = None
        self._scaled_norm: float | None = None  # from `has_overflowed`, so that the step does not wait for it again
        self.shows_gradients = False  # to the closure, in which Lightning calls `on_before_optimizer_step`
        with cuda_type_names():
            self._megatron = get_megatron_optimizer(
                # Under bf16 it keeps master weights as under fp16, but leaves the loss scale to the plugin.
                replace(config, bf16=config.bf16 or config.fp16, fp16=False, loss_scale=None),
                [ddp],
                {},
                use_gloo_process_groups=False,
            )
        # One for dense and one for expert parameters; a stub where this pipeline stage has none of a kind.
        self._inner_optimizers = [each for each in self._megatron.chained_optimizers if not each.is_stub_optimizer]
        self._pieces = []
        for inner in self._inner_optimizers:
            for parameter, start, master in master_weights(inner, self._parameters):
                at = placements[parameter]
                is_copy = at.is_copy or (not is_distributed and at.replica > 0)
                self._pieces.append(OptimizerShard(at, traits_of(parameter), start, master, is_copy))
        setting = Setting(groups, self._device, seed, config.bf16 or config.fp16)
        self._updaters: list[Updater] = resolve_name(spec.kind.updaters)(spec, self._pieces, setting)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for updater in self._updaters for group in updater.param_groups]

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:  # type: ignore[override]
        return {weight: state for updater in self._updaters for weight, state in updater.state.items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._data_parallel.zero_grad()
        self._megatron.zero_grad()

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Update:  # type: ignore[override]
        """Clip and apply the reduced gradients. If any is not finite, every rank leaves its weights alone."""
        self._megatron.prepare_grads()
        if closure:
            with self.gradients_shown() if self.shows_gradients else nullcontext():
                closure()
        scale = self._precision.loss_scale
        norm = (self._gradient_norm() if self._scaled_norm is None else self._scaled_norm) / scale.value
        self._scaled_norm = None
        self.last_update = update = Update(norm, not math.isfinite(norm), scale.value)
        self._precision.end_step(overflowed=update.skipped)
        if update.skipped:
            return update
        factor = (self.config.clip_grad / (norm + 1e-6) if 0 < self.config.clip_grad < norm else 1) / update.loss_scale
        if factor != 1 and self._pieces:
            torch._foreach_mul_(self._gradients(self._pieces), factor)
        for updater in self._updaters:
            updater.step(self._updates)
        self._publish_weights(may_overlap=True)
        self._updates += 1
        return update

    @torch.no_grad()
    def has_overflowed(self) -> bool:
        """Tell every rank whether any of the reduced gradients is not finite."""
        self._megatron.prepare_grads()
        self._scaled_norm = self._gradient_norm()
        return not math.isfinite(self._scaled_norm)

    def _publish_weights(self, *, may_overlap: bool) -> None:
        """Copy the master weights into the model, on every rank."""
        for inner in self._inner_optimizers:
            copy_masters_to_model(inner, through_grad_buffer=self.config.reuse_grad_buf_for_mxfp8_param_ag)
        self._data_parallel.gather_params(may_overlap=may_overlap)

    @staticmethod
    def _gradients(pieces: list[OptimizerShard]) -> list[Tensor]:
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

    @contextmanager
    def gradients_shown(self) -> Iterator[None]:
        """Each parameter has its reduced, unscaled gradient as `grad`, to read or to change. Megatron keeps them
        elsewhere, and its distributed optimizer only a shard on each rank. Entered by every rank."""
        self._scaled_norm = None
        parameters: list[Any] = self._parameters
        with self._data_parallel.unsharded_grads(self._precision.loss_scale.value):
            for parameter in parameters:
                parameter.grad_dtype, parameter.grad = None, parameter.main_grad
            yield
            for parameter in parameters:
                parameter.main_grad.copy_(0 if parameter.grad is None else parameter.grad)
                parameter.grad, parameter.grad_dtype = None, parameter.dtype
        self._megatron.prepare_grads()

    def _master_shards(self) -> list[Shard]:
        return [shard for piece in self._pieces for shard in piece.shards(WEIGHTS, piece.master)]

    def shards(self, *, weights_only: bool = False) -> list[Shard]:
        """Views of the master weights and the state, to save."""
        updaters = [] if weights_only else self._updaters
        return [*self._master_shards(), *(shard for updater in updaters for shard in updater.shards())]

    def state_dict(self) -> dict[str, Any]:
        """What `shards` leaves out. Called by every rank."""
        described = (item for updater in self._updaters for item in updater.describe().items())
        return {"updates": self._updates, **dict(described)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise TypeError("this optimizer's state is sharded; resume with Trainer.fit(ckpt_path=...)")

    @torch.no_grad()
    def restore(self, stored: dict[str, Any], fill: Callable[[list[Shard]], None]) -> None:
        """From what `state_dict` gave. It also brings the model's weights in line with the masters."""
        self._updates = stored["updates"]
        fill([*self._master_shards(), *(shard for each in self._updaters for shard in each.begin_loading(stored))])
        for updater in self._updaters:
            updater.finish_loading()
        self._publish_weights(may_overlap=False)
