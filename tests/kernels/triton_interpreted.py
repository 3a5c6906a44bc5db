"""Prints the Triton RG-LRU's error for several shapes. Triton chooses its interpreter at import, hence a script."""

import json
from functools import partial

import torch

from tiercel.doctor.kernels import packed_positions, worst_error
from tiercel.kernels.rglru import decay_rate, rglru, rglru_reference

# time, batch, width: one element, under a tile, exactly a tile, and just over tiles
SHAPES = [(1, 1, 1), (7, 2, 5), (32, 1, 32), (33, 2, 33), (70, 1, 65)]

torch.manual_seed(0)
errors = {}
for dtype in (torch.float32, torch.float16):  # the interpreter computes with NumPy, which has no bf16
    for time, batch, width in SHAPES:
        opens = packed_positions(time, batch, torch.default_generator, document=25) == 0
        opens[0, 0] = time % 2
        rate = decay_rate(torch.linspace(-18, 3, width))
        inputs = [*(2 * torch.randn(time, batch, width).to(dtype) for _ in range(3)), rate]
        kernel = partial(rglru, opens=opens, backend="triton")
        errors.setdefault(str(dtype), []).append(worst_error(kernel, partial(rglru_reference, opens=opens), inputs))
print(json.dumps(errors))
