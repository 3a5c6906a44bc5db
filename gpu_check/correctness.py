"""The parts that run the doctor's checks."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from benchmarks.machine import DEVICE, ON_GPU
from gpu_check.entries import NO_FP8, Checked, Entry, Measured, Planned, Skipped
from gpu_check.shapes import kernel_sizes
from tiercel.adapters.megatron_import import engine_load_error
from tiercel.doctor.checkup import fp8_choices, inventory, kernel_checks_on
from tiercel.doctor.findings import Check
from tiercel.doctor.training import TrainingChecks
from tiercel.spec.precision import engine_is_installed

_TRAINING = TrainingChecks("gpu" if ON_GPU else "cpu")


def _examined(checks: Iterable[Check]) -> Iterator[Entry]:
    labelled = {f"{check.name} ({check.precision})": check for check in checks}
    yield Planned(list(labelled))
    for label, check in labelled.items():
        finding = check.run()
        yield Checked(label, finding.passed, finding.detail)
        torch.cuda.empty_cache()  # other parts share the GPU


def machine(_: Path) -> Iterator[Entry]:
    yield Measured("found", inventory())
    if not ON_GPU and Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        cure = 'check the driver and torch\'s build, or rehearse with CUDA_VISIBLE_DEVICES=""'
        yield Checked("torch sees the GPU", False, f"this machine has one, and torch cannot use it; {cure}")


def kernels(_: Path) -> Iterator[Entry]:
    return _examined(
        check._replace(name=f"{check.name}, {preset if ON_GPU else f'{preset} made small'}")
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for preset, sizes in kernel_sizes(on_gpu=ON_GPU).items()
        for check in kernel_checks_on(DEVICE, dtype, sizes, fp8=dtype == torch.bfloat16 and bool(fp8_choices()))
    )


def bf16(_: Path) -> Iterator[Entry]:
    return _examined([_TRAINING.resume("bf16-mixed")])


def compiled(_: Path) -> Iterable[Entry]:
    return _examined(_TRAINING.compiled()) if ON_GPU else [Skipped("jobs compile by default only on a GPU")]


def fp32(_: Path) -> Iterator[Entry]:
    return _examined([_TRAINING.resume("32")])


def fp16(_: Path) -> Iterator[Entry]:
    return _examined([_TRAINING.resume("16-mixed")])


def _through(backend: str, otherwise: str) -> Iterable[Entry]:
    checks = [check for choice in fp8_choices() if choice[0] == backend for check in _TRAINING.fp8(*choice)]
    return _examined(checks) if checks else [Skipped(otherwise if fp8_choices() else NO_FP8)]


def fp8(_: Path) -> Iterable[Entry]:
    return _through("torch", NO_FP8)


def engine(_: Path) -> Iterable[Entry]:
    if ON_GPU and engine_is_installed() and (error := engine_load_error()):
        return [Checked("Transformer Engine loads", False, error)]
    return _through("transformer_engine", "it needs Transformer Engine and a GPU")


def layouts(_: Path) -> Iterable[Entry]:
    """A rehearsal has two CPU workers."""
    gpus = torch.cuda.device_count()
    if gpus == 1:
        return [Skipped("it needs two GPUs")]
    # Only three or more ranks can sum in another order after a resume.
    on_all = [TrainingChecks("gpu", workers=gpus).resume("bf16-mixed")] if gpus > 2 else []
    return _examined([*on_all, *_TRAINING.layouts()])
