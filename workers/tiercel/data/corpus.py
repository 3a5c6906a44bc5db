"""A job's training and validation samples, in the order that the job sees them."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import NamedTuple

from tiercel.data.order import Blend, shuffled
from tiercel.data.streams import Sample, TokenStream
from tiercel.data.token_files import TokenFile
from tiercel.runs.manifest import PreparedData, PreparedSource
from tiercel.spec.data import Skips
from tiercel.spec.errors import InputError, Problem, SpecError, problem
from tiercel.spec.job import JobSpec
from tiercel.stores import locate


class Span(NamedTuple):
    """Consecutive samples of one source."""

    stream: TokenStream
    first: int
    size: int


class Origin(NamedTuple):
    source: int
    epoch: int
    sample: int  # in the source's own order


@cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(64, "samples")


@dataclass(frozen=True)
class Samples:
    """A map-style dataset whose item n is the n-th sample to be consumed."""

    spans: Sequence[Span]
    blend: Blend
    skips: Skips
    length: int
    spec: JobSpec
    shuffle: bool

    def __len__(self) -> int:
        return self.length

    def origin(self, consumed: int) -> Origin:
        source, drawn = self.blend.locate(self.skips.position(consumed))
        _, first, size = self.spans[source]
        index = shuffled(drawn, size, self.spec.seed, source) if self.shuffle else drawn % size
        return Origin(source, drawn // size, first + index)

    def __getitem__(self, consumed: int) -> Sample:
        if not 0 <= consumed < self.length:
            raise IndexError(consumed)
        source, _, index = self.origin(consumed)
        length, resets = self.spec.batch.seq_length, self.spec.data.reset_at_documents
        return self.spans[source].stream.sample(index, length, reset_at_documents=resets)

    @cached_property
    def is_remote(self) -> bool:
        return any(file.bin.place.is_remote for span in self.spans for file in span.stream.files)

    def take(self, positions: Sequence[int]) -> list[Sample]:
        return list((_readers().map if self.is_remote else map)(self.__getitem__, positions))

    def drawn_from(self, source: int) -> int:
        """How far into the source's epochs the last sample is, skipped ones included."""
        return self.blend.drawn_from(source, self.skips.position(self.length - 1) + 1)


def held_out_samples(total: int, spec: JobSpec) -> int:
    return math.ceil(total * Fraction(str(spec.data.held_out_fraction)))


class Corpus:
    """Raises SpecError if the sources cannot feed the job."""

    def __init__(self, spec: JobSpec, data: PreparedData) -> None:
        self._spec = spec
        self._streams = {key: list(map(self._open, sources)) for key, sources in data.items()}
        if problems := list(self._sources_too_short()):
            raise SpecError(problems)
        trained, held_out = zip(*map(self._split, self._streams["sources"]), strict=True)
        if self._streams["validation"]:
            length = spec.batch.seq_length
            held_out = tuple(Span(s, 0, s.count_samples(length)) for s in self._streams["validation"])

        weights = [source.weight or span.size for source, span in zip(spec.data.sources, trained, strict=True)]
        skips = Skips(spec.data.skip_samples)
        self.train = Samples(trained, Blend(weights), skips, spec.total_samples, spec, spec.data.shuffle)
        sizes = [span.size for span in held_out]
        limit = min(sum(sizes), spec.train.val_samples or sum(sizes))
        self.validation = Samples(held_out, Blend(sizes), Skips(()), limit, spec, shuffle=False)
        if spec.batch.dataloader_type == "single" and (problems := list(self._sources_that_wrap())):
            raise SpecError(problems)

    def _open(self, source: PreparedSource) -> TokenStream:
        indexes = list(map(locate, source.indexes))
        stream = TokenStream(
            source.opened or list(indexes[0].each(TokenFile.open, indexes)), self._spec.model.vocabulary
        )
        if stream.size != source.tokens:
            raise InputError(f"{source.indexes[0]} has changed since the run began; restore it")
        return stream

    def _sources_too_short(self) -> Iterator[Problem]:
        length = self._spec.batch.seq_length
        for key, streams in self._streams.items():
            for index, stream in enumerate(streams):
                if not (self._split(stream)[0].size if key == "sources" else stream.count_samples(length)):
                    after = " after validation takes its share" if stream.count_samples(length) else ""
                    yield Problem(
                        ("data", key, index),
                        f"{getattr(self._spec.data, key)[index].path} has {stream.size} tokens, which leave no "
                        f"sample of {length} + 1{after}; add text, or lower batch.seq_length",
                    )

    def _split(self, stream: TokenStream) -> tuple[Span, Span]:
        total = stream.count_samples(self._spec.batch.seq_length)
        held_out = held_out_samples(total, self._spec)
        return Span(stream, 0, total - held_out), Span(stream, total - held_out, held_out)

    def _sources_that_wrap(self) -> Iterator[Problem]:
        for index, span in enumerate(self.train.spans):
            if (needed := self.train.drawn_from(index)) > span.size:
                yield problem(
                    "batch.dataloader_type",
                    f"single allows one pass, but the job takes {needed} samples from "
                    f"{self._spec.data.sources[index].path}, which has {span.size}; use cyclic, or train less",
                )
