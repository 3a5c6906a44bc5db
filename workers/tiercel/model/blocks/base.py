"""The interface of a temporal mixing block."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Any]  # a block's KV cache or recurrent state in generation; it starts empty


@dataclass(frozen=True)
class Positions:
    """The position ids of one forward pass, with its dtype and seed."""

    ids: Tensor  # [time, batch]; 0 starts a document
    dtype: torch.dtype  # of the activations
    seed: tuple[int, ...] = ()  # the same for a micro-batch on every layout


class Block(nn.Module):
    """A temporal mixing block. A layer builds it as `Block(blueprint, kind, layer)`."""

    def prepare(self, positions: Positions) -> Any:
        """Compute the `context` of all layers of this kind, once in a forward pass and outside compiled code."""
        return positions

    def forward(self, x: Tensor, context: Any, state: State | None = None) -> Tensor:
        """Mix x [time, batch, hidden] along time. Under sequence parallelism, `x` is this rank's sequence shard.

        With a `state`, `x` continues the tokens of the earlier calls, and the state is updated in place.
        """
        raise NotImplementedError

    def init_weights(self, seed: int) -> None:
        """Initialise the parameters that declare no `draw`."""
