"""A file's format and compression, as its name tells them."""

import re
from typing import Literal

from tiercel.errors import InputError
from tiercel.migrations import data_edition_1
from tiercel.spec.data import Reading
from tiercel.storage import Place

Format = Literal["text", "jsonl", "parquet", "arrow", "tokens"]

_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonlines", ".jl", ".ldjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".idx"), "tokens"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
_SHARD_MARK = re.compile(r"([-_.](part[-_]?)?\d+([-_]of[-_]\d+)?|\.(snappy|brotli))$")

# Training on the bytes of one of these would learn its container.
_UNREADABLE = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "is an archive; unpack it, and name its folder"),
    **dict.fromkeys((".lz4", ".br"), "has a compression that Tiercel lacks; unpack it"),
    **dict.fromkeys(
        (".ds", ".ds.index", ".ds.loss", ".ds.metadata"),
        "holds datatrove's own tokens; name the text that they were made from, or write .bin/.idx files with its "
        "MegatronDocumentTokenizer",
    ),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".orc", ".avro"), "is a table; write it as JSONL or Parquet"),
    **dict.fromkeys(
        (".npy", ".npz", ".pt", ".pkl", ".mds", ".tfrecord", ".tfrecords", ".safetensors"),
        "is in a format that Tiercel cannot read; name the text that it was made from, as JSONL or Parquet",
    ),
}

_TABLES = (".csv", ".tsv", ".psv")


def _suffixes(file: Place) -> tuple[str, str | None]:
    """Give a file's format suffix and its compression, skipping the marks that number a shard."""
    name = file.name.lower()
    compression = None
    while True:
        stem, dot, last = name.rpartition(".")
        if dot + last in _COMPRESSIONS and not compression:
            name, compression = stem, _COMPRESSIONS[dot + last]
        elif (bare := _SHARD_MARK.sub("", name)) != name:
            name = bare
        elif not dot:
            return "", compression
        elif stem.endswith(".ds"):  # datatrove's files have two suffixes
            return f".ds.{last}", compression
        else:
            return f".{last}", compression


def compression_of(file: Place, reading: Reading) -> str | None:
    """Give the compression that a file's name states, if any."""
    if reading.is_first_edition:
        return data_edition_1.compression_of(file)
    _, compression = _suffixes(file)
    return compression


def named_format(file: Place, reading: Reading) -> Format | None:
    """Give the format that a file's name or its source states, or None. Refuse a file that cannot be read."""
    if file.suffix.lower() in (".bin", ".idx"):
        return "tokens"
    if reading.format:
        return reading.format
    if reading.is_first_edition:
        return data_edition_1.named_format(file)
    suffix, compression = _suffixes(file)
    if suffix in _UNREADABLE:
        raise InputError(f"{file} {_UNREADABLE[suffix]}")
    if suffix in _TABLES and reading.edition > 2:
        raise InputError(
            f"{file} is a table; convert it to JSONL or Parquet, or give its source `format: text` to train on it as "
            "it is"
        )
    found = _FORMATS.get(suffix)
    if found == "tokens":
        fix = "unpack it" if compression else "join or rename it, so that the pair ends in .bin and .idx"
        raise InputError(f"{file} looks like half of a .bin/.idx pair; {fix}")
    return found if reading.kind == "text" or found in ("parquet", "arrow") else "jsonl"


def file_format(file: Place, reading: Reading) -> Format:
    """Give the format in which a file is read, which is text unless its name or its source says otherwise."""
    return named_format(file, reading) or "text"


def format_by_name(file: Place) -> Format:
    """Give the format that the name alone says, whatever the spec does."""
    suffix, _ = _suffixes(file)
    return _FORMATS.get(suffix, "text")
