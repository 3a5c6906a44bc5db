"""What must happen before or while megatron-core is imported."""

import ctypes
import sys
from importlib import import_module
from importlib.util import find_spec


def mask_unusable_engine() -> None:
    """megatron-core imports Transformer Engine wherever it finds it, and crashes on one that lacks its torch
    extension or a GPU driver, as on the head node of a CUDA image."""
    if "transformer_engine" in sys.modules or not find_spec("transformer_engine"):
        return
    from tiercel.spec.precision import engine_is_installed

    if not (engine_is_installed() and _has_driver()):
        sys.modules["transformer_engine"] = None  # type: ignore[assignment]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def import_megatron_quickly() -> None:
    """It wraps functions that Tiercel never calls in torch.compile, and that loads the compiler."""
    from unittest import mock

    import torch

    with mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda later: later)):
        import_module("megatron.core")
