"""What the doctor finds, and the checks that it runs on it."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple

import torch
import torch.distributed as dist

from tiercel.doctor.kernels import TOLERANCES, kernel_checks
from tiercel.doctor.training import resume_error
from tiercel.kernels.rglru import backend_for
from tiercel.runs.attempt import reason_for

_PACKAGES = ("tiercel", "torch", "megatron-core", "lightning", "numba", "triton", "transformer-engine", "ray")
_MODES = {torch.float32: "32", torch.bfloat16: "bf16-mixed"}


class Finding(NamedTuple):
    check: str
    device: str
    precision: str
    passed: bool
    detail: str


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _devices() -> list[torch.device]:
    return [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
    else:
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{hardware}; RG-LRU through {backend_for(device)}"


def inventory() -> dict[str, str]:
    collectives = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    return {
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "collectives": ", ".join(name for name, available in collectives.items() if available),
        **{str(device): _describe(device) for device in _devices()},
    }


def _examine(name: str, device: str, mode: str, measure: Callable[[], float], limit: float) -> Finding:
    try:
        error = measure()
    except Exception as failure:  # a check that crashes is a finding, and the others still run
        return Finding(name, device, mode, False, reason_for(failure))
    return Finding(name, device, mode, error <= limit, f"error {error:.1e}, limit {limit:.0e}")


def run_checks() -> Iterator[Finding]:
    for device in _devices():
        for dtype, mode in _MODES.items():
            for name, measure in kernel_checks(device, dtype).items():
                yield _examine(name, str(device), mode, measure, TOLERANCES[dtype])
    gpus = torch.cuda.device_count()
    for accelerator, workers in ([("gpu", min(gpus, 2))] if gpus else []) + [("cpu", 1)]:
        for dtype, mode in _MODES.items():
            limit = 0.0 if accelerator == "cpu" else TOLERANCES[dtype]
            measure = partial(resume_error, accelerator, mode, workers)
            yield _examine("train, save, resume", f"{workers} x {accelerator}", mode, measure, limit)
