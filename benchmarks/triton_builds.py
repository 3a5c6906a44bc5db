"""What can be known of the Triton kernels without a GPU: how they build, and how many bytes they move."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import create_function_from_signature

from tiercel.kernels.on_gpu import attention, convolution, cross_entropy, fp8, glu, reproducible, rglru

MODULES = (rglru, convolution, glu, cross_entropy, attention, fp8, reproducible)


class Build(NamedTuple):
    """What the compiler made of one Triton kernel."""

    name: str
    registers: int  # of a thread
    spilled_bytes: int
    shared_bytes: int
    mma: str  # the tensor cores' instruction
    loop_instructions: int  # of a thread, in the longest loop


def run_rglru(x: torch.Tensor) -> None:
    """Launch the RG-LRU's forward and backward kernels."""
    inputs = (x, *(x.clone() for _ in range(3)), -x[0, :1].float().repeat(3, 1), x[..., 0] == 0)
    out, saved = rglru.forward(*inputs)
    rglru.backward(*inputs, saved, out)


def run_convolution(x: torch.Tensor) -> None:
    """Launch the convolution's forward and backward kernels."""
    taps, positions = x.new_ones(4, x.shape[2]).float(), x.new_full(x.shape[:2], 9).long()
    convolution.backward(x, taps, positions, convolution.forward(x, taps, taps[0], positions))


def run_glu(x: torch.Tensor) -> None:
    """Launch the biased GeGLU's forward and backward kernels."""
    inputs = x, x.clone(), x[0].clone(), x[0].clone()
    glu.biased_backward(*inputs, glu.biased_forward(*inputs, "gelu"), "gelu")


def run_cross_entropy(logits: torch.Tensor) -> None:
    """Launch the cross-entropy's two kernels, on a padded vocabulary."""
    labels = logits.new_zeros(len(logits)).long()
    settings = 30.0, max(1, logits.shape[1] - 47)
    cross_entropy.differentiate(logits, labels, *cross_entropy.measure(logits, labels, *settings), *settings)


def run_fp8(x: torch.Tensor) -> None:
    """Launch the FP8 kernels, with tensorwise and with delayed scaling."""
    amax = fp8.quantize(x, None, torch.float8_e4m3fn, 1 / 448)[3]
    fp8.record_amax([x.new_zeros(3).float()], 0, amax, fp8.quantize(x, amax, torch.float8_e5m2, 1 / 57344)[2])


def run_exact(terms: torch.Tensor) -> None:
    """Launch the exact reduction's ordered sum and binned squares."""
    total = terms[0].float()
    reproducible.add_in_order(total, terms)
    reproducible.bin_squares(total.new_zeros(66).long(), total)


def run_attention(query: torch.Tensor) -> None:
    """Launch attention's forward and backward kernels, with one KV head."""
    key, bounds = query[:, :, :1].contiguous(), query.new_zeros(query.shape[1], len(query)).int()
    out, log_totals = attention.forward(query, key, key, bounds)
    attention.backward(query, key, key, bounds, bounds[:, None].repeat(1, 2, 1), out, log_totals, out)


def _intercepted(run: Callable[[], None], launch: Callable[..., None]) -> None:
    with ExitStack() as stack:
        for module in MODULES:
            stack.enter_context(mock.patch.object(module, "launch", launch))
        run()


def _longest_loop(code: str) -> int:
    """Count the instructions from a label to the farthest branch back to it. An instruction has 16 bytes."""
    labels = {name: int(at, 16) for name, at in re.findall(r"(\.L_x_\d+):\s+/\*(\w+)\*/", code)}
    branches = re.findall(r"/\*(\w+)\*/[^\n]*BRA[^\n]*(\.L_x_\d+)", code)
    return max(int(at, 16) - labels[name] for at, name in branches) // 16


