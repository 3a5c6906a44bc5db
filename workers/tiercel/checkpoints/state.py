"""The small state beside a checkpoint's tensors, as JSON."""

import base64
import pickle
from collections.abc import Callable
from typing import Any

import torch

from tiercel.errors import InputError

_TAG = "$"
_COLLECTIONS: dict[str, Callable[[Any], Any]] = {"tuple": tuple, "set": set, "dict": dict}


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Give a tensor's row-major bytes. For a contiguous tensor on the CPU they are a view, and not a copy."""
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def from_bytes(content: Any, dtype: str, shape: Any) -> torch.Tensor:
    """Copy row-major bytes into a new tensor on the CPU."""
    tensor = torch.empty(tuple(shape), dtype=getattr(torch, dtype))
    if tensor.numel():
        as_bytes(tensor)[:] = content
    return tensor


def dtype_name(tensor: torch.Tensor) -> str:
    """Name a tensor's dtype as checkpoints do, such as `bfloat16`."""
    return str(tensor.dtype).removeprefix("torch.")


def encode(value: Any) -> Any:
    """Convert a value to what JSON can hold, with a tag on each type that JSON lacks.

    Unknown types are pickled. Only a callback of the user's own has any.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return list(map(encode, value))
    if kind is dict and all(type(key) is str and key != _TAG for key in value):
        return {key: encode(inner) for key, inner in value.items()}
    if kind in _COLLECTIONS.values():
        items = value.items() if kind is dict else value
        return {_TAG: kind.__name__, "items": list(map(encode, items))}
    if kind is torch.Tensor:
        content = base64.b64encode(as_bytes(value) if value.numel() else b"").decode()
        return {_TAG: "tensor", "dtype": dtype_name(value), "shape": list(value.shape), "bytes": content}
    return {_TAG: "pickle", "type": kind.__qualname__, "bytes": base64.b64encode(pickle.dumps(value)).decode()}


def decode(stored: Any, *, may_unpickle: bool = False) -> Any:
    """Invert `encode`. A pickled value raises InputError, unless `may_unpickle` is set."""
    if isinstance(stored, list):
        return [decode(inner, may_unpickle=may_unpickle) for inner in stored]
    if not isinstance(stored, dict):
        return stored
    tag = stored.get(_TAG)
    if not tag:
        return {key: decode(inner, may_unpickle=may_unpickle) for key, inner in stored.items()}
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(stored["items"], may_unpickle=may_unpickle))
    if tag == "tensor":
        return from_bytes(base64.b64decode(stored["bytes"]), stored["dtype"], stored["shape"])
    if not may_unpickle:
        raise InputError(
            f"the checkpoint holds a pickled {stored['type']}; only a Trainer of your own without weights_only reads it"
        )
    return pickle.loads(base64.b64decode(stored["bytes"]))
