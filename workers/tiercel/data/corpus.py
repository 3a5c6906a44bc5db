"""A job's training and validation samples, in the order that the job sees them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from tiercel.data.order import Blend, shuffled
from tiercel.data.tokens import Sample, TokenStream
from tiercel.spec.errors import InputError, Problem, SpecError, problem
from tiercel.spec.job import JobSpec


class Span(NamedTuple):
    """Consecutive samples of one source."""

    stream: TokenStream
    first: int
    size: int


@dataclass(frozen=True)
class Samples:
    """A map-style dataset whose item n is the n-th sample to be consumed."""

    spans: Sequence[Span]
    blend: Blend
    length: int
    spec: JobSpec
    shuffle: bool

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: int) -> Sample:
        if not 0 <= position < self.length:
            raise IndexError(position)
        source, drawn = self.blend.locate(position)
        stream, first, size = self.spans[source]
        index = shuffled(drawn, size, self.spec.seed, source) if self.shuffle else drawn % size
        return stream.sample(
            first + index, self.spec.batch.seq_length, reset_at_documents=self.spec.data.reset_at_documents
        )


class Corpus:
    """Reads a spec's sources, and raises SpecError if they cannot feed the job."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._streams: dict[str, list[TokenStream]] = {"sources": [], "validation": []}
        if problems := list(self._read()):
            raise SpecError(problems)
        trained, held_out = zip(*map(self._split, self._streams["sources"]), strict=True)
        if spec.data.validation:
            length = spec.batch.seq_length
            held_out = tuple(Span(s, 0, s.count_samples(length)) for s in self._streams["validation"])

        weights = [source.weight or span.size for source, span in zip(spec.data.sources, trained, strict=True)]
        self.train = Samples(trained, Blend(weights), spec.total_samples, spec, spec.data.shuffle)
        sizes = [span.size for span in held_out]
        limit = min(sum(sizes), spec.train.val_samples or sum(sizes))
        self.validation = Samples(held_out, Blend(sizes), limit, spec, shuffle=False)
        if spec.batch.dataloader_type == "single" and (problems := list(self._sources_that_wrap())):
            raise SpecError(problems)

    def fingerprints(self) -> dict[str, list[str]]:
        return {key: [stream.fingerprint() for stream in streams] for key, streams in self._streams.items()}

    def _read(self) -> Iterator[Problem]:
        data, length = self._spec.data, self._spec.batch.seq_length
        for key, streams in self._streams.items():
            for index, source in enumerate(getattr(data, key) or ()):
                try:
                    stream = TokenStream.from_text(source.path, data.end_of_document)
                except InputError as error:
                    yield Problem(("data", key, index), str(error))
                    continue
                streams.append(stream)
                if not (self._split(stream)[0].size if key == "sources" else stream.count_samples(length)):
                    after = " after validation takes its share" if stream.count_samples(length) else ""
                    yield Problem(
                        ("data", key, index),
                        f"{source.path} has {len(stream.tokens)} tokens, which leave no sample of "
                        f"{length} + 1{after}; add text, or lower batch.seq_length",
                    )

    def _split(self, stream: TokenStream) -> tuple[Span, Span]:
        total = stream.count_samples(self._spec.batch.seq_length)
        held_out = math.ceil(total * Fraction(str(self._spec.data.held_out_fraction)))
        return Span(stream, 0, total - held_out), Span(stream, total - held_out, held_out)

    def _sources_that_wrap(self) -> Iterator[Problem]:
        for index, span in enumerate(self.train.spans):
            if (needed := self.train.blend.drawn_from(index, len(self.train))) > span.size:
                yield problem(
                    "batch.dataloader_type",
                    f"single allows one pass, but the job takes {needed} samples from "
                    f"{self._spec.data.sources[index].path}, which has {span.size}; use cyclic, or train less",
                )
