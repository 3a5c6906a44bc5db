"""What every kind of optimizer answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from tiercel.errors import Problem

if TYPE_CHECKING:
    from tiercel.spec.optimizer import OptimizerSpec


class StateSize(NamedTuple):
    elementwise: float = 0  # bytes that lie beside the master weights, and are sharded as they are
    owned: float = 0  # bytes of tensors that are updated whole, each by one rank
    owned_weights: float = 0  # how many those are


class OptimizerKind(ABC):
    # From the spec and a rank's pieces of the weights to its `tiercel.optimizers.pieces.Updater`s. It needs torch.
    updaters: ClassVar[str]

    def __init__(self, spec: "OptimizerSpec") -> None:
        self.spec = spec

    @abstractmethod
    def check(self) -> Iterable[Problem]:
        """Of the `optimizer` section, and with keys inside it."""

    def check_installed(self, *, by_trial: bool) -> Iterable[Problem]:
        """What takes a look at this machine."""
        return ()

    def warnings(self) -> Iterable[str]:
        """For the plan."""
        return ()

    @abstractmethod
    def state_size(self, weights: float, projections: float) -> StateSize:
        """For so many weights, of which so many are a dense projection's."""
