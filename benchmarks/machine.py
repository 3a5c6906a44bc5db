"""The device's own limits, and how the benchmarks time and print."""

import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tiercel.kernels.matmul import linear

THREADS = len(os.sched_getaffinity(0))
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


def hardware() -> str:
    if ON_GPU:
        return torch.cuda.get_device_name()
    names = (line.partition(":")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line)
    return f"{next(names, platform.machine()).strip()}, {THREADS} threads"


def seconds(work: Callable[[], object], repeats: int = 9) -> float:
    """The median, after two calls to warm up."""
    taken = []
    for _ in range(2 + repeats):
        started = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
        taken.append(time.perf_counter() - started)
    return statistics.median(taken[2:])


def product_rate(dtype: torch.dtype = torch.float32) -> float:
    """FLOP/s, by torch's own product or by Tiercel's, whichever is faster here."""
    side = 8192 if ON_GPU else 2048
    matrix, out = torch.randn(2, side, side, device=DEVICE, dtype=dtype)
    ways = (lambda: torch.mm(matrix, matrix, out=out), lambda: linear(matrix, matrix))
    return 2 * side**3 / min(map(seconds, ways))


def copy_rate() -> float:
    """Bytes read and written in a second."""
    source, out = torch.ones(2, 2**28 if ON_GPU else 2**26, device=DEVICE)
    return 2 * source.nbytes / seconds(lambda: out.copy_(source))


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()


def spread(values: list[float], digits: int) -> str:
    """Give the median, with the lowest and the highest."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def heading(*names: str) -> None:
    print()
    row(*names)
    print("|" + "---|" * len(names))


def row(*cells: object) -> None:
    print("|", *(f"{cell} |" for cell in cells), flush=True)
