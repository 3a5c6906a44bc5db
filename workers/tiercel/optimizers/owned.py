"""One whole tensor with its torch optimizer, whose `state_dict` goes into a checkpoint as an outline and tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tiercel.checkpoints.state import dtype_name
from tiercel.distributed.placement import Shard, whole_shard
from tiercel.optimizers.ownership import Unit

Outline = list[Any]  # JSON: a kind of value, and what describes it
_SET_BY_TIERCEL = ("params", "lr")


def _outline(value: Any, path: str, tensors: dict[str, Tensor]) -> Outline:
    if isinstance(value, Tensor):
        tensors[path] = value
        return ["tensor", list(value.shape), dtype_name(value), value.is_cpu and not value.ndim]
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return ["dict", [[key, _outline(inner, f"{path}.{key}", tensors)] for key, inner in value.items()]]
    if isinstance(value, list | tuple):
        items = [_outline(inner, f"{path}.{index}", tensors) for index, inner in enumerate(value)]
        return ["list" if isinstance(value, list) else "tuple", items]
    if value is None or type(value) in (bool, int, float, str):
        return ["value", value]
    raise TypeError(
        f"{path} is a {type(value).__name__}; a checkpoint takes tensors, Python's numbers and text, lists and dicts"
    )


def _unfilled(outline: Outline, path: str, tensors: dict[str, Tensor], device: torch.device) -> Any:
    match outline:
        case ["tensor", shape, dtype, is_counter]:
            tensors[path] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if is_counter else device)
            return tensors[path]
        case ["dict", items]:
            return {key: _unfilled(inner, f"{path}.{key}", tensors, device) for key, inner in items}
        case ["list" | "tuple" as kind, items]:
            values = [_unfilled(inner, f"{path}.{index}", tensors, device) for index, inner in enumerate(items)]
            return values if kind == "list" else tuple(values)
    return outline[1]


class Owned:
    def __init__(self, unit: Unit, weight: Tensor, build: Callable[[Tensor], torch.optim.Optimizer]) -> None:
        self._unit, self.weight = unit, nn.Parameter(weight)
        self.optimizer = build(self.weight)
        self._settings = [
            {key: repr(value) for key, value in group.items() if key not in _SET_BY_TIERCEL}
            for group in self.optimizer.param_groups
        ]
        self._loading: dict[str, Any] = {}

    def step(self, gradient: Tensor, lr: float, weight_decay: float) -> None:
        if self._unit.decays and weight_decay:
            self.weight.detach().mul_(1 - lr * weight_decay)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.weight.grad = gradient
        self.optimizer.step()
        self.weight.grad = None

    def save(self) -> tuple[Outline, list[Shard]]:
        """Of its settings only those that it has changed itself are state. The rest follow the spec."""
        state, tensors = self.optimizer.state_dict(), dict[str, Tensor]()
        changed = [
            {key: value for key, value in group.items() if key not in _SET_BY_TIERCEL and repr(value) != first.get(key)}
            for group, first in zip(state["param_groups"], self._settings, strict=True)
        ]
        outline = _outline({**state, "param_groups": changed}, "optimizer", tensors)
        return outline, [self._shard(path, tensor.contiguous()) for path, tensor in tensors.items()]

    def _shard(self, path: str, tensor: Tensor) -> Shard:
        unit, shard = self._unit, whole_shard(f"{path}.{self._unit.name}", tensor)
        return shard._replace(whole_shape=unit.whole_shape, offset=unit.offset) if tensor.shape == unit.shape else shard

    def begin_loading(self, outline: Outline) -> list[Shard]:
        self._loading = _unfilled(outline, "optimizer", tensors := dict[str, Tensor](), self.weight.device)
        return [self._shard(path, tensor) for path, tensor in tensors.items()]

    def finish_loading(self) -> None:
        stored, self._loading = self._loading, {}
        groups = zip(self.optimizer.state_dict()["param_groups"], stored["param_groups"], strict=True)
        self.optimizer.load_state_dict({**stored, "param_groups": [{**own, **changed} for own, changed in groups]})
        self.optimizer.state[self.weight].update(stored["state"].get(0, {}))  # torch has cast them to the weight's type
