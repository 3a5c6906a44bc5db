"""`MegatronMixedPrecision`: half-precision compute against fp32 master weights."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins import Precision
from lightning_utilities import apply_to_collection
from megatron.core import ModelParallelConfig
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from tiercel.spec.precision import PrecisionSpec

T = TypeVar("T")


def _cast_floats(data: Any, dtype: torch.dtype) -> Any:
    return apply_to_collection(data, Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x)


class MegatronMixedPrecision(Precision):
    """`precision` is the spec's `precision.mode`: 32 or bf16-mixed, in any of their spellings."""

    def __init__(self, precision: str | int, *, grad_reduce_in_fp32: bool = True) -> None:
        super().__init__()
        keys = {"mode": precision, "grad_reduce_in_fp32": grad_reduce_in_fp32}
        self._spec = PrecisionSpec.parse(keys, "precision")
        if self._spec.mode == "auto":
            raise ValueError("precision: auto is settled when a job starts; here choose 32 or bf16-mixed")
        self._is_bf16 = self._spec.mode == "bf16-mixed"
        self._dtype = torch.bfloat16 if self._is_bf16 else torch.float32
        self.precision = "bf16-mixed" if self._is_bf16 else "32-true"

    def convert_config(self, config: Any) -> Any:
        """A copy of a Megatron model, optimizer or DDP config, set to this precision."""
        types = {"bf16": self._is_bf16, "fp16": False, "params_dtype": self._dtype}
        if isinstance(config, ModelParallelConfig):
            return replace(config, **types, pipeline_dtype=self._dtype, autocast_dtype=self._dtype)
        if isinstance(config, OptimizerConfig):
            return replace(config, **types)
        if isinstance(config, DistributedDataParallelConfig):
            return replace(config, grad_reduce_in_fp32=self._spec.grad_reduce_in_fp32)
        raise TypeError(f"expected a Megatron model, optimizer or DDP config, not {type(config).__name__}")

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Wrap a Megatron model, one with a `config`, for half precision; a second call changes nothing."""
        if not self._is_bf16 or any(isinstance(part, Float16Module) for part in module.modules()):
            return module
        if not isinstance(getattr(module, "config", None), ModelParallelConfig):
            raise TypeError(f"{type(module).__name__} has no Megatron config; train it with MegatronStrategy")
        return Float16Module(self.convert_config(module.config), module)

    def convert_optimizer(self, optimizer: T) -> T:
        config = getattr(optimizer, "config", None)
        if not isinstance(config, OptimizerConfig):
            raise TypeError(f"{type(optimizer).__name__} is not a Megatron optimizer")
        if config.bf16 != self._is_bf16 or config.fp16:
            raise ValueError(
                f"the optimizer was not built for {self.precision}; pass its config through convert_config"
            )
        return optimizer

    def convert_input(self, data: Any) -> Any:
        """Unchanged: tokens are integers, and the wrapped module casts floating-point inputs itself."""
        return data

    def convert_output(self, data: Any) -> Any:
        return _cast_floats(data, torch.float32)

    def forward_context(self) -> AbstractContextManager[None]:
        """No autocast: the weights themselves are in half precision."""
        return nullcontext()
