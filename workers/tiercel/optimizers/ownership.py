"""Which rank updates each whole tensor, and which boxes travel for that. Every rank works out the same answer."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tiercel.distributed.placement import Shape, Slices, overlap

_ELEMENTS_PER_ROUND = 2**26  # that an owner gathers at a time, unless one tensor is larger


class HeldBox(NamedTuple):
    name: str
    offset: Shape
    shape: Shape
    is_copy: bool


class Unit(NamedTuple):
    """A whole tensor, or one expert's matrix in it."""

    name: str
    whole_shape: Shape
    offset: Shape
    shape: Shape
    decays: bool
    cost: int  # of updating it, in any unit


class Holding(NamedTuple):
    """What one rank tells the others."""

    stage: int
    boxes: list[HeldBox]
    units: set[Unit]  # of the tensors that its boxes belong to


class Leg(NamedTuple):
    """Where a unit and one rank's box meet."""

    holder: int
    box: int  # among the holder's
    in_box: Slices
    in_unit: Slices
    is_copy: bool

    @property
    def elements(self) -> int:
        return math.prod(span.stop - span.start for span in self.in_box)


class Assignment(NamedTuple):
    unit: Unit
    owner: int
    round: int
    legs: list[Leg]
    is_in_place: bool  # nothing travels: the owner has the only master, all of it


def _legs(holdings: Sequence[Holding]) -> Iterator[tuple[Unit, list[Leg]]]:
    """The costliest unit first."""
    boxes = defaultdict(list)
    for rank, holding in enumerate(holdings):
        for index, box in enumerate(holding.boxes):
            boxes[box.name].append((rank, index, box))
    for unit in sorted(set().union(*(holding.units for holding in holdings)), key=lambda unit: (-unit.cost, unit)):
        meetings = ((at, overlap(at[2].offset, at[2].shape, unit.offset, unit.shape)) for at in boxes[unit.name])
        yield unit, [Leg(rank, index, *found, box.is_copy) for (rank, index, box), found in meetings if found]


def assign(holdings: Sequence[Holding]) -> list[Assignment]:
    """A unit stays in its pipeline stage. It goes to the rank that holds most of it, while that has less than an
    even share of the stage's work, and otherwise to the rank with the least."""
    units = [(unit, legs, [leg for leg in legs if not leg.is_copy]) for unit, legs in _legs(holdings)]
    ranks: dict[int, list[int]] = defaultdict(list)
    for rank, holding in enumerate(holdings):
        ranks[holding.stage].append(rank)
    even_share: dict[int, float] = defaultdict(float)
    for unit, _, spoken in units:
        stage = holdings[spoken[0].holder].stage
        even_share[stage] += unit.cost / len(ranks[stage])

    work, gathered, assignments = [0] * len(holdings), [0] * len(holdings), []
    for unit, legs, spoken in units:
        owner = max(spoken, key=lambda leg: leg.elements).holder
        if work[owner] + unit.cost > even_share[stage := holdings[owner].stage]:
            owner = min([owner, *ranks[stage]], key=work.__getitem__)
        is_in_place = [leg.holder for leg in legs] == [owner]
        assignments.append(Assignment(unit, owner, gathered[owner] // _ELEMENTS_PER_ROUND, legs, is_in_place))
        work[owner] += unit.cost
        gathered[owner] += math.prod(unit.shape)
    return assignments
