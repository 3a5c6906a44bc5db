"""What the Trainer's and Fabric's precision plugins have in common: every setting, and every conversion."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from megatron.core import ModelParallelConfig
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from tiercel.adapters.megatron_import import engine_load_error
from tiercel.errors import SpecError
from tiercel.model.griffin import Griffin
from tiercel.precision.fp8 import TorchFp8, require_fp8_hardware
from tiercel.precision.loss_scale import LossScale
from tiercel.spec.fp8 import check_without_engine
from tiercel.spec.precision import PrecisionSpec

T = TypeVar("T")

# Keys that Megatron's model config has under the same name.
_MODEL_KEYS = (
    *("fp8", "fp8_recipe", "fp8_margin", "fp8_amax_history_len", "fp8_amax_compute_algo", "fp8_wgrad"),
    *("first_last_layers_bf16", "num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16"),
    *("fp8_dot_product_attention", "fp8_multi_head_attention"),
)


class PrecisionPolicy:
    """Converts Megatron's configs, a model and an optimizer to a precision, and holds the loss scale."""

    def __init__(self, precision: PrecisionSpec | str | int, **settings: Any) -> None:
        """Take the spec's `precision` section, or build it from its mode and its other keys, as NeMo passes them."""
        super().__init__()
        if "mode" in settings:
            raise TypeError("the mode is the first argument, `precision`")
        if isinstance(precision, PrecisionSpec) and not settings:
            self.spec = precision
        else:
            self.spec = PrecisionSpec.parse({"mode": precision, **settings}, "precision")
        if self.spec.mode == "auto":
            raise ValueError("precision: auto is settled when a job starts; here choose 32, bf16-mixed or 16-mixed")
        self.precision: Any = "32-true" if self.spec.mode == "32" else self.spec.mode
        self.loss_scale = LossScale(self.spec)
        self.fp8: TorchFp8 | None = None  # once a Griffin is converted

    def _dtype(self, name: str | None = None) -> torch.dtype:
        return getattr(torch, name or self.spec.compute_dtype)

    def convert_config(self, config: T) -> T:
        """Give a copy of a Megatron model, optimizer or DDP config, set to this precision."""
        spec = self.spec
        types = {"bf16": spec.mode == "bf16-mixed", "fp16": spec.mode == "16-mixed"}
        shared = {"reuse_grad_buf_for_mxfp8_param_ag": spec.reuse_grad_buf_for_mxfp8_param_ag}
        keys: dict[str, Any]
        if isinstance(config, ModelParallelConfig):
            keys = types | {
                "params_dtype": self._dtype(spec.params_dtype),
                "pipeline_dtype": self._dtype(spec.pipeline_dtype or spec.params_dtype),
                "autocast_dtype": self._dtype(),
                "enable_autocast": spec.autocast_enabled,
            }
            if isinstance(config, TransformerConfig):
                keys.update({key: getattr(spec, key) for key in _MODEL_KEYS}, fp8_param=spec.fp8_param_gather)
        elif isinstance(config, OptimizerConfig):
            keys = (types | shared) | {
                "params_dtype": self._dtype(spec.params_dtype),
                "loss_scale": spec.fp16_loss_scale,
                "initial_loss_scale": spec.fp16_initial_loss_scale,
                "min_loss_scale": spec.fp16_min_loss_scale,
                "loss_scale_window": spec.fp16_loss_scale_window,
                "hysteresis": spec.fp16_hysteresis,
                "fp8_recipe": spec.fp8 and spec.fp8_recipe,
            }
        elif isinstance(config, DistributedDataParallelConfig):
            keys = shared | {"grad_reduce_in_fp32": spec.grad_reduce_in_fp32, "fp8_param_gather": spec.fp8_param_gather}
        else:
            raise TypeError(f"expected a Megatron model, optimizer or DDP config, not {type(config).__name__}")
        converted = copy(config)  # its constructor would refuse FP8 experts without Transformer Engine
        vars(converted).update(keys)
        return converted

    def convert_module(self, module: nn.Module) -> nn.Module:
        """Wrap a Megatron model, one with a `config`, for this precision; a second call changes nothing."""
        config = getattr(module, "config", None)  # a MegatronGriffinModel builds itself when asked for this
        if self.spec.mode == "32" or any(isinstance(part, Float16Module) for part in module.modules()):
            return module
        if not isinstance(config, ModelParallelConfig):
            raise TypeError(f"{type(module).__name__} has no Megatron config; this plugin converts Megatron models")
        griffin = next((part for part in module.modules() if isinstance(part, Griffin)), None)
        if self.spec.params_dtype != "float32":
            biases = {router: router.bias for router in (griffin.routers().values() if griffin else ())}
            module = Float16Module(self.convert_config(config), module)
            for router, bias in biases.items():  # half precision would round their small updates away
                router.bias = bias
            if griffin:  # else it looks for Megatron's global process groups
                module.pg_collection = griffin.blueprint.groups.for_megatron()
        if self.spec.fp8 and not (self.fp8 and self.fp8.griffin is griffin):
            if not griffin:
                raise TypeError("precision.fp8: this plugin can give FP8 to a Griffin only")
            self.fp8 = self._use_fp8(griffin)
        return module

    def _use_fp8(self, griffin: Griffin) -> TorchFp8:
        """Choose the FP8 back end for the model's device, and have it replace the matmuls."""
        device = next(griffin.parameters()).device
        why_not = engine_load_error() if device.type == "cuda" else "the model is not on a GPU"
        if why_not and (problems := list(check_without_engine(self.spec, why_not))):
            raise SpecError(problems)
        settled = self.spec.settled(on_gpus=device.type == "cuda", has_engine=lambda: not why_not)
        spec = PrecisionSpec.parse(settled, "precision")
        require_fp8_hardware(device)
        if spec.fp8_backend == "torch":
            return TorchFp8(griffin, spec)
        from tiercel.precision.engine import EngineFp8

        return EngineFp8(griffin, spec)

    def convert_optimizer(self, optimizer: T) -> T:
        """Check that a Megatron optimizer was built for this precision, and give it back unchanged."""
        config = getattr(optimizer, "config", None)
        if not isinstance(config, OptimizerConfig):
            raise TypeError(f"{type(optimizer).__name__} is not a Megatron optimizer")
        if (config.bf16, config.fp16) != (self.spec.mode == "bf16-mixed", self.spec.mode == "16-mixed"):
            raise ValueError(
                f"the optimizer was not built for {self.precision}; pass its config through convert_config"
            )
        return optimizer

    def convert_input(self, data: Any) -> Any:
        """Give the input unchanged: tokens are integers, and the wrapped module casts floating-point inputs itself."""
        return data

    def convert_output(self, data: Any) -> Any:
        """Cast floating-point outputs to fp32."""
        return apply_to_collection(data, Tensor, lambda x: x.float() if x.is_floating_point() else x)

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Enter autocast, if the spec enables it. Otherwise the weights themselves are in half precision."""
        with ExitStack() as stack:
            if self.spec.autocast_enabled:
                stack.enter_context(torch.autocast("cpu", self._dtype()))
                if torch.cuda.is_available():
                    stack.enter_context(torch.autocast("cuda", self._dtype()))
            yield

    def lower_loss_scale(self) -> None:
        """Prepare to run a batch again after its gradients have overflowed."""
        self.loss_scale.lower()
        if self.fp8:
            self.fp8.discard_step()

    def end_step(self, *, overflowed: bool) -> None:
        """Advance the loss scale and the FP8 scales. Every rank calls this after each step, taken or skipped."""
        self.loss_scale.update(overflowed=overflowed)
        if self.fp8:
            self.fp8.end_step()

    def state_dict(self) -> dict[str, Any]:
        """Give the state of the loss scale and of FP8. Every rank must call this."""
        return {"loss_scale": self.loss_scale.state_dict(), "fp8": self.fp8.state_dict() if self.fp8 else None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gave."""
        self.loss_scale.load_state_dict(state_dict["loss_scale"])
        if self.fp8 and state_dict["fp8"]:
            self.fp8.load_state_dict(state_dict["fp8"])
