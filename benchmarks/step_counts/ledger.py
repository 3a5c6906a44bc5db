"""What a rank asked of its device, and which part of the model asked."""

import sys
from collections.abc import Iterator
from functools import cache
from types import FrameType
from typing import Literal, NamedTuple

import torch

Kind = Literal["matmul", "triton", "compiled", "other", "collective", "sync"]

_FP8, _ACCUMULATION = "FP8 casts and transposes", "Gradient accumulation"
# By the start of a function's qualified name. The innermost caller that is listed decides.
PARTS = {
    "Embedding.": "Embedding",
    "RMSNorm.": "Norms",
    "Layer.": "Layers",  # all that is compiled with a layer, and else its residual additions
    "RecurrentBlock.": "Recurrent blocks",
    "AttentionBlock.": "Attention blocks",
    "AttentionContext.": "Positions and rotation",
    "MLP.": "MLPs",
    "Activation.": "GeGLU",
    "Router.": "Router",
    "MoE.": "Dispatch to experts",
    "Experts.": "Experts",
    "Quantizer.": _FP8,
    "scaled_matmul.<locals>.aligned": _FP8,
    "CrossEntropyLoss.": "Head and loss",
    "DistributedDataParallel._make_backward_post_hook": _ACCUMULATION,
    "_ParamAndGradBucketGroup.": "Exchange of gradients and weights",
    "P2PCommunicator.": "Pipeline",
    "ShardedOptimizer.": "Optimizer",
}
REST = "The rest"


class Entry(NamedTuple):
    """One kernel launch, collective or host-device sync."""

    kind: Kind
    name: str  # the operator or the Triton kernel; for a host-device sync, the function that causes it
    part: str
    bytes: int


@cache
def _part_of(function: str) -> str | None:
    return next((part for prefix, part in PARTS.items() if function.startswith(prefix)), None)


def _callers() -> Iterator[FrameType]:
    """Yield the calling frames, innermost first, as far as the start of a backward pass."""
    frame = sys._getframe(1)
    while frame and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back


def calling_function() -> str:
    """Name the innermost caller outside torch and this package, or else the backward pass's node."""
    for frame in _callers():
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "contextlib", "null_driver", __package__)):
            return frame.f_code.co_qualname.partition(".<locals>.<")[0]  # Python 3.11 names comprehensions
    node = torch._C._current_autograd_node()
    return node.name() if node else __package__


class Ledger:
    """The entries of one rank, in order."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.groups: set[str] = set()  # that have had a collective, and so need a communicator
        self.builds: set[tuple[str, str]] = set()  # of Triton kernels
        self._parts_of_nodes: dict[int, str] = {}  # by autograd's sequence number

    def current_part(self) -> str:
        """Name the part of the model that is running. A backward pass belongs to the part of its forward pass.

        Call it for every operator, views too, so that every autograd node gets its part.
        """
        names = (frame.f_code.co_qualname for frame in _callers())
        parts = [part for part in map(_part_of, names) if part]
        if node := torch._C._current_autograd_node():
            is_leaf = isinstance(node, torch._C._functions.AccumulateGrad)
            parts.append(_ACCUMULATION if is_leaf else self._parts_of_nodes.get(node._sequence_nr(), REST))
        else:
            parts.append(REST)
            # An FP8 matmul begins with a cast, but its backward pass is more than casts.
            owner = next(part for part in parts if part != _FP8)
            self._parts_of_nodes.setdefault(torch.autograd._get_sequence_nr() - 1, owner)
        return parts[0]

    def add_sync(self) -> None:
        """Record a host-device sync."""
        self.entries.append(Entry("sync", calling_function(), self.current_part(), 0))

    def take(self) -> list[Entry]:
        """Remove and give the entries since the last call."""
        entries, self.entries = self.entries, []
        return entries
