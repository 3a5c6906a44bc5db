"""The one place that creates process groups. Modules receive theirs as arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state

from tiercel.megatron.cpu import direct_megatron_to
from tiercel.megatron.repairs import apply_repairs

Group = Any  # a torch.distributed.ProcessGroup, or Alone


@dataclass(frozen=True)
class Alone:
    """A group of one, for a model that lives outside any process group."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


@dataclass(frozen=True)
class Groups:
    tensor: Group = Alone()
    pipeline: Group = Alone()
    data: Group = Alone()


def create_groups(device: torch.device) -> Groups:
    """Divide the default process group, and make megatron-core ready to run on `device`."""
    apply_repairs()
    direct_megatron_to(device)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    return Groups(
        tensor=parallel_state.get_tensor_model_parallel_group(),
        pipeline=parallel_state.get_pipeline_model_parallel_group(),
        data=parallel_state.get_data_parallel_group(with_context_parallel=True),
    )


def data_parallel_ranks() -> list[int]:
    """The global ranks that divide a batch with this one."""
    if not parallel_state.model_parallel_is_initialized():
        return list(range(torch.distributed.get_world_size()))
    return torch.distributed.get_process_group_ranks(parallel_state.get_data_parallel_group())
