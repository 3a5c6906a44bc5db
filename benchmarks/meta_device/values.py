"""Values for the host to read, which `meta` tensors lack.

Dropless experts size their tensors by the routing. So small integer and boolean tensors are really computed, on the
CPU, as if every floating-point tensor held random numbers and every rank had routed as this one.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_FOLLOWED_TYPES = (torch.bool, torch.int8, torch.int32, torch.int64)
_MOST_ELEMENTS = 2**21  # a routing map of 131,072 tokens and 16 experts


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


class InventedValues:
    def __init__(self) -> None:
        self._storages: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()

    def of(self, tensor: Tensor) -> Tensor:
        """A CPU tensor. An integer or boolean one shares its memory with those of the tensor's views."""
        if not tensor.is_meta:
            return tensor
        if tensor.dtype not in _FOLLOWED_TYPES:
            # Seeded alike, so that recomputation routes alike. Above 1, so that gradients are clipped.
            return (2 + torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))).to(tensor.dtype)
        storage = tensor.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
        place = (self._storages[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return torch.empty(0, dtype=tensor.dtype).set_(*place)

    def _on_cpu(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        args, kwargs = tree_map_only(Tensor, self.of, (args, kwargs))
        return operator(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))

    def follow(self, operator: Any, args: tuple, kwargs: dict, outputs: list[Tensor]) -> None:
        if not any(output.dtype in _FOLLOWED_TYPES for output in outputs):
            return
        if "attention" in operator._opname or any(x.numel() > _MOST_ELEMENTS for x in tensors_in((args, outputs))):
            return  # attention has no CPU twin, and its integers are a dropout's seed
        for output, found in zip(outputs, tensors_in(self._on_cpu(operator, args, kwargs)), strict=False):
            self._keep(output, found)

    def _keep(self, tensor: Tensor, values: Tensor) -> Tensor:
        if tensor.dtype in _FOLLOWED_TYPES:
            self.of(tensor).copy_(values)
        return tensor

    def answer(self, operator: Any, args: tuple, kwargs: dict) -> Any:
        """The result of an operator that gives a number, or a tensor whose shape depends on values."""
        found = self._on_cpu(operator, args, kwargs)
        return tree_map_only(Tensor, lambda x: self._keep(torch.empty_like(x, device="meta"), x), found)

    def gather(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        if len(inputs) == 1 and inputs[0].dtype in _FOLLOWED_TYPES:
            own = self.of(inputs[0]).flatten()
            for output in outputs:
                self._keep(output, own.repeat(output.numel() // len(own)).view(output.shape))
