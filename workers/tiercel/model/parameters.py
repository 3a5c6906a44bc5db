"""What each parameter declares about itself: its first values, its weight decay and how ranks share it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tiercel.checkpoints.shards import Placement, Shape
from tiercel.megatron.groups import Group, Groups

Draw = Callable[[np.random.Generator, Shape], NDArray[np.floating]]


@dataclass(frozen=True)
class Normal:
    variance: float

    def __call__(self, generator: np.random.Generator, shape: Shape) -> NDArray[np.floating]:
        return generator.standard_normal(shape, np.float32) * np.float32(self.variance**0.5)


@dataclass(frozen=True)
class Constant:
    value: float

    def __call__(self, _: np.random.Generator, shape: Shape) -> NDArray[np.floating]:
        return np.full(shape, self.value, np.float32)


ZEROS = Constant(0.0)


@dataclass(frozen=True)
class Traits:
    whole_shape: Shape
    draw: Draw
    decays: bool = False
    splits: Mapping[int, Group] = field(default_factory=dict)  # dimension: the ranks that divide it
    is_expert: bool = False


def declare(parameter: nn.Parameter, traits: Traits) -> nn.Parameter:
    vars(parameter).update(traits=traits, no_weight_decay=not traits.decays)
    # Megatron reduces a gradient without `allreduce` over the ranks that hold the same experts.
    vars(parameter)["allreduce"] = not traits.is_expert
    return parameter


def new_parameter(traits: Traits) -> nn.Parameter:
    """This rank's part, not yet initialised."""
    sizes = traits.whole_shape
    shape = [n // traits.splits[dim].size() if dim in traits.splits else n for dim, n in enumerate(sizes)]
    return declare(nn.Parameter(torch.empty(shape)), traits)


def traits_of(parameter: nn.Parameter) -> Traits:
    return vars(parameter)["traits"]


def placements(model: nn.Module, groups: Groups) -> Iterator[tuple[nn.Parameter, Placement]]:
    for name, parameter in model.named_parameters():
        traits, shape = traits_of(parameter), tuple(parameter.shape)
        splits = traits.splits
        offset = tuple(splits[dim].rank() * n if dim in splits else 0 for dim, n in enumerate(shape))
        # Megatron marks the last pipeline stage's copy of the tied embedding as `shared`.
        is_copy = getattr(parameter, "shared", False) or (not splits and groups.tensor.rank() > 0)
        replicas = groups.expert_data if traits.is_expert else groups.data
        yield parameter, Placement(name, traits.whole_shape, offset, shape, is_copy, replicas.rank())
