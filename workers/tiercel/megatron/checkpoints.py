"""Checkpoint folders in megatron-core's `torch_dist` format."""

import errno
import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.strategies import torch as torch_format

from tiercel.runs.checkpoints import checksum, find_damage, seal
from tiercel.runs.files import sync
from tiercel.spec.errors import InputError

CHECKPOINT_FORMAT = 1
WEIGHTS = "weights"  # the prefix of the fp32 master weights' keys
_FULL_BELOW_BYTES = 2**20


def write_checkpoint(
    path: Path, draft: Path, common: dict[str, Any], shards: list[ShardedTensor], group: dist.ProcessGroup | None = None
) -> None:
    """Called by every rank. `draft`, whose parent exists, becomes `path` only when all of it is on disk.

    Megatron's own `save` forks writers, keeps a manager process that outlives a killed worker, and uses the default
    process group, so it cannot run beside training.
    """
    is_first = dist.get_rank() == 0
    if is_first:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
    dist.barrier(group)
    _write_shards(draft, shards, group)
    own = {file.name: checksum(file) for file in draft.glob(f"__{dist.get_rank()}_*")}
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(own, everyones if is_first else None, group=group)
    if is_first:
        with (draft / "common.pt").open("wb") as file:
            torch.save({**common, "format": CHECKPOINT_FORMAT}, file)
        save_config(CheckpointingConfig("torch_dist"), str(draft))
        seal(draft, {name: sums for files in everyones for name, sums in files.items()})
        _move_into_place(draft, path)
    dist.barrier(group)


class _IntoExistingFolder(dcp.FileSystemWriter):
    """torch's writer would make the draft again after a newer attempt has removed it."""

    def __init__(self, draft: Path) -> None:
        super().__init__(draft, per_thread_copy_ahead=0)
        vars(self.fs)["mkdir"] = lambda _: None


def _write_shards(draft: Path, shards: list[ShardedTensor], group: dist.ProcessGroup | None) -> None:
    by_key, _, _ = torch_format._replace_state_dict_keys_with_sharded_keys(
        dict(enumerate(shards)), keep_only_main_replica=True
    )
    try:
        dcp.save(
            torch_format.mcore_to_pyt_state_dict(by_key),
            storage_writer=_IntoExistingFolder(draft),
            planner=torch_format.MCoreSavePlanner(flatten_state_dict=False),
            process_group=group,
        )
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if shutil.disk_usage(draft).free < _FULL_BELOW_BYTES:  # torch reports that as an unexpected file position
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from cause
        raise cause from None


def _move_into_place(draft: Path, path: Path) -> None:
    replaced = draft.with_name(f"{draft.name}.replaced")
    path.parent.mkdir(exist_ok=True)
    if path.exists():
        path.rename(replaced)
    draft.rename(path)
    sync(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def require_whole(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path} is not a checkpoint folder")
    if reason := find_damage(path):
        raise InputError(f"{path} is damaged: {reason}; restore it, or use an earlier checkpoint")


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


def weight_shapes(path: Path) -> dict[str, torch.Size]:
    stored: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    return {
        key.removeprefix(f"{WEIGHTS}."): stored[key].size for key in sorted(stored) if key.startswith(f"{WEIGHTS}.")
    }


def load_whole_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    """Fill unsharded tensors in place. Needs no process group, and reads no optimizer state."""
    read_common_state(path)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it runs in one process
        dcp.load(
            {f"{WEIGHTS}.{name}": tensor for name, tensor in weights.items()},
            checkpoint_id=path,
            no_dist=True,
        )
