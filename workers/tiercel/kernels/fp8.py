"""Matrix products with FP8 operands, each scaled as a whole tensor.

A GPU quantises in one Triton kernel and multiplies with `torch._scaled_mm`. A CPU quantises the same way and
multiplies in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tiercel.kernels.backends import backend, uses_triton
from tiercel.kernels.matmul import operand

INPUT, WEIGHT, GRADIENT = range(3)
_ALIGNMENT = 16  # of the sides of `_scaled_mm`'s operands


class Quantized(NamedTuple):
    """Hopper's FP8 products need both operands to run along the summed side, so each pass has its own copy."""

    values: Tensor  # [groups, rows, columns]
    transposed: Tensor  # [groups, columns, rows]
    factor: Tensor  # that restores them


def quantize_reference(x: Tensor, amax: Tensor, dtype: torch.dtype, margin: int) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(dtype).max
    factor = (amax * (2**margin / largest)).clamp(min=torch.finfo(torch.float32).tiny)
    return (x.float() / factor).clamp_(-largest, largest).to(dtype), factor


@torch.library.custom_op("tiercel::note_amax", mutates_args=())
def _note(seen: list[Tensor], role: int, amax: Tensor, factor: Tensor) -> Tensor:
    """Raises each of `seen`, and gives the factor: NaN if the tensor was not finite, which saturating must not hide.

    torch.compile allows no declared write in a backward pass. This one is safe to hide, because no graph reads `seen`
    and doing it twice changes nothing.
    """
    if uses_triton(amax.device) and seen:
        return backend("fp8", amax.device).note(seen, role, amax, factor)
    for table in seen:
        table.data[role].clamp_(min=amax.nan_to_num(0, posinf=0))
    return torch.where(amax.isfinite(), factor, torch.nan)


_note.register_fake(lambda _seen, _role, amax, _factor: torch.empty_like(amax))


@torch.library.custom_op("tiercel::quantize", mutates_args=())
def _quantize(x: Tensor, amax: Tensor | None, role: int, dtype: torch.dtype, margin: int) -> list[Tensor]:
    """The values, their transposes, the factor and the tensor's own amax. Without `amax`, a pass finds that first."""
    known = None if amax is None else amax[role]
    return backend("fp8", x.device).quantize(x.contiguous(), known, dtype, 2**margin / torch.finfo(dtype).max)


@_quantize.register_fake
def _quantized_shapes(x: Tensor, amax: Tensor | None, role: int, dtype: torch.dtype, margin: int) -> list[Tensor]:
    scalars = (x.new_empty((), dtype=torch.float32) for _ in range(2))
    return [x.new_empty(x.shape, dtype=dtype), x.new_empty(x.mT.shape, dtype=dtype), *scalars]


