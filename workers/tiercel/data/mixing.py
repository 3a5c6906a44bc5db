"""Where each source stands as each phase begins. Like `order`, this is a stored format."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tiercel.data.order import Blend
from tiercel.runs.manifest import Packing
from tiercel.spec.course import Phase
from tiercel.spec.data import Skips


class Sized(NamedTuple):
    content: Hashable  # equal for the same tokens
    tokens: int
    packed: tuple[int, int] | None = None  # of records: their samples to train on, and those held out

    @classmethod
    def of(cls, content: Hashable, tokens: int, packing: Packing | None) -> "Sized":
        return cls(content, tokens, packing and (packing.samples, packing.held_out))


class Lane(NamedTuple):
    """A source cut into samples of one length, and its way through them."""

    key: int  # of its shuffle
    size: int  # samples to train on
    held_out: range
    drawn: int = 0  # before its mix began


class Mix(NamedTuple):
    """Phases that leave the sources, their weights and the length alone share one."""

    lanes: list[Lane]
    shares: list[Fraction]
    blend: Blend
    first_position: int
    first_step: int

    def locate(self, position: int) -> tuple[int, int]:
        """The source that fills a position, and how many samples it has given before."""
        source, drawn = self.blend.locate(position - self.first_position)
        return source, self.lanes[source].drawn + drawn

    def drawn_from(self, source: int, end: int) -> int:
        """In all positions before `end`, skipped ones included."""
        return self.lanes[source].drawn + self.blend.drawn_from(source, end - self.first_position)


def positions_of(phase: Phase) -> range:
    """In the unskipped order. What is skipped between two phases belongs to the later one."""
    skips = Skips(phase.spec.data.skip_samples)
    return range(*(skips.position(count - 1) + 1 if count else 0 for count in (phase.start.samples, phase.end.samples)))


def _divide(tokens: int, length: int, fraction: float, border: int | None) -> tuple[int, range]:
    """Into training and held-out samples. `border` is the token at which another length has divided the source."""
    total = max(0, tokens - 1) // length
    if border is None or not fraction:
        trained = total - math.ceil(total * Fraction(str(fraction)))
        return trained, range(trained, total)
    first_held_out = max(0, min(-(-border // length), total - 1))
    return min(border // length, first_held_out), range(first_held_out, total)


def mixes(phases: Sequence[Phase], sizes: Callable[[Phase], Sequence[Sized]], held_out: float) -> list[Mix]:
    """One for each phase. A phase's follows from it and from those before it alone."""
    lanes: dict[Hashable, Lane] = {}
    borders: dict[Hashable, int] = {}
    found: list[Mix] = []
    names: list[Hashable] = []
    for phase in phases:
        length, data, first = phase.spec.batch.seq_length, phase.spec.data, positions_of(phase).start
        for index, name in enumerate(names):
            lanes[name] = lanes[name]._replace(drawn=found[-1].drawn_from(index, first))
        earlier, names, copies = names, [], Counter[Hashable]()
        for content, tokens, packed in sizes(phase):
            names.append(name := (content, copies[content], length, data.shuffle))
            copies[content] += 1
            if name not in lanes and packed:
                lanes[name] = Lane(len(lanes), packed[0], range(packed[0], sum(packed)))
            elif name not in lanes:
                lanes[name] = Lane(len(lanes), *_divide(tokens, length, held_out, borders.get(content)))
                borders.setdefault(content, lanes[name].size * length)
        own = [lanes[name] for name in names]
        weights = [source.weight or max(1, lane.size) for source, lane in zip(data.sources, own, strict=True)]
        total = sum(exact := [Fraction(str(weight)) for weight in weights])
        shares = [weight / total for weight in exact]
        goes_on = names == earlier and shares == found[-1].shares
        found.append(found[-1] if goes_on else Mix(own, shares, Blend(weights), first, phase.first_step))
    return found
