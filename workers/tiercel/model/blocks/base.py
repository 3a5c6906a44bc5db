"""What a layer asks of the block that mixes time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Any]  # what a block remembers of the tokens so far; it starts empty


@dataclass(frozen=True)
class Positions:
    """Of one forward pass."""

    ids: Tensor  # [time, batch]; 0 opens a document
    dtype: torch.dtype  # of the activations
    seed: tuple[int, ...] = ()  # the same for a micro-batch on every layout


class Block(nn.Module):
    """Built as `Block(blueprint, kind, layer)`."""

    def prepare(self, positions: Positions) -> Any:
        """Called once in a forward pass, outside compiled code. All layers of the kind get the result as `context`."""
        return positions

    def forward(self, x: Tensor, context: Any, state: State | None = None) -> Tensor:
        """x: [time, batch, hidden], or under sequence parallelism this rank's stretch of it.

        With a state, x goes on from the tokens of the earlier calls, and the state moves on.
        """
        raise NotImplementedError

    def draw_weights(self, seed: int) -> None:
        """Set the first values of the parameters that declare no `draw`."""