@dataclass
class Quantizer:
    """Scales one product's input, weight and output gradient, so that the largest magnitude (amax) just fits."""

    gradient_type: torch.dtype
    margin: int = 0
    # Under delayed scaling, both [3]:
    amax: Tensor | None = None  # from earlier steps; where it is still 0, a tensor's own counts
    seen: Tensor | None = None  # so far in this step
    is_warm: bool = False  # no `amax` is 0, so no tensor has to be read twice

    def __call__(self, x: Tensor, role: int, others: Sequence["Quantizer"] = ()) -> Quantized:
        """x: [groups, rows, columns]. `others` take the same tensor, and so see its amax too."""
        dtype, x = self.gradient_type if role == GRADIENT else torch.float8_e4m3fn, x.detach()
        seen = [each.seen for each in (self, *others) if each.seen is not None]
        if uses_triton(x.device) and x.numel():
            values, transposed, factor, own = _quantize(x, self._known_amax(x), role, dtype, self.margin)
            return Quantized(values, transposed, _note(seen, role, own, factor) if seen else factor)
        amax = own = x.abs().amax().float() if x.numel() else x.new_zeros((), dtype=torch.float32)
        if self.amax is not None:
            amax = torch.where(self.amax[role] > 0, self.amax[role], own)
        values, factor = quantize_reference(x, amax, dtype, self.margin)
        return Quantized(values, values.mT, _note(seen, role, own, factor))

    def _known_amax(self, x: Tensor) -> Tensor | None:
        """[3], or None if the kernel must find it in a pass of its own."""
        if self.amax is not None:
            return self.amax if self.is_warm else self.amax.where(self.amax > 0, x.abs().amax())
        # The compiler puts this into the kernel that writes `x`. Row by row, that kernel still fills a GPU.
        return x.abs().amax(-1).float().amax().expand(3) if torch.compiler.is_compiling() else None

    def rows(self, x: Tensor, role: int, rows: list[int] | None, others: Sequence["Quantizer"] = ()) -> Quantized:
        """x: [..., columns]. Runs of equal length become groups, so that each has a transpose of its own."""
        flat, groups = x.flatten(0, -2), len(rows) if rows and len(set(rows)) == 1 else 1
        return self(flat.unflatten(0, (groups, flat.shape[0] // groups)), role, others)


def multiply_reference(a: Tensor, a_factor: Tensor, b: Tensor, b_factor: Tensor, out: Tensor) -> None:
    """a: [m, k]. b: [n, k]. out: [m, n]."""
    out.copy_((a.float() @ b.float().T).mul_(a_factor).mul_(b_factor))


def multiply_scaled(a: Tensor, a_factor: Tensor, b: Tensor, b_factor: Tensor, out: Tensor) -> None:
    def aligned(x: Tensor) -> Tensor:
        padding = (0, -x.shape[1] % _ALIGNMENT, 0, -x.shape[0] % _ALIGNMENT)
        if any(padding):
            return pad(x.view(torch.uint8), padding).view(x.dtype).contiguous()
        return (
            x.contiguous() if x.storage_offset() % _ALIGNMENT == 0 else x.clone(memory_format=torch.contiguous_format)
        )

    if not (a.numel() and b.numel()):
        out.zero_()
    elif len(a) % _ALIGNMENT or len(b) % _ALIGNMENT:
        out.copy_(
            torch._scaled_mm(aligned(a), aligned(b).T, a_factor, b_factor, out_dtype=out.dtype)[: len(a), : len(b)]
        )
    else:
        torch._scaled_mm(aligned(a), aligned(b).T, a_factor, b_factor, out_dtype=out.dtype, out=out)


def _runs(tensor: Tensor, rows: list[int], dim: int) -> Sequence[Tensor]:
    return tensor.unbind() if len(tensor) == len(rows) else tensor[0].split(rows, dim)


@torch.library.custom_op("tiercel::fp8_products", mutates_args=())
def _products(tensors: list[Tensor], rows: list[int], dtype: torch.dtype, is_emulated: bool, over_rows: bool) -> Tensor:
    """Of each run of rows with its matrix: [all rows, n]. Or `over_rows`, of two transposes: [runs, m, n]."""
    (a, a_factor, b, b_factor), multiply = tensors, multiply_reference if is_emulated else multiply_scaled
    out = _products_shape(tensors, rows, dtype, is_emulated, over_rows)
    runs = (_runs(a, rows, 1), _runs(b, rows, 1), out) if over_rows else (_runs(a, rows, 0), b, out.split(rows))
    with torch.autocast(a.device.type, enabled=False):
        for left, right, place in zip(*runs, strict=True):
            multiply(left, a_factor, right, b_factor, place)
    return out


def _products_shape(tensors: list[Tensor], rows: list[int], dtype: torch.dtype, _: bool, over_rows: bool) -> Tensor:
    a, b = tensors[0], tensors[2]
    return a.new_empty((len(rows), a.shape[1], b.shape[1]) if over_rows else (sum(rows), b.shape[1]), dtype=dtype)


_products.register_fake(_products_shape)


class _Fp8Linear(torch.autograd.Function):
    """`x` and `weight` are there for their gradients."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, rows: list[int], quantize: Quantizer, wgrad: bool, is_emulated: bool,
        *quantized: Tensor,
    ) -> Tensor:  # fmt: skip
        x8, w8 = Quantized(*quantized[:3]), Quantized(*quantized[3:])
        ctx.save_for_backward(x8.transposed if wgrad else x, x8.factor, w8.transposed, w8.factor)
        ctx.settings = rows, quantize, wgrad, is_emulated
        return _products([x8.values, x8.factor, w8.values, w8.factor], rows, x.dtype, is_emulated, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_factor, *weight = ctx.saved_tensors
        rows, quantize, wgrad, is_emulated = ctx.settings
        g8 = quantize.rows(grad, GRADIENT, rows)
        d_x = _products([g8.values, g8.factor, *weight], rows, grad.dtype, is_emulated, False)
        if wgrad:
            d_weight = _products([g8.transposed, g8.factor, x, x_factor], rows, grad.dtype, is_emulated, True)
        else:
            pairs = zip(grad.split(rows), x.split(rows), strict=True)
            d_weight = torch.stack([operand(g).T @ operand(a) for g, a in pairs])
        return d_x, d_weight, *[None] * 10


def quantized_weight(weight: Tensor, quantize: Quantizer) -> Quantized:
    return quantize(weight if weight.ndim == 3 else weight[None], WEIGHT)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    quantize: Quantizer,
    rows: list[int] | None = None,
    *,
    wgrad: bool = True,
    is_emulated: bool | None = None,
    x8: Quantized | None = None,
    w8: Quantized | None = None,
) -> Tensor:
    """As `linear`, or with `rows` as `grouped_linear`. Without `wgrad`, the weight's gradient is not in FP8.

    `x8` and `w8` are the operands, where they have been quantised already.
    """
    flat, groups = x.flatten(0, -2), weight if rows else weight[None]
    x8 = quantize.rows(x, INPUT, rows) if x8 is None else x8
    w8 = quantized_weight(weight, quantize) if w8 is None else w8
    settings = rows or [len(flat)], quantize, wgrad, x.is_cpu if is_emulated is None else is_emulated
    return _Fp8Linear.apply(flat, groups, *settings, *x8, *w8).unflatten(0, x.shape[:-1])
