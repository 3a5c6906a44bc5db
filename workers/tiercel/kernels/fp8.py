"""Matrix products with FP8 operands, each scaled as a whole tensor.

A GPU multiplies with `torch._scaled_mm`. A CPU quantises the same way and multiplies in fp32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tiercel.kernels.products import operand

INPUT, WEIGHT, GRADIENT = range(3)
_ALIGNMENT = 16  # of the sides of `_scaled_mm`'s operands

Multiply = Callable[[Tensor, Tensor, Tensor, Tensor, torch.dtype], Tensor]


@torch.library.custom_op("tiercel::note_amax", mutates_args=())
def _note(seen: Tensor, role: int, amax: Tensor) -> Tensor:
    """Raises `seen`, and gives `amax` back. torch.compile allows no declared write in a backward pass; this one is
    safe to hide, because no graph reads `seen` and doing it twice changes nothing."""
    seen.data[role].clamp_(min=amax.nan_to_num(0, posinf=0))
    return amax.clone()


_note.register_fake(lambda _seen, _role, amax: torch.empty_like(amax))


@dataclass
class Quantizer:
    """Scales one product's input, weight and output gradient, so that the largest magnitude (amax) just fits."""

    gradient_type: torch.dtype
    margin: int = 0
    # Under delayed scaling, both [3]:
    amax: Tensor | None = None  # from earlier steps; where it is still 0, a tensor's own counts
    seen: Tensor | None = None  # so far in this step

    def __call__(self, tensor: Tensor, role: int) -> tuple[Tensor, Tensor]:
        """The FP8 values, and the factor that restores them."""
        dtype = self.gradient_type if role == GRADIENT else torch.float8_e4m3fn
        amax = own = tensor.abs().amax().float() if tensor.numel() else tensor.new_zeros((), dtype=torch.float32)
        if self.amax is not None:
            own, earlier = _note(self.seen, role, own), self.amax[role]
            amax = torch.where(earlier > 0, earlier, own)
        largest = torch.finfo(dtype).max
        factor = (amax * (2**self.margin / largest)).clamp(min=torch.finfo(torch.float32).tiny)
        values = (tensor.float() / factor).clamp_(-largest, largest).to(dtype)
        return values, torch.where(own.isfinite(), factor, torch.nan)  # saturating must not hide an overflow


def multiply_reference(a: Tensor, a_factor: Tensor, b: Tensor, b_factor: Tensor, dtype: torch.dtype) -> Tensor:
    """a: [m, k]. b: [n, k]. Gives [m, n]."""
    return (a.float() @ b.float().T).mul_(a_factor).mul_(b_factor).to(dtype)


def multiply_scaled(a: Tensor, a_factor: Tensor, b: Tensor, b_factor: Tensor, dtype: torch.dtype) -> Tensor:
    if not (a.numel() and b.numel()):
        return a.new_zeros(len(a), len(b), dtype=dtype)

    def aligned(x: Tensor) -> Tensor:
        padding = (0, -x.shape[1] % _ALIGNMENT, 0, -x.shape[0] % _ALIGNMENT)
        return (pad(x.view(torch.uint8), padding).view(x.dtype) if any(padding) else x).contiguous()

    return torch._scaled_mm(aligned(a), aligned(b).T, a_factor, b_factor, out_dtype=dtype)[: len(a), : len(b)]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, rows: list[int], quantize: Quantizer, wgrad: bool, multiply: Multiply
    ) -> Tensor:
        (x8, x_factor), (w8, w_factor) = quantize(x, INPUT), quantize(weight, WEIGHT)
        ctx.save_for_backward(x8 if wgrad else x, x_factor, w8, w_factor)
        ctx.settings = rows, quantize, wgrad, multiply
        with torch.autocast(x.device.type, enabled=False):
            return _joined(
                [multiply(a, x_factor, b, w_factor, x.dtype) for a, b in zip(x8.split(rows), w8, strict=True)]
            )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_factor, w8, w_factor = ctx.saved_tensors
        rows, quantize, wgrad, multiply = ctx.settings
        g8, g_factor = quantize(grad, GRADIENT)
        d_x = [multiply(g, g_factor, w.T, w_factor, grad.dtype) for g, w in zip(g8.split(rows), w8, strict=True)]
        pairs = zip((g8 if wgrad else grad).split(rows), x.split(rows), strict=True)
        if wgrad:
            d_weight = [multiply(g.T, g_factor, a.T, x_factor, grad.dtype)[None] for g, a in pairs]
        else:
            d_weight = [(operand(g).T @ operand(a))[None] for g, a in pairs]
        return _joined(d_x), _joined(d_weight), None, None, None, None


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    quantize: Quantizer,
    rows: list[int] | None = None,
    *,
    wgrad: bool = True,
    multiply: Multiply | None = None,
) -> Tensor:
    """As `linear`, or with `rows` as `grouped_linear`. Without `wgrad`, the weight's gradient is not in FP8."""
    multiply = multiply or (multiply_reference if x.is_cpu else multiply_scaled)
    flat, groups = x.flatten(0, -2), weight if rows else weight[None]
    return _Fp8Linear.apply(flat, groups, rows or [len(flat)], quantize, wgrad, multiply).unflatten(0, x.shape[:-1])
