"""Describes what an attempt's workers compute with: their software, their devices and their settings."""

import platform
from collections import Counter
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from tiercel.control.attempt import Attempt
from tiercel.kinds.installed import InstalledBlockKind, InstalledOptimizerKind
from tiercel.runs.events import Record
from tiercel.runs.provenance import settings_of
from tiercel.spec.job import JobSpec

_CPU_INFO = Path("/proc/cpuinfo")


def _installed_version(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:  # it is imported from a source tree
        return "unknown"


def own_versions(spec: JobSpec) -> dict[str, str]:
    """Give this process's version of each distribution that a phase's spec computes with."""
    found = {
        "tiercel": _installed_version("tiercel"),
        "torch": str(torch.__version__),  # with its build, such as +cu128
        "megatron-core": _installed_version("megatron-core"),
    }
    if spec.workers.accelerator == "gpu" and "gated_delta" in spec.model.block_pattern:
        found["fla-core"] = _installed_version("fla-core")
    if spec.uses_engine:
        found["transformer-engine"] = _installed_version("transformer-engine")
    for kind in (*spec.model.kinds, spec.optimizer.kind):
        if isinstance(kind, InstalledBlockKind | InstalledOptimizerKind) and (package := kind.plugin.entry.dist):
            found[package.name] = package.version
    return found


def device_name(device: torch.device) -> str:
    """Name a GPU's model, or a CPU's with the instruction set that torch's kernels use on it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = platform.machine()  # most ARM kernels report no model name
    with suppress(OSError):
        fields = (line.partition(":") for line in _CPU_INFO.read_text().splitlines())
        model = next((" ".join(value.split()) for key, _, value in fields if key.strip() == "model name"), model)
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"


def describe_attempt(attempt: Attempt, device: torch.device) -> Record:
    """Give the data of an attempt's `provenance` event. It is a collective, so every rank must call it.

    Where ranks have different versions of a distribution, its value lists them all, as in "2.9.0, 2.9.1".
    """
    spec = attempt.phase.spec
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (own_versions(spec), device_name(device)))
    versions: dict[str, set[str]] = {}
    for of_rank, _ in ranks:
        for name, number in of_rank.items():
            versions.setdefault(name, set()).add(number)
    return {
        "step": attempt.from_step,
        "workers": attempt.workers,
        "versions": {name: ", ".join(sorted(numbers)) for name, numbers in versions.items()},
        "devices": dict(Counter(sorted(name for _, name in ranks))),
        "settings": settings_of(spec),
    }
