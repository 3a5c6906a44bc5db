"""Optimizers that need whole tensors. Each tensor has one owner, which gathers its gradient, keeps its state, and
sends the new weights back. Each also has a torch optimizer to itself, so no update depends on which tensors happen
to share a rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tiercel.distributed.placement import Shard
from tiercel.kinds.hosting import seeded
from tiercel.optimizers.owned import Owned
from tiercel.optimizers.ownership import Assignment, HeldBox, Holding, Leg, Unit, assign
from tiercel.optimizers.pieces import OptimizerShard, Setting
from tiercel.spec.optimizer import OptimizerSpec

_Parcels = list[tuple[int, Tensor]]  # each with the rank at its other end


class _Round(NamedTuple):
    """This rank's part in one exchange each way."""

    owned: list[Assignment]
    held: list[tuple[int, Leg]]  # each with its unit's owner
    travels: bool  # on any rank


def _units(piece: OptimizerShard, *, by_matrix: bool) -> Iterator[Unit]:
    name, whole, decays = piece.placement.name, piece.placement.whole_shape, piece.traits.decays
    parts = whole[0] if by_matrix and piece.traits.is_expert else 1
    shape = (whole[0] // parts, *whole[1:])
    cost = math.prod(shape) * (min(shape[-2:]) if by_matrix else 1)
    return (Unit(name, whole, (part, *(0 for _ in shape[1:])), shape, decays, cost) for part in range(parts))


def _exchange(sent: _Parcels, received: _Parcels, device: torch.device) -> None:
    """Two ranks list what passes between them in the same order."""
    sizes = [[0] * dist.get_world_size() for _ in range(2)]
    for counts, parcels in zip(sizes, (received, sent), strict=True):
        parcels.sort(key=lambda parcel: parcel[0])
        for rank, tensor in parcels:
            counts[rank] += tensor.numel()
    outgoing = torch.cat([torch.empty(0, device=device), *(tensor.flatten() for _, tensor in sent)])
    dist.all_to_all_single(incoming := torch.empty(sum(sizes[0]), device=device), outgoing, sizes[0], sizes[1])
    for (_, tensor), values in zip(received, incoming.split([tensor.numel() for _, tensor in received]), strict=True):
        tensor.copy_(values.view(tensor.shape))


class WholeTensors:
    """With `by_matrix` each expert is a tensor of its own, and work is shared out as for matrix products."""

    def __init__(
        self,
        spec: OptimizerSpec,
        pieces: list[OptimizerShard],
        setting: Setting,
        build: Callable[[Tensor], torch.optim.Optimizer],
        *,
        by_matrix: bool = False,
        blamed: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._pieces, self._setting, self._blamed, self._rank = pieces, setting, blamed, dist.get_rank()
        self._masters = self._boxes(piece.master for piece in pieces)
        units = {unit for piece in pieces for unit in _units(piece, by_matrix=by_matrix)}
        self._rounds = self._plan(units)
        self._owned: dict[Unit, Owned] = {}
        for round_ in self._rounds:
            for unit, weight in self._gather(round_, self._masters).items():
                with self._calling(unit):
                    self._owned[unit] = Owned(unit, weight, build)
        group = {"params": [piece.master for piece in pieces], "lr": spec.lr, "weight_decay": spec.weight_decay}
        self.param_groups: list[dict[str, Any]] = [group]

    def _boxes(self, tensors: Iterable[Any]) -> list[Shard]:
        """Of a tensor for each piece. A box has its parameter's name."""
        pairs = zip(self._pieces, tensors, strict=True)
        return [box._replace(name=piece.placement.name) for piece, each in pairs for box in piece.shards("", each)]

    def _plan(self, units: set[Unit]) -> list[_Round]:
        boxes = [HeldBox(box.name, box.offset, tuple(box.data.shape), box.is_copy) for box in self._masters]
        holdings: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(holdings, Holding(self._setting.groups.pipeline.rank(), boxes, units))
        by_round: dict[int, list[Assignment]] = defaultdict(list)
        for each in assign(holdings):
            by_round[each.round].append(each)
        return [
            _Round(
                [each for each in assignments if each.owner == self._rank],
                [
                    (a.owner, leg)
                    for a in assignments
                    if not a.is_in_place
                    for leg in a.legs
                    if leg.holder == self._rank
                ],
                not all(each.is_in_place for each in assignments),
            )
            for _, assignments in sorted(by_round.items())
        ]

    @contextmanager
    def _calling(self, unit: Unit, *moment: int) -> Iterator[None]:
        with self._blamed(), seeded(self._setting.device, self._setting.seed, unit.name, unit.offset, *moment):
            yield

    def _gather(self, round_: _Round, boxes: list[Shard]) -> dict[Unit, Tensor]:
        device, wholes, received = self._setting.device, {}, []
        for unit, _, _, legs, is_in_place in round_.owned:
            if is_in_place:
                wholes[unit] = boxes[legs[0].box].data[legs[0].in_box]
            else:
                wholes[unit] = torch.empty(unit.shape, device=device)
                received += [(leg.holder, wholes[unit][leg.in_unit]) for leg in legs if not leg.is_copy]
        if round_.travels:
            sent = [(owner, boxes[leg.box].data[leg.in_box]) for owner, leg in round_.held if not leg.is_copy]
            _exchange(sent, received, device)
        return wholes

    def _scatter(self, round_: _Round) -> None:
        """Into every master, also the copies."""
        if round_.travels:
            apart = [
                (self._owned[each.unit].weight.detach(), each.legs) for each in round_.owned if not each.is_in_place
            ]
            sent = [(leg.holder, weight[leg.in_unit]) for weight, legs in apart for leg in legs]
            received = [(owner, self._masters[leg.box].data[leg.in_box]) for owner, leg in round_.held]
            _exchange(sent, received, self._setting.device)

    @property
    def state(self) -> dict[Tensor, dict[str, Any]]:
        return {owned.weight: owned.optimizer.state[owned.weight] for owned in self._owned.values()}

    def step(self, updates: int) -> None:
        gradients, group = self._boxes(piece.master.grad for piece in self._pieces), self.param_groups[0]
        for round_ in self._rounds:
            for unit, gradient in self._gather(round_, gradients).items():
                with self._calling(unit, updates):
                    self._owned[unit].step(gradient, group["lr"], group["weight_decay"])
            self._scatter(round_)

    def describe(self) -> dict[str, Any]:
        """The experts of one tensor share an outline."""
        with self._blamed():
            own = {unit.name: owned.save()[0] for unit, owned in self._owned.items()}
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, own)
        return {"outlines": {name: outline for outlines in everyones for name, outline in outlines.items()}}

    def shards(self) -> list[Shard]:
        return [shard for owned in self._owned.values() for shard in owned.save()[1]]

    def begin_loading(self, stored: dict[str, Any]) -> list[Shard]:
        outlines = stored["outlines"]
        return [shard for unit, owned in self._owned.items() for shard in owned.begin_loading(outlines[unit.name])]

    def finish_loading(self) -> None:
        for round_ in self._rounds:
            for unit, weight in self._gather(round_, self._masters).items():
                self._owned[unit].weight.detach().copy_(weight)
                with self._calling(unit):
                    self._owned[unit].finish_loading()
