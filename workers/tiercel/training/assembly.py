"""A job's Trainer, straight from its spec."""

from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
import torch.distributed as dist
from lightning.fabric.plugins.environments.lightning import LightningEnvironment

from tiercel.data.sampler import MegatronDataSampler
from tiercel.precision.plugin import MegatronMixedPrecision
from tiercel.spec.course import Phase
from tiercel.training.strategy import ShardedStrategy
from tiercel.training.token_drop import MegatronTokenDropCallback


class _JoinedGroup(LightningEnvironment):
    """Tells Lightning that the processes exist and have already met."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return dist.get_world_size()

    def global_rank(self) -> int:
        return dist.get_rank()


def build_trainer(phase: Phase, accelerator: Any, devices: list[int] | int, timeout: timedelta) -> pl.Trainer:
    spec = phase.spec
    batch, moe = spec.batch, spec.moe
    sampler = MegatronDataSampler(
        batch.seq_length,
        batch.micro_batch_size,
        batch.global_batch_size,
        batch.rampup_batch_size,
        "single",  # the corpus is already in the job's order, epochs and all
        schedule=batch.schedule,
    )
    sampler.whole_shares = True
    trainer = pl.Trainer(
        accelerator=accelerator,
        devices=devices,
        strategy=ShardedStrategy(spec.parallel, sampler, _JoinedGroup(), timeout, gathers_late=True),
        plugins=MegatronMixedPrecision(spec.precision.mode, **spec.precision.model_dump(exclude={"mode"})),
        callbacks=[MegatronTokenDropCallback(moe.capacity_factor, moe.pads)] if moe else [],
        max_steps=phase.last_step,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # A job's stops come from its driver. Lightning would wait for the device in each step, to ask about SIGTERM.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer
