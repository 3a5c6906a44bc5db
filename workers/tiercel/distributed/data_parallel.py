"""Data parallelism: gradient accumulation, the gradients' reduction, and the all-gather of ZeRO's updated shards."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from tiercel.adapters.megatron import CollectableDDP, wait_for_params_by_layer


class DataParallel(ABC):
    """What a training step asks of data parallelism. Each parameter accumulates its gradient in `main_grad`."""

    @abstractmethod
    def zero_grad(self) -> None:
        """Clear the accumulated gradients, at the start of a step."""

    @abstractmethod
    def no_sync(self) -> AbstractContextManager[None]:
        """Give the context of every micro-batch but the last, whose gradients are only accumulated."""

    @abstractmethod
    def finish_grad_sync(self, **options: Any) -> None:
        """Sum the gradients over the ranks that share each parameter, at the end of a step."""

    @abstractmethod
    def gather_params(self, *, may_overlap: bool) -> None:
        """Bring the updated weights to every rank. With `may_overlap`, the next forward pass may do that instead."""


class MegatronDataParallel(DataParallel):
    """Data parallelism through megatron-core's DDP, whose buckets are reduced during the last backward pass."""

    def __init__(
        self,
        model_config: TransformerConfig,
        config: DistributedDataParallelConfig,
        module: nn.Module,
        param_readers: Iterable[tuple[nn.Module, nn.Module]],
    ) -> None:
        """`param_readers` pairs each part of the model with the module that first needs its weights, reader first."""
        self.config = config
        self.ddp = CollectableDDP(model_config, config, module)
        self.mark_grad_ready: Callable[[Tensor], None] = self.ddp.grad_ready_callback()
        if config.overlap_param_gather:
            wait_for_params_by_layer(self.ddp, param_readers)

    def zero_grad(self) -> None:
        self.ddp.zero_grad_buffer()

    def no_sync(self) -> AbstractContextManager[None]:
        return self.ddp.no_sync()

    def finish_grad_sync(self, **options: Any) -> None:
        finalize_model_grads([self.ddp], None, **options)  # given no token count, it leaves the sums unscaled

    def gather_params(self, *, may_overlap: bool) -> None:
        if self.config.use_distributed_optimizer and not (may_overlap and self.config.overlap_param_gather):
            self.ddp.start_param_sync(force_sync=True)

    @contextmanager
    def unsharded_grads(self, loss_scale: float) -> Iterator[None]:
        """Make each `main_grad` whole and unscaled for a while. ZeRO leaves each rank only its own shard's sum."""
        buffers = self.ddp.buffers + self.ddp.expert_parallel_buffers
        for buffer in buffers:
            if self.config.use_distributed_optimizer:
                group = buffer.data_parallel_group
                for bucket in buffer.buckets:
                    own = bucket.grad_data.chunk(group.size())[group.rank()]
                    dist.all_gather_into_tensor(bucket.grad_data, own.clone(), group=group)
            buffer.grad_data /= loss_scale
        yield
        for buffer in buffers:
            buffer.grad_data *= loss_scale
