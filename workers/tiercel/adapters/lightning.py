"""Tiercel's uses of Lightning's internals."""

from copy import copy
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.plugins import ClusterEnvironment
from lightning.fabric.utilities.distributed import _init_dist_connection
from torch.utils.data import DataLoader


def init_process_group(environment: ClusterEnvironment, backend: str, timeout: timedelta) -> None:
    """Create the default process group as `DDPStrategy` does, but with no `device_id`.

    Given one, torch would split the whole world for each of Megatron's groups, most of which are never used.
    """
    _init_dist_connection(environment, backend, timeout=timeout)


def disable_distributed_sampler(trainer: pl.Trainer) -> None:
    """Keep Lightning from dividing the data among the ranks, which the data sampler does."""
    trainer._accelerator_connector.use_distributed_sampler = False


def disable_sigterm_broadcast(trainer: pl.Trainer) -> None:
    """Keep Lightning from asking all ranks about SIGTERM in each step, which is a host-device sync."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def set_global_step(trainer: pl.Trainer, step: int) -> None:
    """Set all of the fit loop's counters. They follow from the step, so checkpoints hold none of them."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = step
    for tracker in (loop.manual_optimization.optim_step_progress.total, loop.batch_progress.total):
        vars(tracker).update(dict.fromkeys(vars(tracker), step))


def without_prediction_wrapper(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Give the loader its own batch sampler back, which `Trainer.predict` has wrapped to record indices."""
    inner = getattr(getattr(loader, "batch_sampler", None), "_batch_sampler", None)
    if inner is None:
        return loader
    loader = copy(loader)
    vars(loader)["batch_sampler"] = inner
    return loader
