"""How many tokens a source has: known from its token files, or estimated from a little of its text."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercel.data.cache import count_cached
from tiercel.data.encoding import Encoding, Framer
from tiercel.data.mixing import Sized
from tiercel.data.packing import HoldOut, RecordPacker, find_packing
from tiercel.data.preparation import (
    find_tokenizer,
    packed_lengths,
    require_models_tokenizer,
    source_warnings,
    with_tokenizer,
)
from tiercel.data.readers import read_chunks
from tiercel.data.settings import Settings, encoding_of, with_templates
from tiercel.data.token_files import TokenFile
from tiercel.data.tokenizer import Tokenizer
from tiercel.errors import InputError, Problem, SpecError
from tiercel.resolving.sources import Lister, Listing, Missing, is_tokenized, list_source
from tiercel.runs.manifest import Manifest, Packing, by_source
from tiercel.spec.job import JobSpec
from tiercel.spec.listed import Listed, SourceKey, listed_sources
from tiercel.storage import File

_SAMPLED_FILES, _SAMPLED_BYTES = 8, 2**18  # for all sources together


class SourceSize(NamedTuple):
    content: object  # as `Sized` has it
    tokens: int
    packings: dict[int, Packing] | None = None
    is_estimate: bool = False
    left_out: dict[str, str] | None = None
    is_missing: bool = False

    def at(self, seq_length: int) -> Sized:
        return Sized.of(self.content, self.tokens, self.packings[seq_length] if self.packings else None)


class PlanData(NamedTuple):
    """All that a plan takes from the tokenizer and the sources."""

    tokenizer: Tokenizer | None
    sizes: dict[SourceKey, SourceSize]
    notes: list[str]  # of files that are left out


def look_up_data(
    spec: JobSpec, known: Manifest | None = None, tokenizer: Tokenizer | None = None, step: int = 0
) -> PlanData:
    """Find or estimate the sources' sizes. A begun run's are taken from its manifest, beside its tokenizer."""
    if not known:
        require_models_tokenizer(spec)
        tokenizer = find_tokenizer(spec) or (None if spec.model.vocab_size or spec.model.preset else Tokenizer())
        spec = with_tokenizer(spec, tokenizer)
    prepared = by_source(known.spec, known.data, "sources") if known else {}
    sizes = {key: SourceSize(source.content, source.tokens, source.packings) for key, source in prepared.items()}

    def is_known(source: Listed) -> bool:
        size = sizes.get(source.key)
        return size is not None and (not size.packings or set(packed_lengths(spec, source)[0]) <= size.packings.keys())

    new, lister = [each for each in listed_sources(spec, "sources") if not is_known(each)], cache(list_source)
    found = _source_sizes(spec, new, tokenizer, known and with_templates(spec, known.settings), lister)
    sizes |= {each.key: size for each, size in zip(new, found, strict=True)}
    return PlanData(tokenizer, sizes, source_warnings(spec, step, lister))


def _source_sizes(
    spec: JobSpec,
    sources: Sequence[Listed],
    tokenizer: Tokenizer | None,
    settings: Settings | None,
    lister: Lister,
) -> list[SourceSize]:
    sizes, problems = [], []
    for source in sources:
        try:
            sizes.append(_source_size(spec, source, lister(*source.key), len(sources), tokenizer, settings))
        except Missing:  # taken to be large enough
            sizes.append(
                SourceSize(source.key, 2 * spec.phase_schedule.end.tokens + 1, is_estimate=True, is_missing=True)
            )
        except InputError as error:
            problems.append(Problem(source.path, str(error)))
    if problems:
        raise SpecError(problems)
    return sizes


def _source_size(
    spec: JobSpec, source: Listed, listing: Listing, among: int, tokenizer: Tokenizer | None, settings: Settings | None
) -> SourceSize:
    files, left_out = listing
    sized = partial(SourceSize, source.key, left_out={str(file): what for file, what in left_out.items()})
    if is_tokenized(files):
        return sized(sum(files[0].place.each(lambda file: TokenFile.open(file.place).size, files)))
    encoding = encoding_of(spec, source.key[1], tokenizer, settings)
    lengths, held_out = ([], HoldOut()) if source.source.kind == "text" else packed_lengths(spec, source)
    if cached := count_cached(files, encoding, may_read=among <= _SAMPLED_FILES):
        packings = {n: found for n in lengths if (found := find_packing(cached[1], n, held_out))}
        if len(packings) == len(lengths):
            return sized(cached[0], packings)
    sampled = files[:: -(-len(files) // max(1, _SAMPLED_FILES // among))]
    tastes = [_estimate_tokens(file, encoding, _SAMPLED_BYTES // (len(sampled) * among)) for file in sampled]
    tokens_per_byte = sum(tokens for tokens, _ in tastes) / max(1, sum(file.size for file in sampled))
    tokens, records = round(tokens_per_byte * sum(file.size for file in files)), [r for _, own in tastes for r in own]
    return sized(tokens, {n: _packing_like(records, tokens, n, held_out) for n in lengths}, is_estimate=True)


def _estimate_tokens(file: File, encoding: Encoding, limit: int) -> tuple[float, list[NDArray[Any]]]:
    """Its tokens, from the tokens per character of its first chunks and the characters per byte of some more; and
    the records of those chunks."""
    tokens = tokenized = characters = 0
    steps, framer, records = list[int](), Framer(encoding), list[NDArray[Any]]()
    with closing(read_chunks(file, encoding.reading, Tokenizer(), steps.append)) as chunks:
        for chunk in chunks:
            if characters > 32 * limit and any(steps):  # a decompressor reads ahead, so a few would mislead
                return tokens / max(1, tokenized) * characters * file.size / sum(steps), records
            characters += (size := sum(map(len, chunk.texts)))
            if tokenized <= limit:
                found, ends = framer.frame(encoding.encode(chunk))
                tokens, tokenized = tokens + len(found), tokenized + size
                records += np.split(found, ends)[:-1] if encoding.reading.kind != "text" else []
    return tokens / max(1, tokenized) * characters, records


def _packing_like(records: list[NDArray[Any]], tokens: int, seq_length: int, held_out: HoldOut) -> Packing:
    """Of a source that has so many tokens in such records. They are repeated, so that long samples fill up."""
    scale = tokens / max(1, sum(map(len, records)))
    copies = max(1, min(int(scale), 64 * seq_length * round(scale) // max(1, tokens)))
    records, scale, packer, ends = records * copies, scale / copies, RecordPacker(seq_length), []
    for part in held_out.parts(len(records)):
        ends.append(sum(1 for _ in packer.pack((number, records[number]) for numbers in part for number in numbers)))
    counts = (*ends, len(records), packer.too_long, packer.tokens, packer.counted)
    return Packing("", *(round(scale * count) for count in counts))
