"""The samples of any step, as text, with where they came from."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercel.data.corpus import Corpus
from tiercel.data.records import unmarked
from tiercel.data.sample_hash import data_hash, hash_samples
from tiercel.data.streams import PackedStream, Stream
from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import InputError
from tiercel.migrations import token_cache_1
from tiercel.resolving.sources import source_files
from tiercel.runs.manifest import PreparedData, PreparedSource
from tiercel.spec.data import Reading
from tiercel.spec.job import JobSpec
from tiercel.storage import locate
from tiercel.storage.parallel import in_order


@dataclass(frozen=True)
class Part:
    """Consecutive tokens of a sample of records."""

    tokens: int
    text: str
    counts: bool  # in the loss


@dataclass(frozen=True)
class ShownSample:
    position: int  # in the unskipped stream, as `skip_samples` counts
    source: str
    epoch: int  # of the source, from 0
    sample: int  # in the source's own order
    document: int  # where it begins; a source's documents count from 0, without the empty ones
    last_document: int
    file: str | None  # that holds `document`
    text: str | None  # None without a tokenizer
    tokens: list[int]
    records: list[int] | None = None  # their numbers, which count as documents do
    parts: list[Part] | None = None  # the tokens after the last are padding


@dataclass(frozen=True)
class ShownStep:
    step: int
    data_hash: str
    samples: list[ShownSample]


class _FileNames:
    def __init__(self, path: str, reading: Reading, prepared: PreparedSource, stream: Stream) -> None:
        self._files = [file.bin for file in stream.files]
        self._before = [0, *accumulate(file.documents for file in stream.files)]
        if prepared.cached:
            counts = prepared.documents or token_cache_1.read_entry(locate(prepared.indexes[0])).documents
            self._files = []
            self._before = [0, *accumulate(counts)]
            with suppress(InputError):  # the text may be gone, and its tokens still there
                self._files = files if len(files := source_files(path, reading)) == len(counts) else []

    def holding(self, document: int) -> str | None:
        return str(self._files[bisect_right(self._before, document) - 1].place) if self._files else None


def _parts(marked: NDArray[Any], tokenizer: Tokenizer) -> list[Part]:
    runs = ((counts, unmarked(np.array(list(run)))) for counts, run in groupby(marked.tolist(), lambda t: t >= 0))
    return [Part(len(tokens), tokenizer.decode(tokens.tolist()), counts) for counts, tokens in runs]


def show_step(spec: JobSpec, data: PreparedData, tokenizer: Tokenizer | None, step: int) -> ShownStep:
    """Past or future: the order follows from the spec."""
    if not 1 <= step <= spec.total_steps:
        raise InputError(f"there is no step {step}; this job has steps 1 to {spec.total_steps}")
    corpus, positions = Corpus(spec, data, step), spec.phase_schedule.samples_of(step)
    train, spec = corpus.train, corpus.phase.spec
    length = spec.batch.seq_length
    names: dict[int, _FileNames] = {}

    def show(consumed: int) -> ShownSample:
        source, epoch, index = train.origin(consumed)
        path, part = spec.data.sources[source].path, train.parts[source]
        stream = part.stream
        if source not in names:
            reading = spec.data.reading(spec.data.sources[source])
            names[source] = _FileNames(path, reading, corpus.sources[source], stream)
        if isinstance(stream, PackedStream):
            numbers, _, marked = stream.records(part.source_index(index))
            tokens, documents = unmarked(marked).tolist(), numbers.tolist()
            of_records: dict[str, Any] = {"records": documents, "parts": _parts(marked, tokenizer or Tokenizer())}
        else:
            sample, ranges, of_records = train[consumed], part.ranges(index), {}
            tokens = [*sample["input_ids"].tolist(), int(sample["labels"][-1])]
            documents = [number for each in ranges for number, _ in stream.documents(each.start, each.stop + 1)]
        place = (epoch, part.source_index(index), documents[0], documents[-1], names[source].holding(documents[0]))
        text, padding = tokenizer.decode(tokens) if tokenizer else None, [0] * (length + 1 - len(tokens))
        return ShownSample(train.skips.position(consumed), path, *place, text, tokens + padding, **of_records)

    samples = [show(positions[0]), *in_order(show, positions[1:], 32 if train.is_remote else 1)]
    return ShownStep(step, data_hash([hash_samples(np.array([sample.tokens for sample in samples]))]), samples)
