"""megatron-core's all-to-all token dispatcher, with its padding chosen per call and no need for CUDA."""

from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


class AllToAllDispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's own fixes the padding when it is built, but validation is dropless. It also derives the capacity
    from this rank's tokens, which under tensor parallelism are only part of the micro-batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        base = MoEAlltoAllTokenDispatcher
        stream, base.cuda_dtoh_stream = base.cuda_dtoh_stream, "unused"  # or it would create a CUDA stream
        try:
            super().__init__(*args, **kwargs)
        finally:
            base.cuda_dtoh_stream = stream

    def pad_to(self, slots: int | None) -> None:
        """Send exactly `slots` rows to every expert; with None, only the routed ones."""
        self.drop_and_pad, self.capacity = slots is not None, slots

    def preprocess(self, routing_map: Tensor) -> Tensor:
        if self.capacity is None:
            return super().preprocess(routing_map)
        self.num_out_tokens = self.capacity * self.num_experts
        self.input_splits = self.output_splits = self.output_splits_tp = None  # all equal
        return torch.full((self.num_local_experts,), self.capacity * self.tp_size * self.ep_size)

    def _maybe_dtoh_and_synchronize(self, point: str, tokens_per_expert: Tensor) -> Tensor:
        """Megatron copies the sizes on a side stream, though its unfused permutation waits for the device anyway."""
        if self.drop_and_pad or point != "before_permutation_1":
            return tokens_per_expert
        for name in ("input_splits", "output_splits", "output_splits_tp"):
            if (splits := getattr(self, name)) is not None:
                setattr(self, name, splits.cpu().numpy())
        return tokens_per_expert.cpu()
