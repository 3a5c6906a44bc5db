"""Prints each Triton kernel's errors. Triton chooses its interpreter at import, hence a script."""

import json
from collections import defaultdict
from functools import partial
from unittest import mock

import torch

from tiercel.kernels.attention import FlashWindow, attention_reference
from tiercel.kernels.checks import Sizes, kernel_checks, packed_positions, worst_error
from tiercel.kernels.convolution import convolution, convolution_reference
from tiercel.kernels.cross_entropy import Head, cross_entropy_reference, token_losses
from tiercel.kernels.fp8 import GRADIENT, Quantizer
from tiercel.kernels.on_gpu import attention as flash
from tiercel.kernels.on_gpu import fp8 as casting
from tiercel.kernels.on_gpu import rglru as scan
from tiercel.kernels.rglru import decay_rate, rglru, rglru_reference

torch.manual_seed(0)
errors, usual = defaultdict(list), flash._TILES


def compare(name, kernel, reference, inputs, **shared):
    errors[f"{name} in {inputs[0].dtype}"].append(
        worst_error(partial(kernel, **shared), partial(reference, **shared), inputs)
    )


def normal_in(dtype):
    return lambda *shape: torch.randn(shape).to(dtype)


def positions_for(time, batch, document):
    return packed_positions(time, batch, torch.default_generator, document) + time % 2


for normal in map(normal_in, (torch.float32, torch.float16)):  # the interpreter's NumPy has no bf16
    # One element; under a tile; just over tiles, in one chunk; in chunks of one tile; in chunks of two.
    for time, batch, width, programs in [(1, 1, 1, 1), (7, 2, 5, 1), (65, 1, 33, 1), (64, 2, 3, 9), (150, 1, 6, 3)]:
        scan._PROGRAMS_WHEN_CUT, positions = programs, positions_for(time, batch, 90)
        inputs = [*(2 * normal(time, batch, width) for _ in range(4)), decay_rate(torch.linspace(-18, 3, width))]
        compare("RG-LRU", rglru, rglru_reference, inputs, opens=positions == 0)
        inputs = [normal(time, batch, 2 * width), normal(2 * width, 4), normal(2 * width)]
        compare("convolution", convolution, convolution_reference, inputs, positions=positions_for(time, batch, 4))

    for time, batch, groups, size, window, document, earlier, tiles in [
        (1, 1, 1, 8, 4, 9, 0, usual),
        (300, 1, 1, 24, 70, 500, 70, usual),
        (161, 2, 2, 128, 500, 50, 7, usual),
        (90, 1, 1, 256, 20, 40, 0, usual),
        (140, 1, 1, 256, 300, 5000, 200, flash._HOPPER_TILES),
        (330, 1, 1, 16, 330, 400, 0, usual),  # global
    ]:
        flash._TILES, positions = tiles, positions_for(earlier + time, batch, document)[earlier:]
        reference = partial(attention_reference, positions=positions, window=window)
        inputs = [normal(time, batch, 2 * groups, size), *normal(2, earlier + time, batch, groups, size)]
        compare("attention", FlashWindow(positions, window, earlier).attend, reference, inputs)

    for vocabulary, cap in [(3, None), (4097, 2.0), (9000, 30.0)]:
        kernel, reference = (
            partial(token_losses, head=Head(cap, vocabulary)),
            partial(cross_entropy_reference, soft_cap=cap),
        )
        labels = torch.tensor([0, vocabulary - 1, -100, 1])
        compare("cross-entropy", kernel, reference, [normal(4, 8), normal(vocabulary, 8) / 2], labels=labels)

    dtype = normal(1).dtype
    casts = kernel_checks(torch.device("cpu"), dtype, Sizes(time=131, width=140), fp8=True)
    errors[f"FP8 casts in {dtype}"] = [casts[name]() for name in ("FP8 cast", "FP8 cast, delayed")]
    errors[f"exact reduction in {dtype}"] = [casts["exact reduction"]()]
    scan._PROGRAMS_WHEN_CUT = 4
    fused = kernel_checks(torch.device("cpu"), dtype, Sizes(time=70, batch=2, lru_width=15, mlp_width=130))
    errors[f"RG-LRU in {dtype}"].append(fused["RG-LRU with its gates' projections"]())
    errors[f"GLU in {dtype}"] = [fused[f"{name} with biases"]() for name in ("GeGLU", "SwiGLU")]
    for x in (normal(2, 131, 40), normal(1, 3, 5) * torch.inf):  # compiled, the amax comes from outside the kernel
        cast = partial(Quantizer(torch.float8_e5m2), role=GRADIENT)
        compiled = torch.compile(cast, backend="aot_eager", fullgraph=True, dynamic=False)
        if x.isfinite().all():
            for ours, theirs in zip(compiled(x), cast(x), strict=True):
                torch.testing.assert_close(ours.float(), theirs.float(), atol=0, rtol=0)
        with mock.patch.object(casting, "amax_kernel", None):
            assert compiled(x).factor.isnan() != x.isfinite().all()

    # Three context ranks, which each cut their sequence shard in two.
    scan._PROGRAMS_WHEN_CUT, opens = 2, positions_for(120, 1, 70) == 0
    *inputs, grad = normal(5, 120, 1, 3).unbind()
    inputs, rate = [each.requires_grad_() for each in inputs], decay_rate(torch.tensor([-9.0, -5, -3]))
    expected = rglru_reference(*inputs, rate, opens)
    vectors = torch.cat([rate[None], torch.zeros(2, 3)])
    shards = [(*own[:4], vectors, own[4]) for own in zip(*(x.detach().chunk(3) for x in (*inputs, opens)), strict=True)]
    known = torch.cat([scan.summaries(*shard) for shard in shards])
    outputs = [scan.forward(*shard, known[: 2 * rank + 2]) for rank, shard in enumerate(shards)]
    known = torch.cat([scan.gradient_summaries(*shard, own) for shard, own in zip(shards, grad.chunk(3), strict=True)])
    d_shards = [scan.backward(*shards[r], outputs[r][1], own, known[2 * r :]) for r, own in enumerate(grad.chunk(3))]
    found = [
        torch.cat(own) for own in zip(*((o[0], *d[:4]) for o, d in zip(outputs, d_shards, strict=True)), strict=True)
    ]
    for ours, theirs in zip(found, (expected, *torch.autograd.grad(expected, inputs, grad)), strict=True):
        errors[f"RG-LRU in {dtype}"].append(((ours - theirs).abs().max() / theirs.abs().max()).item())

# torch.compile takes the operators' shapes on trust.
x, positions = normal(33, 2, 1, 16), positions_for(33, 2, 9)
reach, checked = FlashWindow(positions, 4), partial(torch.library.opcheck, test_utils="test_faketensor")
inputs = [*[x[:, :, 0, :2]] * 4, -torch.ones(3, 2), positions == 0]
checked(torch.ops.tiercel.rglru, (inputs,))
checked(torch.ops.tiercel.rglru_backward, ([*inputs, *torch.ops.tiercel.rglru(inputs)[::-1]],))
inputs = (x, x, x, reach.first_keys)
checked(torch.ops.tiercel.attention, inputs)
checked(torch.ops.tiercel.attention_backward, ([*inputs, reach.query_ends, *torch.ops.tiercel.attention(*inputs), x],))
checked(torch.ops.tiercel.quantize, (x[0], None, 0, torch.float8_e4m3fn, 0))
checked(torch.ops.tiercel.rglru_summaries, ([*[x[:, :, 0, :2]] * 4, -torch.ones(3, 2), positions == 0], False))
print(json.dumps(errors))
