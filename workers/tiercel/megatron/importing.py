"""What must happen before or while megatron-core is imported."""

import ctypes
import sys
from functools import cache
from importlib import import_module
from importlib.abc import MetaPathFinder

_ENGINE = "transformer_engine"


@cache
def engine_load_error() -> str | None:
    """Import Transformer Engine, and say why this process cannot use it. None means that it can.

    An Engine that fails is hidden. megatron-core imports it wherever it finds it, and survives only an ImportError,
    where a library that does not match cuBLAS or torch raises OSError or leaves half a package.
    """
    from tiercel.spec.precision import engine_is_installed

    if f"{_ENGINE}.pytorch" in sys.modules:  # the user's own program has loaded it
        return None
    if not engine_is_installed():
        error: str | None = "it is not installed"
    elif not _has_driver():
        error = "this machine has no NVIDIA driver"
    else:
        error = try_importing_engine()
    if error:
        hide_engine()
    return error


def try_importing_engine() -> str | None:
    """Import Transformer Engine, which needs no GPU, and describe the failure if there is one."""
    try:
        import_module("torch")  # first, so that both use the CUDA libraries that came with torch
        import_module(f"{_ENGINE}.pytorch")
    except Exception as error:
        first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
        return f"it cannot load ({first_line}). docs/precision.md says how to install one that does"
    return None


def hide_engine() -> None:
    """Make every later import of Transformer Engine raise ImportError."""
    for name in [name for name in sys.modules if name.startswith(f"{_ENGINE}.")]:
        del sys.modules[name]
    sys.modules[_ENGINE] = None  # type: ignore[assignment]


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


class _BeforeMegatron(MetaPathFinder):
    """Finds no module, but learns that megatron-core is about to be imported."""

    def find_spec(self, fullname: str, *_: object) -> None:
        if fullname == "megatron.core":
            engine_load_error()


def guard_megatron_from_engine() -> None:
    """Have Transformer Engine tried just before megatron-core is imported. Trying it now would import torch."""
    sys.meta_path.insert(0, _BeforeMegatron())


def import_megatron_quickly() -> None:
    """It wraps functions that Tiercel never calls in torch.compile, and that loads the compiler."""
    from unittest import mock

    import torch

    engine_load_error()  # outside the patch, as the Engine's own compiled functions are called
    with mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda later: later)):
        import_module("megatron.core")
