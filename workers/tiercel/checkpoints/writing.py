"""A rank's part of a checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist

from tiercel.checkpoints.shards import Shard, cut
from tiercel.checkpoints.state import as_bytes, dtype_name, encode
from tiercel.runs.checkpoints import Box, Checkpoint, checksum, commit, shard_file
from tiercel.runs.events import Record
from tiercel.stores import Place

_BOX_ELEMENTS = 2**22  # a box is read whole, also by a rank that needs a corner of it
_FILE_BYTES = 2**30


def _in_files(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    file, size = [], 0
    for shard in (box for whole in shards for box in cut(whole, _BOX_ELEMENTS)):
        file.append(shard)
        if (size := size + shard.data.nbytes) >= _FILE_BYTES:
            yield file
            file, size = [], 0
    if file:
        yield file


def write_part(folder: Place, attempt: int, rank: int, shards: Iterable[Shard], state: Any = None) -> Record:
    """Gives what `commit` needs to know of it. `state` is already encoded."""
    part: Record = {"files": {}, "tensors": {}} | ({} if state is None else {"state": state})
    for number, group in enumerate(_in_files(shard for shard in shards if not shard.is_copy)):
        file, contents, end = shard_file(folder, attempt, rank, number), [as_bytes(shard.data) for shard in group], 0
        for shard, content in zip(group, contents, strict=True):
            box = Box(file.name, end, end := end + len(content), checksum(content), shard.offset, shard.data.shape)
            described = {"dtype": dtype_name(shard.data), "shape": shard.whole_shape, "boxes": []}
            part["tensors"].setdefault(shard.name, described)["boxes"].append(box)
        file.write(contents)
        part["files"][file.name] = end
    return part


def write_together(folder: Place, state: Record, shards: Iterable[Shard]) -> None:
    """Called by every rank of a Trainer that has no driver. What the folder held goes once the new one is whole."""
    rank = dist.get_rank()
    earlier = [[] if rank else Checkpoint.all_among(file for file in folder.files() if file.place.parent == folder)]
    dist.broadcast_object_list(earlier)
    number = 1 + max((save.attempt or 0 for save in earlier[0]), default=0)
    parts: list[Any] = [None] * dist.get_world_size()
    dist.gather_object(
        write_part(folder, number, rank, shards, None if rank else encode(state)), None if rank else parts
    )
    if not rank:
        commit(folder, number, parts)
        for save in earlier[0]:
            save.remove()
    dist.barrier()
