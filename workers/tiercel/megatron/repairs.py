"""Every change that Tiercel makes to megatron-core 0.16.1 on all devices, each with its reason."""

import weakref
from typing import Any

import megatron.core.optimizer
from megatron.core.distributed import DistributedDataParallel
from torch import nn


class CollectableDDP(DistributedDataParallel):
    """Megatron's gradient hooks hold their DDP from inside autograd, where the garbage collector cannot see the cycle.
    Each finished Trainer would keep its model, its optimizer and its groups' polling threads for ever."""

    def _make_backward_post_hook(self, param: nn.Parameter) -> Any:
        return DistributedDataParallel._make_backward_post_hook(weakref.proxy(self), param)


def apply_repairs() -> None:
    # Megatron picks its Adam by what is installed, and each keeps its state differently. With torch's
    # everywhere, updates and checkpoints do not depend on whether Transformer Engine or Apex is there.
    megatron.core.optimizer.USING_PYTORCH_OPTIMIZER = True
