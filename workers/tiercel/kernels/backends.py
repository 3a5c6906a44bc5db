"""Which compiled kernels serve a device."""

import os
from importlib import import_module
from types import ModuleType

import torch

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs its kernels on CPU tensors


def uses_triton(device: torch.device) -> bool:
    return device.type != "cpu" or _IS_INTERPRETED


def backend(name: str, device: torch.device) -> ModuleType:
    """Imported on first use: Numba takes a second, and a CPU build of torch has no Triton."""
    return import_module(f"tiercel.kernels.{'on_gpu' if uses_triton(device) else 'on_cpu'}.{name}")
