"""megatron-core imports Transformer Engine wherever it finds it, and crashes if the Engine cannot load."""

import ctypes
import sys
from importlib.util import find_spec


def mask_unusable_engine() -> None:
    """Hide an Engine that lacks its torch extension or a GPU driver, as on the head node of a CUDA image."""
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
