"""What every kind of block answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tiercel.errors import Problem, problem

if TYPE_CHECKING:
    from tiercel.spec.model import ModelSpec

FP32 = 4  # bytes


class BlockWeights(NamedTuple):
    split: int  # that tensor ranks divide
    whole: int  # that every tensor rank holds
    projections: int  # those of both that are a dense projection's


@dataclass(frozen=True)
class Footprint:
    """How one worker runs one micro-batch."""

    tokens: int
    seq_length: int
    tensor: int  # ranks
    bytes: int  # of an activation's element
    on_cpus: bool
    context: int = 1  # ranks, of which this is the last; `tokens` are its own
    accumulates: bool = True  # a projection adds its weight's gradient to `main_grad` itself

    @property
    def piece(self) -> int:
        return self.seq_length // self.context

    @property
    def widens(self) -> bool:
        """A CPU multiplies half precision as fp32, so each product keeps wide copies of its operands."""
        return self.on_cpus and self.bytes < FP32

    @property
    def operand_bytes(self) -> int:
        return FP32 if self.widens else self.bytes

    def inputs(self, width: float, readers: int, weights: float) -> float:
        """Give the bytes that the projections of one tensor keep for the backward pass."""
        if not self.accumulates:
            return self.unfused_inputs(width, readers, weights)
        # The input is kept once, as it is. Only a pair of projections keeps no widened weights.
        return self.tokens * width * self.bytes + (weights * FP32 if self.widens and readers != 2 else 0)

    def unfused_inputs(self, width: float, readers: int, weights: float) -> float:
        """Give the same for matmuls that autograd differentiates."""
        return (self.tokens * width * readers + weights) * FP32 if self.widens else self.tokens * width * self.bytes


class BlockKind(ABC):
    """One kind of time-mixing block, in one model. Problems have their whole key, unless a method says otherwise."""

    module: ClassVar[str]  # a `tiercel.model.blocks.base.Block`, by name because it needs torch
    is_recurrent: ClassVar[bool] = False  # to `activations_checkpoint_recurrent`
    attends: ClassVar[bool] = False  # with `num_attention_heads` heads, which FP8 attention can take over
    divides_time: ClassVar[bool] = False  # among context ranks
    # Replacements that turn its parameters' names into those of transformers' RecurrentGemma.
    exported_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, name: str, model: "ModelSpec") -> None:
        self.name, self.model = name, model

    def check(self) -> Iterable[Problem]:
        """Of the `model` section, and with keys inside it."""
        if self.model.block_options.get(self.name):
            yield problem(f"block_options.{self.name}", "this block has no options; its keys are those of `model`")

    def check_installed(self, *, by_trial: bool) -> Iterable[Problem]:
        """What takes a look at this machine."""
        return ()

    def warnings(self) -> Iterable[str]:
        """For the plan."""
        return ()

    def check_tensor_ranks(self, ranks: int) -> Iterable[Problem]:
        return ()

    def shape(self) -> dict[str, Any]:
        """What decides its tensors' shapes besides the model's sizes, under the key that sets it."""
        return {}

    def fp8_sides(self, ranks: int) -> Iterable[tuple[str, int]]:
        """Of its FP8 matrices on one of so many tensor ranks, other than the hidden size."""
        return ()

    def hides_keys(self, seq_length: int) -> bool:
        """From a query, in a sample that is one document."""
        return False

    @abstractmethod
    def weights(self) -> BlockWeights: ...

    @abstractmethod
    def multiplications(self, seq_length: int) -> float:
        """In the forward pass's matrix products, for each token."""

    @abstractmethod
    def activations(self, worker: Footprint) -> float:
        """The bytes that one layer keeps for the backward pass."""

    def shared_activations(self, worker: Footprint) -> float:
        """The bytes that all its layers keep together."""
        return 0

    def export_obstacles(self) -> Iterable[str]:
        """What transformers' RecurrentGemma cannot express."""
        yield f"{self.name} blocks"

    def exported_mixer(self) -> dict[str, Any] | None:
        """Its entry in `mixers`, for the modelling file of exports. None: that file lacks it."""
        return None

    def exported_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


def check_divisor(ranks: int, key: str, size: int) -> Iterable[Problem]:
    if size % ranks:
        yield problem("parallel.tensor", f"{ranks} does not divide {key} {size}; use a divisor")
