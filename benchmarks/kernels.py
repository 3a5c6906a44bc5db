"""Each kernel's forward and backward pass beside its plain reference, and the memory of the loss."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.machine import DEVICE, ON_GPU, copy_rate, heading, in_fresh_process, row, seconds
from tiercel.kernels.attention import attention_reference, local_window
from tiercel.kernels.convolution import convolution, convolution_reference
from tiercel.kernels.cross_entropy import Head, cross_entropy_reference, summed_loss
from tiercel.kernels.glu import glu, glu_reference
from tiercel.kernels.matmul import grouped_linear, grouped_linear_reference
from tiercel.kernels.rglru import rglru, rglru_reference
from tiercel.training.worker import keep_freed_memory

DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TIME, BATCH, WIDTH, HEAD_SIZE, WINDOW, VOCABULARY = (
    (4096, 4, 2560, 256, 2048, 32_768) if ON_GPU else (2048, 1, 256, 64, 256, 8192)
)


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def _forward_backward(kernel: Callable[..., torch.Tensor], inputs: list[torch.Tensor], repeats: int) -> float:
    inputs = [tensor.requires_grad_() for tensor in inputs]
    upstream = torch.ones_like(kernel(*inputs))
    return seconds(lambda: torch.autograd.grad(kernel(*inputs), inputs, upstream), repeats)


def _cases() -> dict[str, tuple]:
    """Give each kernel, its reference, its inputs, and how many tensors of the first input's size it must move."""
    positions = torch.arange(TIME, device=DEVICE)[:, None].repeat(1, BATCH)
    labels = torch.randint(VOCABULARY, (TIME * BATCH,), device=DEVICE)
    rows = [TIME * BATCH // 8 + extra for extra in range(-28, 29, 8)]

    def pair(*kernels: Callable[..., torch.Tensor], **shared: object) -> list[Callable[..., torch.Tensor]]:
        return [partial(kernel, **shared) for kernel in kernels]

    def activations(count: int, width: int = WIDTH) -> list[torch.Tensor]:
        return list(_normal(count, TIME, BATCH, width).unbind())

    rate, taps = -_normal(WIDTH).float().abs() - 0.01, [_normal(WIDTH, 4), _normal(WIDTH)]
    return {
        "RG-LRU": (*pair(rglru, rglru_reference, opens=positions == 0), [*activations(4), rate], 14),
        "Convolution": (*pair(convolution, convolution_reference, positions=positions), [*activations(1), *taps], 5),
        "GeGLU": (glu, glu_reference, activations(2, 3 * WIDTH), 8),
        "Local attention": (
            local_window(positions, WINDOW, DTYPE, HEAD_SIZE).attend,
            partial(attention_reference, positions=positions, window=WINDOW),
            [_normal(TIME, BATCH, heads, HEAD_SIZE) for heads in (WIDTH // HEAD_SIZE, 1, 1)],
            None,
        ),
        "Head and cross-entropy": (
            partial(summed_loss, labels=labels, head=Head(30.0, VOCABULARY)),
            lambda *inputs: cross_entropy_reference(*inputs, labels, 30.0).sum(),
            [_normal(TIME * BATCH, WIDTH), _normal(VOCABULARY, WIDTH) / WIDTH**0.5],
            None,
        ),
        "Grouped matmul of 8 experts": (
            *pair(grouped_linear, grouped_linear_reference, rows=rows),
            [_normal(sum(rows), WIDTH), _normal(8, 3 * WIDTH // 2, WIDTH)],
            None,
        ),
    }


def _peak() -> int:
    """Give this process's peak memory in bytes. getrusage would give the parent's, where that is higher."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def _loss_memory(tokens: int, vocabulary: int) -> float:
    """Measure the loss's peak memory as a share of the fp32 logits', without the embedding's gradient."""
    hidden, weight = _normal(tokens, 256).requires_grad_(), _normal(vocabulary, 256).div_(16).requires_grad_()
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    summed_loss(hidden[:2].detach(), weight[:9], labels[:2] % 9, Head(30.0, 9))  # loads the kernels
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _peak()
    summed_loss(hidden, weight, labels, Head(30.0, vocabulary)).backward()
    return (_peak() - before - 4 * weight.numel()) / (4 * tokens * vocabulary)


def main() -> None:
    """Print the table of kernels, and the loss's memory."""
    keep_freed_memory()
    heading(f"{BATCH} x {TIME:,} tokens, width {WIDTH:,}", "Both passes", "Reference", "Of the copy rate")
    limit = copy_rate()
    for name, (kernel, reference, inputs, moved) in _cases().items():
        ours, plain = _forward_backward(kernel, inputs, 15), _forward_backward(reference, inputs, 3)
        share = f"{moved * inputs[0].nbytes / ours / limit:.0%}" if moved else ""
        row(name, f"{ours * 1e3:.1f} ms", f"{plain * 1e3:.1f} ms", share)
    share = in_fresh_process(_loss_memory, 4096, 256_000)
    print(f"\nThe loss of 4,096 tokens over a vocabulary of 256,000 takes {share:.1%} of the logits' memory.")
