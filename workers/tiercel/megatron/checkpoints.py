"""Checkpoint folders in megatron-core's `torch_dist` format."""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as torch_format
from megatron.core.dist_checkpointing.strategies.base import SaveShardedStrategy

from tiercel.runs.files import hidden_sibling, sync
from tiercel.spec.errors import InputError

CHECKPOINT_FORMAT = 1
WEIGHTS = "weights"  # the prefix of the fp32 master weights' keys


class _SaveInProcess(SaveShardedStrategy):
    """Megatron's own strategy forks writers and keeps a manager process, which outlives a killed worker."""

    can_handle_sharded_objects = True

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: str) -> None:
        by_key, _, _ = torch_format._replace_state_dict_keys_with_sharded_keys(
            sharded_state_dict, keep_only_main_replica=True
        )
        dcp.save(
            torch_format.mcore_to_pyt_state_dict(by_key),
            storage_writer=dcp.FileSystemWriter(checkpoint_dir),
            planner=torch_format.MCoreSavePlanner(flatten_state_dict=False),
        )


def save_checkpoint(path: Path, common: dict[str, Any], shards: list[ShardedTensor]) -> None:
    """Called by every rank. The folder appears under its name only when all of it is on disk."""
    draft, replaced = hidden_sibling(path, "partial"), hidden_sibling(path, "removed")
    if dist.get_rank() == 0:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
    dist.barrier()
    dist_checkpointing.save(
        {**common, "format": CHECKPOINT_FORMAT, "shards": dict(enumerate(shards))},
        str(draft),
        sharded_strategy=_SaveInProcess("torch_dist", 1),
        validate_access_integrity=False,  # it cannot check uneven boxes; torch's planner does
    )
    if dist.get_rank() == 0:
        for written in (draft / "common.pt", draft / "metadata.json", draft):
            sync(written)
        if path.exists():
            path.rename(replaced)
        draft.rename(path)
        sync(path.parent)
        shutil.rmtree(replaced, ignore_errors=True)
    dist.barrier()


def read_common_state(path: Path) -> dict[str, Any]:
    if not dist_checkpointing.check_is_distributed_checkpoint(str(path)):
        raise InputError(f"{path} is not a checkpoint folder: it has no metadata.json")
    common = dist_checkpointing.load_common_state_dict(str(path))
    if common["format"] > CHECKPOINT_FORMAT:
        raise InputError(
            f"{path} has format {common['format']}, and this release reads up to {CHECKPOINT_FORMAT}; upgrade Tiercel"
        )
    return common


def load_shards(path: Path, shards: list[ShardedTensor]) -> None:
    """Called by every rank. Fills the shards in place, whichever layout saved them."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # it calls torch by an old name
        dist_checkpointing.load({"shards": dict(enumerate(shards))}, str(path), validate_access_integrity=False)


def load_whole_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    """Fill unsharded tensors in place. Needs no process group, and reads no optimizer state."""
    read_common_state(path)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it runs in one process
        dcp.load(
            {f"{WEIGHTS}.{name}": tensor for name, tensor in weights.items()},
            checkpoint_id=path,
            no_dist=True,
        )
