"""How many tokens a source has: known from its token files, or estimated from a little of its text."""

from contextlib import closing
from typing import NamedTuple

from tiercel.data.cache import count_cached
from tiercel.data.preparation import text_encoding
from tiercel.data.readers import read_chunks
from tiercel.data.token_files import TokenFile
from tiercel.data.tokenizer import Tokenizer
from tiercel.data.tokenizing import Encoding
from tiercel.resolving.sources import is_tokenized, source_files
from tiercel.spec.job import JobSpec
from tiercel.stores import File

_SAMPLED_FILES, _SAMPLED_BYTES = 8, 2**18  # for all sources together


class SourceSize(NamedTuple):
    tokens: int
    is_estimate: bool


def source_size(path: str, spec: JobSpec, tokenizer: Tokenizer | None) -> SourceSize:
    files = source_files(path)
    if is_tokenized(files):
        return SourceSize(
            sum(files[0].place.each(lambda file: TokenFile.open(file.place).size, files)), is_estimate=False
        )
    encoding = text_encoding(tokenizer, spec.data.eod_token_id, spec.data.text_key)
    if (tokens := count_cached(files, encoding)) is not None:
        return SourceSize(tokens, is_estimate=False)
    sampled = files[:: -(-len(files) // max(1, _SAMPLED_FILES // len(spec.data.sources)))]
    limit = _SAMPLED_BYTES // (len(sampled) * len(spec.data.sources))
    sampled_bytes = sum(file.size for file in sampled)
    tokens_per_byte = sum(_estimate(file, encoding, limit) for file in sampled) / max(1, sampled_bytes)
    return SourceSize(round(tokens_per_byte * sum(file.size for file in files)), is_estimate=True)


def _estimate(file: File, encoding: Encoding, limit: int) -> float:
    """From the tokens per character of its first chunks, and the characters per byte of some more."""
    tokens = tokenized = characters = 0
    steps: list[int] = []
    with closing(read_chunks(file, encoding.text_key, Tokenizer(), steps.append)) as chunks:
        for chunk in chunks:
            if characters > 32 * limit and any(steps):  # a decompressor reads ahead, so a few would mislead
                return tokens / max(1, tokenized) * characters * file.size / sum(steps)
            characters += (size := sum(map(len, chunk.texts)))
            if tokenized <= limit:
                tokens, tokenized = tokens + len(encoding.encode(chunk).tokens), tokenized + size
    return tokens / max(1, tokenized) * characters
