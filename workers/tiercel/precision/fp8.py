"""FP8 through torch, and what it shares with any other back end: which products it replaces, and their amax."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tiercel.errors import SpecError, problem
from tiercel.kernels.accumulation import MainGrad
from tiercel.kernels.fp8 import INPUT, Quantized, Quantizer, fp8_linear, quantized_weight
from tiercel.model.griffin import Griffin
from tiercel.model.matmul import LinearMatmul, Operands
from tiercel.spec.precision import PrecisionSpec

FP8_CAPABILITY = (8, 9)


def gradient_type(spec: PrecisionSpec) -> torch.dtype:
    return torch.float8_e5m2 if spec.fp8 == "hybrid" else torch.float8_e4m3fn


def require_fp8_hardware(device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise SpecError([problem("precision.fp8", f"{name} has no FP8, which came with sm_89; remove the key")])


class Fp8Matmul(LinearMatmul):
    """Evaluation is not quantised, so it neither touches an amax nor depends on its batches."""

    def __init__(self, spec: PrecisionSpec) -> None:
        super().__init__()
        self.quantizer = Quantizer(gradient_type(spec), spec.fp8_margin)
        self._wgrad = spec.fp8_wgrad
        self._weight: Quantized | None = None

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        rows: list[int] | None = None,
        x8: Quantized | None = None,
    ) -> Tensor:
        if not self.training:
            return super().forward(x, weight, bias, rows)
        output = fp8_linear(x, weight, self.quantizer, rows, wgrad=self._wgrad, x8=x8, w8=self._weight)
        return output if bias is None else output + bias

    def several(self, x: Tensor, layers: Sequence[Operands], rows: list[int] | None, *, join: bool) -> list[Tensor]:
        """Never joined, as each weight has its own scale."""
        others = [cast(Fp8Matmul, product).quantizer for product, _, _ in layers[1:]]
        x8 = self.quantizer.rows(x, INPUT, rows, others) if self.training else None
        return [product(x, weight, bias, rows, x8) for product, weight, bias in layers]

    def accumulate_into(self, sink: MainGrad) -> None:
        """`torch._scaled_mm` cannot add to its output."""

    def begin_step(self, weight: Tensor) -> None:
        self._weight = quantized_weight(weight, self.quantizer)

    def end_step(self) -> None:
        self._weight = None


class TorchFp8:
    """Under delayed scaling, every rank keeps one table of all products' amax, which advances once a step.

    A step's amax is the largest on any rank, so the scales do not depend on how the batch was divided.
    """

    def __init__(self, griffin: Griffin, spec: PrecisionSpec) -> None:
        self.spec, self.griffin = spec, griffin
        layers = spec.fp8_layers(griffin.blueprint.model.num_layers)
        self.products: dict[str, Any] = {}
        for name, linear in list(griffin.layers.named_modules(prefix="layers")):
            if isinstance(getattr(linear, "matmul", None), LinearMatmul) and int(name.split(".")[1]) in layers:
                self.products[name] = linear.matmul = self.product_for(linear).train(linear.training)

        self.names = sorted(self.products) if spec.fp8_recipe == "delayed" else []
        if dist.is_initialized():  # other pipeline stages have other products
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, self.names)
            self.names = sorted(set().union(*everyone))
        self.amax = torch.zeros(len(self.names), 3)  # what decides the scales
        self.history = torch.zeros(len(self.names), spec.fp8_amax_history_len, 3)  # newest last
        self._is_warm = False
        self.hand_out()

    @property
    def device(self) -> torch.device:
        return next(self.griffin.parameters()).device

    def product_for(self, linear: nn.Module) -> LinearMatmul:
        """The one place that chooses how a linear layer multiplies."""
        return Fp8Matmul(self.spec)

    def end_step(self) -> None:
        """Called by every rank."""
        if not self.names:
            return
        nothing = torch.zeros(3, device=self.device)
        seen = torch.stack([self.products[n].quantizer.seen if n in self.products else nothing for n in self.names])
        if dist.is_initialized():
            dist.all_reduce(seen, dist.ReduceOp.MAX)
        self.history = torch.cat([self.history[:, 1:].to(seen), seen[:, None]], dim=1)
        newest = self.history.amax(1) if self.spec.fp8_amax_compute_algo == "max" else seen
        self.amax = torch.where(newest > 0, newest, self.amax.to(seen))
        self.hand_out()

    def discard_step(self) -> None:
        """Forget the amax of passes that are about to be repeated."""
        self.hand_out()

    def hand_out(self) -> None:
        """Tensors of their own: torch.compile would copy a view that is not aligned, and `seen` would stay 0."""
        self._is_warm = bool(self.names) and (self._is_warm or bool(self.amax.all()))  # so only the first steps wait
        for name, amax in zip(self.names, self.amax.to(self.device), strict=True):
            if name in self.products:
                quantizer = self.products[name].quantizer
                quantizer.amax, quantizer.seen = amax.clone(), torch.zeros_like(amax)
                quantizer.is_warm = self._is_warm

    def state_dict(self) -> dict[str, Any]:
        """Called by every rank."""
        return {"names": self.names, "amax": self.amax.cpu(), "history": self.history.cpu()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """From either back end and any layout. Products that the state lacks start afresh."""
        stored = {name: row for row, name in enumerate(state["names"])}
        length = min(self.history.shape[1], state["history"].shape[1])
        for row, name in enumerate(self.names):
            if name in stored:
                self.amax[row] = state["amax"][stored[name]]
                self.history[row, -length:] = state["history"][stored[name], -length:]
        self.amax, self._is_warm = self.amax.to(self.device), False
        self.hand_out()
