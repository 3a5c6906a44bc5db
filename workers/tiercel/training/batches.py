"""One Lightning batch is one optimizer step: all of a rank's micro-batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from torch import Tensor
from torch.utils.data import DataLoader

from tiercel.data.sampler import RankBatchSampler
from tiercel.data.steps import Step

MicroBatch = Mapping[str, Tensor]  # input_ids, labels and optionally position_ids, each [batch, time]


@dataclass
class StepBatch:
    step: Step
    micro_batches: list[MicroBatch]
    real: int  # the micro-batches after these are fillers


class StepLoader:
    """Groups the micro-batches of a loader from `MegatronDataSampler.transform_dataloader` by step."""

    def __init__(self, loader: DataLoader[Any], seq_len: int) -> None:
        self._loader, self._seq_len = loader, seq_len
        self._sampler = cast(RankBatchSampler, loader.batch_sampler)

    def __iter__(self) -> Iterator[StepBatch]:
        rank, ranks = self._sampler.rank, self._sampler.ranks
        steps, micro_batches = self._sampler.steps(), map(self._checked, self._loader)
        return (
            StepBatch(step, list(islice(micro_batches, step.rounds(ranks))), step.real_rounds(rank, ranks))
            for step in steps
        )

    def __len__(self) -> int:
        if self._sampler.count_steps is None:
            raise TypeError("a cyclic dataloader is endless")
        return self._sampler.count_steps()

    def _checked(self, batch: Any) -> MicroBatch:
        required, allowed = {"input_ids", "labels"}, {"input_ids", "labels", "position_ids"}
        if not isinstance(batch, Mapping) or not required <= batch.keys() <= allowed:
            found = list(batch) if isinstance(batch, Mapping) else type(batch).__name__
            raise ValueError(f"a sample is a dict of input_ids, labels and optionally position_ids; got {found}")
        for key, tensor in batch.items():
            if tensor.shape[1:] != (self._seq_len,):
                raise ValueError(f"a sample's {key} has shape {list(tensor.shape[1:])}, not [{self._seq_len}]")
        return batch