def _build(kernel: Any, arguments: tuple, options: dict, capability: int) -> Build:
    """Compile a kernel, specialised on its arguments as a launch would be."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **options)
    settings, *source = kernel._pack_args(backend, options, *bound)
    compiled = triton.compile(ASTSource(kernel, *source), target=target, options=vars(settings))
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        code = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", cubin.name], text=True, stderr=subprocess.DEVNULL
        )
    registers, spilled = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
    name = kernel.__name__.removesuffix("_kernel")
    if options.get("SUMMARY"):
        name += ", summary"
    mma = ""
    if "HGMMA" in code:
        mma = "wgmma"
    elif "HMMA" in code:
        mma = "mma"
    return Build(name, registers, spilled, compiled.metadata.shared, mma, _longest_loop(code))


def builds(run: Callable[[torch.Tensor], None], shape: tuple, dtype: torch.dtype, capability: int) -> list[Build]:
    """Compile each kernel that `run` launches for this compute capability, without running any."""
    found = []

    def build(kernel: Any, _grid: tuple, *arguments: Any, **options: Any) -> None:
        found.append(_build(kernel, arguments, options, capability))

    with mock.patch.object(torch.cuda, "get_device_capability", return_value=divmod(capability, 10)):
        _intercepted(lambda: run(torch.empty(shape, dtype=dtype, device="meta")), build)
    return found


def bytes_per_element(run: Callable[[torch.Tensor], None], shape: tuple) -> float:
    """Measure in Triton's interpreter the bytes that `run` moves for each element of its input.

    What one launch reads twice counts once, as the cache serves it.
    """
    touched: dict[tuple[str, int], list[np.ndarray]] = {}
    total = 0

    def recording(method: str, mask_at: int) -> Any:
        original = getattr(InterpreterBuilder, method)

        def record(builder: Any, *arguments: Any, **options: Any) -> Any:
            pointers, mask = arguments[0], arguments[mask_at].data
            size = pointers.get_element_ty().primitive_bitwidth // 8
            touched.setdefault((method, size), []).append(pointers.data[np.broadcast_to(mask, pointers.data.shape)])
            return original(builder, *arguments, **options)

        return mock.patch.object(InterpreterBuilder, method, record)

    def launch(kernel: Any, grid: tuple, *arguments: Any, **options: Any) -> None:
        nonlocal total
        touched.clear()
        kernel[grid](*arguments, **options)
        total += sum(size * len(np.unique(np.concatenate(found))) for (_, size), found in touched.items())

    with recording("create_masked_load", 1), recording("create_masked_store", 2):
        _intercepted(lambda: run(torch.ones(shape, dtype=torch.float16)), launch)
    return total / np.prod(shape)


def _traffic() -> Iterator[tuple[str, float, int]]:
    with mock.patch.object(rglru, "_ENOUGH_PROGRAMS", 1):
        yield "RG-LRU with its output gate", bytes_per_element(run_rglru, (512, 1, 32)), 28
    with mock.patch.object(rglru, "_PROGRAMS_WHEN_CUT", 2):
        yield "The same, cut in time", bytes_per_element(run_rglru, (512, 1, 32)), 28
    yield "Convolution", bytes_per_element(run_convolution, (1024, 1, 256)), 10
    yield "GeGLU with biases", bytes_per_element(run_glu, (1024, 256)), 16
    yield "Cross-entropy, per logit", bytes_per_element(run_cross_entropy, (4, 32768)), 4


CASES = {
    "RG-LRU": (run_rglru, (4096, 1, 2560)),
    "Convolution": (run_convolution, (4096, 1, 2560)),
    "GeGLU with biases": (run_glu, (4096, 6144)),
    "Cross-entropy": (run_cross_entropy, (1024, 50_304)),
    **{f"Attention, heads of {size}": (run_attention, (4096, 1, 10, size)) for size in (64, 128, 256)},
    "FP8 cast": (run_fp8, (2, 4096, 2048)),
    "Exact reduction": (run_exact, (8, 2**22)),
}


def main() -> None:
    """Print the table of builds, and then, from a process with the interpreter, that of memory traffic."""
    if os.environ.get("TRITON_INTERPRET"):
        print("\n| Forward and backward | Bytes for each bf16 element | Floor |\n|---|---|---|")
        for name, moved, floor in _traffic():
            print(f"| {name} | {moved:.1f} | {floor} |")
        return
    print("| bf16 on sm_90 | Kernels | Registers | Spilled bytes | Shared KiB | MMA | Instructions in the loop |")
    print("|---" * 7 + "|")
    for name, case in CASES.items():
        names, registers, spilled, shared, mma, loops = zip(*builds(*case, torch.bfloat16, 90), strict=True)
        columns = (names, registers, spilled, [round(size / 1024) for size in shared], set(mma), loops)
        print(f"| {name} |", *(f"{' / '.join(map(str, column))} |" for column in columns), flush=True)
    # Triton chooses its interpreter at import.
    subprocess.run([sys.executable, "-m", __spec__.name], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


if __name__ == "__main__":
    main()
