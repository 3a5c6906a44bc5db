"""Data edition 1, of runs that began with 0.1.0: a file's last suffix alone decides how it is read.

The other differences are checks that this edition skips, where the readers ask `Reading.is_first_edition`: every file
of a folder is data, a record has no size limit, a long one is tokenized whole, and a spelt-out EOS ends no document.
"""

from typing import Literal

from tiercel.storage import Place

_Format = Literal["jsonl", "parquet", "tokens"]

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_FORMATS: dict[str, _Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    **dict.fromkeys((".bin", ".idx"), "tokens"),
}


def compression_of(file: Place) -> str | None:
    """Give the compression that a file's last suffix names, if any."""
    return _COMPRESSIONS.get(file.suffix.lower())


def named_format(file: Place) -> _Format | None:
    """Give the format that a file's last suffix names, or for a compressed file the suffix before it."""
    plain = file.with_suffix("") if compression_of(file) else file
    return _FORMATS.get(plain.suffix.lower())
