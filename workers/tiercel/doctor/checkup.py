"""What the doctor finds, and the checks that it runs on it."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tiercel.doctor.training import Trial
from tiercel.kernels.backends import uses_triton
from tiercel.kernels.checks import TOLERANCES, kernel_checks
from tiercel.precision.fp8 import FP8_CAPABILITY
from tiercel.runs.attempt import as_failure
from tiercel.spec.precision import engine_is_installed

_PACKAGES = ("tiercel", "torch", "megatron-core", "lightning", "numba", "triton", "transformer-engine", "ray")
_MODES = {torch.float32: "32", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_FP8_DISTANCE = 5e-2  # of each loss from bf16's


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
    return f"{hardware}; kernels in {'Triton' if uses_triton(device) else 'Numba'}"


def _fp8_choices(on_gpu: bool) -> list[tuple[str, str]]:
    """The back ends and recipes that this machine should be able to run."""
    if on_gpu and torch.cuda.get_device_capability() < FP8_CAPABILITY:
        return []
    choices = [("torch", "delayed"), ("torch", "tensorwise")]
    if on_gpu and engine_is_installed():
        import transformer_engine.pytorch as te

        optional = {"blockwise": te.is_fp8_block_scaling_available(), "mxfp8": te.is_mxfp8_available()}
        recipes = ["delayed", "tensorwise", *(recipe for recipe, available in optional.items() if available)]
        choices += [("transformer_engine", recipe) for recipe in recipes]
    return choices


def inventory() -> dict[str, str]:
    collectives = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    return {
        "python": platform.python_version(),
        **{package: _version(package) for package in _PACKAGES},
        "collectives": ", ".join(name for name, available in collectives.items() if available),
        "FP8": ", ".join(f"{backend} {recipe}" for backend, recipe in _fp8_choices(_devices()[0].type == "cuda")),
        **{str(device): _describe(device) for device in _devices()},
    }


def _examine(name: str, device: str, mode: str, measure: Callable[[], float], limit: float) -> Finding:
    try:
        error = measure()
    except Exception as failure:  # a check that crashes is a finding, and the others still run
        return Finding(name, device, mode, False, str(as_failure(failure)))
    return Finding(name, device, mode, error <= limit, f"error {error:.1e}, limit {limit:.0e}")


def run_checks() -> Iterator[Finding]:
    for device in _devices():
        for dtype, mode in _MODES.items():
            for name, measure in kernel_checks(device, dtype).items():
                yield _examine(name, str(device), mode, measure, TOLERANCES[dtype])
    gpus = torch.cuda.device_count()
    for accelerator, workers in ([("gpu", min(gpus, 2))] if gpus else []) + [("cpu", 1)]:
        yield from _training_checks(accelerator, workers)


def _training_checks(accelerator: str, workers: int) -> Iterator[Finding]:
    where, is_exact = f"{workers} x {accelerator}", accelerator == "cpu"
    trials = {}
    for dtype, mode in _MODES.items():
        precision: dict[str, Any] = {"mode": mode, "fp16_loss_scale": 256 if dtype == torch.float16 else None}
        trials[mode] = Trial(accelerator, workers, precision)
        limit = 0.0 if is_exact else TOLERANCES[dtype]
        yield _examine("train, save, resume", where, mode, trials[mode].resume_error, limit)
    if accelerator == "gpu":  # where jobs compile unless they say otherwise
        compiled = Trial(accelerator, workers, {"mode": "bf16-mixed"}, compiled=True)
        limit, beside = TOLERANCES[torch.bfloat16], partial(compiled.distance_from, trials["bf16-mixed"])
        yield _examine("compiled, beside plain", where, "bf16-mixed", beside, limit)
    for backend, recipe in _fp8_choices(on_gpu=accelerator == "gpu"):
        trial = Trial(accelerator, workers, {"fp8": "hybrid", "fp8_backend": backend, "fp8_recipe": recipe})
        name = f"FP8 {backend} {recipe}"
        yield _examine("beside bf16", where, name, partial(trial.distance_from, trials["bf16-mixed"]), _FP8_DISTANCE)
        yield _examine("train, save, resume", where, name, trial.resume_error, 0.0 if is_exact else _FP8_DISTANCE)
