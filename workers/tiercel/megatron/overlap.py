"""Gathering the updated parameters while the first layers already compute."""

from collections.abc import Iterable
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from torch import nn


def wait_by_module(ddp: DistributedDataParallel, waits: Iterable[tuple[nn.Module, nn.Module]]) -> None:
    """Each first module waits for the second's parameters. Megatron's own hooks sit on every submodule, where they
    would break a compiled layer's graph, and miss a weight that is used outside its module's `forward`."""
    ddp.disable_forward_pre_hook(param_sync=False)
    for module, owner in waits:
        trained = (parameter for parameter in owner.parameters() if parameter.requires_grad)
        buckets = list(dict.fromkeys(ddp.param_to_bucket_group[parameter] for parameter in trained))

        def wait(*_: object, buckets: list[Any] = buckets) -> None:
            for bucket in buckets:
                bucket.finish_param_sync()

        module.register_forward_pre_hook(wait)
