"""What an optimizer is given, and what it gives back."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tiercel.distributed.groups import Groups
from tiercel.distributed.placement import Placement, Shard, shards_of
from tiercel.model.parameters import Traits


class OptimizerShard(NamedTuple):
    """The elements of a parameter, from `start` on, whose fp32 master this rank holds."""

    placement: Placement
    traits: Traits
    start: int
    master: Tensor
    is_copy: bool  # exactly one rank in the world speaks for each element

    def shards(self, prefix: str, values: Tensor) -> Iterator[Shard]:
        """Of a tensor that is shaped like the master."""
        return shards_of(prefix, self.placement, values.view(-1), self.start, is_copy=self.is_copy)


class Setting(NamedTuple):
    groups: Groups
    device: torch.device
    seed: int
    is_mixed: bool  # the model computes in half precision


class Updater(Protocol):
    """Updates some of the masters from their `grad`, and owns the state for that. Every rank makes the same calls."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """As torch's. Each has the `lr` of the next step."""

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]: ...

    def step(self, updates: int) -> None:
        """After so many earlier ones."""

    def describe(self) -> dict[str, Any]:
        """What a checkpoint needs besides `shards`, for all ranks, under keys of its own."""

    def shards(self) -> list[Shard]:
        """Views of its state."""

    def begin_loading(self, stored: dict[str, Any]) -> list[Shard]:
        """The tensors to fill. `stored` has the keys of `describe`, and `updates`."""

    def finish_loading(self) -> None:
        """Those tensors and the masters have been filled."""
