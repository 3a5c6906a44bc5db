"""Fused gradient accumulation and the other fast paths that every job takes. Results change by rounding alone."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tiercel.kernels.accumulation import GradientSink
from tiercel.model.layers import Linear
from tiercel.training.replica import Replica

_MOST_EXPERTS = 8  # of a rank; more are faster in one grouped product, which cannot add to its output
_ALIGNMENT = 16  # bytes; torch.compile would copy an input that is not aligned, and the sum would go to the copy


def _sink(weight: Tensor, when_added: Callable[[], None]) -> GradientSink | None:
    total = getattr(weight, "main_grad", None)
    if total is None or total.dtype != torch.float32 or total.storage_offset() * 4 % _ALIGNMENT:
        return None

    def acknowledge(receipt: Tensor) -> None:
        receipt.grad = None
        when_added()

    (receipt := total.new_zeros(()).requires_grad_()).register_post_accumulate_grad_hook(acknowledge)
    return GradientSink(total.data, receipt)


def fuse(replica: Replica) -> None:
    griffin, report = replica.griffin, replica.ddp.gradient_reporter()
    griffin.blueprint.execution.is_fused = True
    for layer in griffin.modules():
        if not isinstance(layer, Linear) or not layer.is_whole:
            continue
        has_few_matrices = layer.weight.ndim == 2 or len(layer.weight) <= _MOST_EXPERTS
        if has_few_matrices and (sink := _sink(layer.weight, partial(report, layer.weight))):
            layer.product.accumulate_into(sink)
    if griffin.pre_process:
        griffin.embedding.sink = _sink(griffin.embedding.weight, partial(report, griffin.embedding.weight))
    if griffin.post_process:  # where the embedding is also looked up, that reports its gradient, and later
        weight = griffin.embedding.weight
        griffin.head_sink = _sink(weight, (lambda: None) if griffin.pre_process else partial(report, weight))
