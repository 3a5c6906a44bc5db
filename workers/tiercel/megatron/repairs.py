"""Faults of megatron-core that Tiercel mends on all devices, each with its reason."""

import weakref
from collections.abc import Callable
from typing import Any

import megatron.core.optimizer
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor, nn


class CollectableDDP(DistributedDataParallel):
    """Megatron's gradient hooks hold their DDP from inside autograd, where the garbage collector cannot see the cycle.
    Each finished Trainer would keep its model, its optimizer and its groups' polling threads for ever."""

    def _make_backward_post_hook(self, param: nn.Parameter) -> Any:
        """A compiled graph calls the hook of every weight that it reads, also of one that it gives no gradient."""
        hook = DistributedDataParallel._make_backward_post_hook(weakref.proxy(self), param)
        return lambda *_: None if param.grad is None else hook()

    def gradient_reporter(self) -> Callable[[Tensor], None]:
        """For a parameter whose gradient has been added to `main_grad` with no part for autograd."""
        ddp = weakref.proxy(self)

        def report(parameter: Tensor) -> None:
            if ddp.ddp_config.overlap_grad_reduce:
                ddp.param_to_bucket_group[parameter].register_grad_ready(parameter, ddp.force_all_reduce)

        return report


def apply_repairs() -> None:
    # Megatron picks its Adam by what is installed, and each keeps its state differently. With torch's
    # everywhere, updates and checkpoints do not depend on whether Transformer Engine or Apex is there.
    megatron.core.optimizer.USING_PYTORCH_OPTIMIZER = True
