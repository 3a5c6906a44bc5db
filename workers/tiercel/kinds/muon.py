"""Describes the `muon` optimizer."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field

from tiercel.errors import Problem, SpecError
from tiercel.kinds.adamw import AdamW
from tiercel.kinds.block import FP32
from tiercel.kinds.optimizer import StateSize
from tiercel.spec.section import Count, Number, Section


class MuonOptions(Section):
    """Muon's `optimizer.options`: its momentum, and the number of Newton-Schulz steps."""

    momentum: Annotated[Number, Field(lt=1)] = 0.95
    steps: Annotated[Count, Field(lt=100)] = 5


class Muon(AdamW):
    """Muon: orthogonalised momentum for the projections, and AdamW for the other weights."""

    updaters = "tiercel.optimizers.muon:updaters"

    def check(self) -> Iterable[Problem]:
        try:
            MuonOptions.parse(self.spec.options, "options")
        except SpecError as error:
            yield from error.problems

    def state_size(self, weights: float, projections: float) -> StateSize:
        rest = super().state_size(weights - projections, 0)
        return rest._replace(owned=FP32 * projections, owned_weights=projections)
