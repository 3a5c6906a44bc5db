"""Runs an optimizer that a plugin has installed. It is given every parameter unsharded."""

from typing import cast

import torch
from torch import Tensor

from tiercel.kinds.hosting import build_optimizer
from tiercel.kinds.installed import InstalledOptimizerKind
from tiercel.optimizers.updater import OptimizerShard, Updater, UpdaterContext
from tiercel.optimizers.whole import WholeTensorUpdater
from tiercel.spec.optimizer import OptimizerSpec


def updaters(spec: OptimizerSpec, shards: list[OptimizerShard], context: UpdaterContext) -> list[Updater]:
    """Update every parameter with the plugin's optimizer."""
    plugin = cast(InstalledOptimizerKind, spec.kind).plugin

    def build(weight: Tensor) -> torch.optim.Optimizer:
        return build_optimizer(plugin.entry.load(), weight, spec.lr, spec.options)

    return [WholeTensorUpdater(spec, shards, context, build, blamed=plugin.blamed)]
