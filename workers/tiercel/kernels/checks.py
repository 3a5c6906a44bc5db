"""Each kernel beside its reference, outputs and gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tiercel.kernels.attention import attention_reference, local_window
from tiercel.kernels.convolution import convolution, convolution_reference
from tiercel.kernels.cross_entropy import Head, cross_entropy_reference, summed_loss, token_losses
from tiercel.kernels.geglu import geglu, geglu_reference
from tiercel.kernels.products import grouped_linear, grouped_linear_reference
from tiercel.kernels.rglru import decay_rate, rglru, rglru_reference
from tiercel.runs.attempt import RunFailed

# Of the largest reference value. bf16 keeps 8 bits, and a gradient is rounded more than once.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}

Kernel = Callable[..., Tensor]


def _size(reference: Tensor) -> Tensor | float:
    """An error has no relative size where the answer is all zeros, as for a query that sees only itself."""
    return reference.abs().max().clamp(min=1e-2) if reference.any() else 1.0


def worst_error(kernel: Kernel, reference: Kernel, inputs: Sequence[Tensor]) -> float:
    """Over the output and every gradient, against the reference in fp64. NaN counts as infinite."""
    ours = [tensor.detach().requires_grad_() for tensor in inputs]
    theirs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = kernel(*ours), reference(*theirs)
    generator = torch.Generator().manual_seed(0)
    upstream = torch.randn(output.shape, generator=generator).to(output)
    got = (output, *torch.autograd.grad(output, ours, upstream))
    wanted = (expected, *torch.autograd.grad(expected, theirs, upstream.double()))
    errors = [(a - b).abs().max() / _size(b) for a, b in zip(got, wanted, strict=True)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def packed_positions(time: int, batch: int, generator: torch.Generator, document: float = 60) -> Tensor:
    """[time, batch] positions in documents of random length, `document` on average."""
    steps = torch.arange(time)[:, None]
    opens = torch.rand(time, batch, generator=generator) < 1 / document
    return steps - (steps * opens).cummax(0).values


def kernel_checks(device: torch.device, dtype: torch.dtype, head_size: int = 32) -> dict[str, Callable[[], float]]:
    """The sizes fit no tile or block, so that every edge is met."""
    time, batch, width, window, vocabulary = 203, 3, 72, 40, 5003
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    positions = packed_positions(time, batch, generator).to(device)
    labels = torch.randint(vocabulary, (time * batch,), generator=generator).to(device)
    head, rows = Head(30.0, vocabulary), [131, 0, 1, 71]
    head_inputs = [normal(time * batch, width), normal(vocabulary, width) / 4]
    head_reference = partial(cross_entropy_reference, labels=labels, soft_cap=head.soft_cap)
    cases: dict[str, tuple[Kernel, Kernel, list[Tensor]]] = {
        "RG-LRU": (
            partial(rglru, opens=positions == 0),
            partial(rglru_reference, opens=positions == 0),
            [*(normal(time, batch, width) for _ in range(4)), decay_rate(2 * normal(width) - 4)],
        ),
        "GeGLU": (geglu, geglu_reference, [normal(time, width), normal(time, width), normal(time)]),
        "grouped products": (
            partial(grouped_linear, rows=rows),
            partial(grouped_linear_reference, rows=rows),
            [normal(sum(rows), width), normal(len(rows), 40, width)],
        ),
        "convolution": (
            partial(convolution, positions=positions),
            partial(convolution_reference, positions=positions),
            [normal(time, batch, width), normal(width, 4), normal(width)],
        ),
        "local attention": (
            local_window(positions, window, dtype, head_size).attend,
            partial(attention_reference, positions=positions, window=window),
            [normal(time, batch, heads, head_size) for heads in (4, 1, 1)],
        ),
        "cross-entropy per token": (
            partial(token_losses, labels=labels, head=head),
            head_reference,
            head_inputs,
        ),
        "cross-entropy summed": (
            partial(summed_loss, labels=labels, head=head),
            lambda hidden, weight: head_reference(hidden, weight).sum(),
            head_inputs,
        ),
    }
    return {name: partial(worst_error, *case) for name, case in cases.items()}


def require_sound_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> None:
    for name, measure in kernel_checks(device, dtype, head_size).items():
        if (error := measure()) > TOLERANCES[dtype]:
            raise RunFailed(
                f"the {name} kernel is off by {error:.1e} on {device} in {dtype}, where {TOLERANCES[dtype]:.0e} is "
                "allowed; run `tiercel doctor` on that machine, and check its driver, torch and Triton"
            )
