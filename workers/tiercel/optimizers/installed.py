"""An installed optimizer: it gets every parameter, whole."""

from typing import cast

import torch
from torch import Tensor

from tiercel.kinds.hosting import build_optimizer
from tiercel.kinds.installed import InstalledOptimizerKind
from tiercel.optimizers.pieces import OptimizerShard, Setting, Updater
from tiercel.optimizers.whole import WholeTensors
from tiercel.spec.optimizer import OptimizerSpec


def updaters(spec: OptimizerSpec, pieces: list[OptimizerShard], setting: Setting) -> list[Updater]:
    plugin = cast(InstalledOptimizerKind, spec.kind).plugin

    def build(weight: Tensor) -> torch.optim.Optimizer:
        return build_optimizer(plugin.entry.load(), weight, spec.lr, spec.options)

    return [WholeTensors(spec, pieces, setting, build, blamed=plugin.blamed)]
