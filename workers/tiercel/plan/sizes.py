"""How many tokens a source has: known from its token files, or estimated from a little of its text."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tiercel.data.cache import count_cached
from tiercel.data.encoding import Encoding, Framer
from tiercel.data.readers import read_chunks
from tiercel.data.token_files import TokenFile
from tiercel.data.tokenizer import Tokenizer
from tiercel.resolving.sources import is_tokenized, list_source
from tiercel.spec.errors import InputError, Problem, SpecError
from tiercel.spec.listed import Listed
from tiercel.stores import File

_SAMPLED_FILES, _SAMPLED_BYTES = 8, 2**18  # for all sources together


class SourceSize(NamedTuple):
    tokens: int
    is_estimate: bool
    left_out: dict[str, str]


def source_sizes(sources: Sequence[Listed], tokenizer: Tokenizer | None) -> list[SourceSize]:
    sizes, problems = [], []
    for source in sources:
        try:
            sizes.append(_source_size(source, len(sources), tokenizer))
        except InputError as error:
            problems.append(Problem(source.path, str(error)))
    if problems:
        raise SpecError(problems)
    return sizes


def _source_size(source: Listed, among: int, tokenizer: Tokenizer | None) -> SourceSize:
    files, left_out = list_source(*source.key)
    sized = partial(SourceSize, left_out={str(file): what for file, what in left_out.items()})
    if is_tokenized(files):
        return sized(sum(files[0].place.each(lambda file: TokenFile.open(file.place).size, files)), is_estimate=False)
    encoding = Encoding.of(tokenizer, source.data, source.key[1])
    if (tokens := count_cached(files, encoding)) is not None:
        return sized(tokens, is_estimate=False)
    sampled = files[:: -(-len(files) // max(1, _SAMPLED_FILES // among))]
    limit = _SAMPLED_BYTES // (len(sampled) * among)
    sampled_bytes = sum(file.size for file in sampled)
    tokens_per_byte = sum(_estimate(file, encoding, limit) for file in sampled) / max(1, sampled_bytes)
    return sized(round(tokens_per_byte * sum(file.size for file in files)), is_estimate=True)


def _estimate(file: File, encoding: Encoding, limit: int) -> float:
    """From the tokens per character of its first chunks, and the characters per byte of some more."""
    tokens = tokenized = characters = 0
    steps, framer = list[int](), Framer(encoding)
    with closing(read_chunks(file, encoding.reading, Tokenizer(), steps.append)) as chunks:
        for chunk in chunks:
            if characters > 32 * limit and any(steps):  # a decompressor reads ahead, so a few would mislead
                return tokens / max(1, tokenized) * characters * file.size / sum(steps)
            characters += (size := sum(map(len, chunk.texts)))
            if tokenized <= limit:
                tokens, tokenized = tokens + len(framer.frame(encoding.encode(chunk))[0]), tokenized + size
    return tokens / max(1, tokenized) * characters
