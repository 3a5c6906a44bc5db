"""Held-out documents that a training source has too. A few are left out of the held-out set, and many are refused."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercel.data.cache import Progress
from tiercel.data.document_hashes import DocumentHashes, Hashes
from tiercel.data.readers import read_chunks
from tiercel.data.records import RECORD_TYPE
from tiercel.data.token_files import type_for
from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import InputError
from tiercel.resolving.formats import file_format
from tiercel.resolving.sources import source_files
from tiercel.runs.manifest import PreparedData, PreparedSource
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import SourceKey, listed_sources

_FEW_DOCUMENTS, _FEW_SHARE = 3, 0.2  # duplicates are taken for chance up to the larger of these
_SHORTEST_LINE, _FEWEST_LINES, _MOST_LINES = 30, 10, 100_000  # characters; and lines of a validation text


class TrainingSource(NamedTuple):
    key: SourceKey
    prepared: PreparedSource


def training_sources(spec: JobSpec, data: PreparedData) -> list[TrainingSource]:
    """List the open training sources of all phases. Sources with the same tokens are listed once."""
    pairs = zip(listed_sources(spec, "sources"), data["sources"], strict=False)
    return list({each.content: TrainingSource(listed.key, each) for listed, each in pairs if each.opened}.values())


def hashes_of(spec: JobSpec, path: str, source: PreparedSource, progress: Progress) -> DocumentHashes:
    dtype: np.dtype[Any] = RECORD_TYPE if source.packings else type_for(spec.model.vocabulary)
    return DocumentHashes.of(path, source.opened, dtype, progress)


def count_in_training(
    spec: JobSpec, hashes: Hashes, sources: Sequence[TrainingSource], progress: Progress
) -> NDArray[np.int64]:
    """Count each document's occurrences: [sources, documents]. The memory grows only with `hashes`."""
    distinct, places = np.unique(hashes, return_inverse=True)
    counts = [hashes_of(spec, key[0], source, progress).occurrences(distinct)[places] for key, source in sources]
    return np.array(counts, np.int64).reshape(len(sources), len(hashes))


def are_too_many(duplicates: int, documents: int) -> bool:
    return duplicates == documents > 0 or duplicates > max(_FEW_DOCUMENTS, _FEW_SHARE * documents)


def _long_lines(source: SourceKey) -> Iterator[str]:
    """Yield the lines of a source's plain text files, apart from those so short that any two texts share them."""
    path, reading = source
    with suppress(InputError):  # the text may be gone, and its tokens still there
        for file in source_files(path, reading):
            if file_format(file.place, reading) != "text":
                return
            unfinished = ""
            for chunk in read_chunks(file, reading, Tokenizer(), lambda _: None):
                *lines, unfinished = (unfinished + chunk.texts[0] + ("" if chunk.is_open else "\n")).split("\n")
                unfinished = unfinished[-(2**16) :]
                yield from (line for line in lines if len(line) >= _SHORTEST_LINE)


def shared_lines(validated: SourceKey, sources: Sequence[TrainingSource]) -> str | None:
    """Say so if most lines of a validation text are in a training text. Each is one document, so hashes cannot tell."""
    lines = set(islice(_long_lines(validated), _MOST_LINES))
    for source in sources if len(lines) >= _FEWEST_LINES else ():
        shared = len(lines.intersection(_long_lines(source.key)))
        if 2 * shared > len(lines):
            return (
                f"{shared:,} of {len(lines):,} lines of {validated[0]} are also in the training source {source.key[0]}"
            )
    return None
