"""Which compiled kernels serve a device."""

import os
from importlib import import_module
from types import ModuleType

import torch

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs its kernels on CPU tensors


def uses_triton(device: torch.device) -> bool:
    """Tell whether this device runs the Triton kernels rather than the Numba ones."""
    return device.type != "cpu" or _IS_INTERPRETED


def backend(name: str, device: torch.device) -> ModuleType:
    """Import the module of a kernel for this device.

    The import is lazy, because Numba takes a second to load and a CPU build of torch has no Triton.
    """
    return import_module(f"tiercel.kernels.{'on_gpu' if uses_triton(device) else 'on_cpu'}.{name}")
