"""Where each source stands as each phase begins. Like `order`, this is a stored format."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from tiercel.data.order import Blend
from tiercel.data.split import Split
from tiercel.runs.manifest import Packing
from tiercel.spec.data import Skips
from tiercel.spec.phase_schedule import Phase


class Sized(NamedTuple):
    content: Hashable  # equal for the same tokens
    tokens: int
    packed: tuple[int, int] | None = None  # of records: their samples to train on, and those held out
    documents: int = 1  # they decide only where the held-out blocks lie, and not how many samples there are

    @classmethod
    def of(cls, content: Hashable, tokens: int, packing: Packing | None, documents: int = 1) -> "Sized":
        return cls(content, tokens, packing and (packing.samples, packing.held_out), documents)


class SourceCursor(NamedTuple):
    """A source cut into samples of one length, and its way through them."""

    key: int  # of its shuffle
    size: int  # samples to train on
    split: Split  # of text in tokens, and of records in packed samples
    drawn: int = 0  # before its mix began


class Mix(NamedTuple):
    """Phases that leave the sources, their weights and the length alone share one."""

    lanes: list[SourceCursor]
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


def _split_text(source: Sized, length: int, fraction: float, first: Split | None, *, spread: bool) -> Split:
    """`first` is the split that an earlier phase has made, perhaps at another length."""
    total = max(0, source.tokens - 1) // length
    if first is None or not fraction:
        return Split.of(total, fraction, length, documents=source.documents if spread else 1)
    if spread:
        return first
    border = first.size(held_out=False)
    first_held_out = max(0, min(-(-border // length), total - 1))
    trained = min(border // length, first_held_out)
    return Split(trained, total - first_held_out, length, gap=first_held_out - trained)


def mixes(phases: Sequence[Phase], sizes: Callable[[Phase], Sequence[Sized]], held_out: float) -> list[Mix]:
    """One for each phase. A phase's follows from it and from those before it alone."""
    lanes: dict[Hashable, SourceCursor] = {}
    first_splits: dict[Hashable, Split] = {}
    found: list[Mix] = []
    names: list[Hashable] = []
    for phase in phases:
        length, data, first = phase.spec.batch.seq_length, phase.spec.data, positions_of(phase).start
        for index, name in enumerate(names):
            lanes[name] = lanes[name]._replace(drawn=found[-1].drawn_from(index, first))
        earlier, names, copies = names, [], Counter[Hashable]()
        for source in sizes(phase):
            content, packed = source.content, source.packed
            names.append(name := (content, copies[content], length, data.shuffle))
            copies[content] += 1
            if name not in lanes and packed:
                lanes[name] = SourceCursor(len(lanes), packed[0], Split(*packed))
            elif name not in lanes:
                split = _split_text(source, length, held_out, first_splits.get(content), spread=data.spreads_held_out)
                lanes[name] = SourceCursor(len(lanes), split.size(held_out=False) // length, split)
                first_splits.setdefault(content, split)
        own = [lanes[name] for name in names]
        weights = [source.weight or max(1, lane.size) for source, lane in zip(data.sources, own, strict=True)]
        total = sum(exact := [Fraction(str(weight)) for weight in weights])
        shares = [weight / total for weight in exact]
        goes_on = names == earlier and shares == found[-1].shares
        found.append(found[-1] if goes_on else Mix(own, shares, Blend(weights), first, phase.first_step))
    return found
