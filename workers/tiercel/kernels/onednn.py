"""Large fp32 matmuls through oneDNN on AMD's processors. torch uses MKL, which keeps its AVX-512 code for Intel's."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
)
_FEWEST_MULTIPLICATIONS = 2**24  # below this the call costs more than it saves
_LONGEST_SIDE = 2**13  # of a weight; beyond it oneDNN's sums lose precision, and its copy of the weight is large


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Tell whether a matmul should go through oneDNN.

    The processor and the shapes decide, never a timing, so that a resumed job rounds alike.
    """
    is_plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_worth_it = x.numel() * len(weight) >= _FEWEST_MULTIPLICATIONS and max(weight.shape) <= _LONGEST_SIDE
    return _IS_FASTER and is_plain and is_worth_it


@torch.library.custom_op("tiercel::onednn_linear", mutates_args=())
def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The weight's gradient stays with MKL, which reads a transposed operand without copying it."""
    x, weight = ctx.saved_tensors
    rows = grad.reshape(-1, len(weight))
    d_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
    return onednn_linear(rows, weight.T, None).view(x.shape), rows.T @ x.reshape(len(rows), -1), d_bias


onednn_linear.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:-1], len(weight)))
onednn_linear.register_autograd(_backward, setup_context=_save)
