"""Sums of the labels' losses, by source or by choice."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tiercel.training.batches import MicroBatch


class Scores:
    """Kept on the device. For each bucket: its loss and tokens; and of the tokens that are text, the loss and bytes."""

    def __init__(self, buckets: int, token_bytes: NDArray[np.int32] | None, device: torch.device) -> None:
        self.sums = torch.zeros(buckets, 4, dtype=torch.float64, device=device)
        self._token_bytes = None if token_bytes is None else torch.tensor(token_bytes).to(device, non_blocking=True)

    def add(self, micro_batch: MicroBatch, losses: Tensor) -> None:
        """losses: [batch, time], which are 0 where a label does not count."""
        counts = micro_batch["loss_mask"]
        sizes = counts * (0 if self._token_bytes is None else self._token_bytes[micro_batch["labels"]])
        columns = [each.double() for each in (losses, counts, losses * (sizes > 0), sizes)]
        self.sums.index_add_(0, micro_batch["buckets"].flatten(), torch.stack(columns, dim=2).flatten(0, 1))


def bits_per_byte(sums: Tensor) -> float | None:
    """Of all buckets together."""
    _, _, nats, size = sums.sum(0).tolist()
    return nats / (math.log(2) * size) if size else None
