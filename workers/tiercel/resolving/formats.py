"""What a file's name says of its content, and which of a folder's files only stand beside the data."""

import re
from collections.abc import Sequence
from typing import Literal

from tiercel.spec.data import Reading
from tiercel.spec.errors import InputError
from tiercel.stores import File, Place

Format = Literal["text", "jsonl", "parquet", "tokens"]

_FIRST_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
_COMPRESSIONS = {**_FIRST_COMPRESSIONS, ".gzip": "gzip"}
_FIRST_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    **dict.fromkeys((".bin", ".idx"), "tokens"),
}
_FORMATS: dict[str, Format] = {
    **_FIRST_FORMATS,
    **dict.fromkeys((".jsonlines", ".jl", ".ldjson"), "jsonl"),
    **dict.fromkeys((".pq", ".parq"), "parquet"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
}
_SHARD_MARK = re.compile(r"([-_.](part[-_]?)?\d+([-_]of[-_]\d+)?|\.(snappy|brotli))$")

# Training on the bytes of one of these would learn its container.
_UNREADABLE = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "is an archive; unpack it, and name its folder"),
    **dict.fromkeys((".lz4", ".br"), "has a compression that Tiercel lacks; unpack it"),
    ".arrow": "is Arrow; write it as Parquet, for example with Dataset.to_parquet",
    **dict.fromkeys(
        (".ds", ".ds.index", ".ds.loss", ".ds.metadata"),
        "holds datatrove's own tokens; name the text that they were made from, or write .bin/.idx files with its "
        "MegatronDocumentTokenizer",
    ),
    **dict.fromkeys(
        (".npy", ".npz", ".pt", ".pkl", ".mds", ".tfrecord", ".tfrecords", ".safetensors"),
        "is in a format that Tiercel cannot read; name the text that it was made from, as JSONL or Parquet",
    ),
}

_SIDE_FILES = {
    "a checksum": r".*\.(md5|sha\d+|crc|etag)(sum)?|(md5|sha\d+)sums?(\.txt)?|checksums?(\.\w+)?",
    "a marker": r"_success|_done|done|_(started|committed)_\d+|.*\.(done|success)|thumbs\.db|desktop\.ini",
    "metadata": r"_(common_)?metadata|dataset_(infos?|dict)\.json|.*_indexmap_.*\.npy|.*\.idx\.(npy|info)",
    "unfinished": r".*\.(incomplete|partial|part|crdownload|aria2|tmp)",
}
_CARD = re.compile(r"(readme|license|licence|citation)(\.(md|txt|rst|cff))?")
_BESIDE_RECORDS = re.compile(r".*\.(md|rst|py|sh|ipynb|ya?ml|toml|lock|log|png|jpe?g|svg|gif|pdf)")
_POINTER, _POINTER_SIZES = b"version https://git-lfs.github.com/spec/", range(120, 161)
LFS_POINTER = "a Git LFS pointer, whose content `git lfs pull` would fetch"


def _suffixes(file: Place) -> tuple[str, str | None]:
    """The format's and the compression, past the marks that number a shard."""
    name, compression = file.name.lower(), None
    while True:
        stem, dot, last = name.rpartition(".")
        if dot + last in _COMPRESSIONS and not compression:
            name, compression = stem, _COMPRESSIONS[dot + last]
        elif (bare := _SHARD_MARK.sub("", name)) != name:
            name = bare
        else:
            return (f".ds.{last}" if stem.endswith(".ds") else dot + last) if dot else "", compression


def compression_of(file: Place, reading: Reading) -> str | None:
    return _FIRST_COMPRESSIONS.get(file.suffix.lower()) if reading.is_first_edition else _suffixes(file)[1]


def named_format(file: Place, reading: Reading) -> Format | None:
    """None where neither the name nor the spec says."""
    if file.suffix.lower() in (".bin", ".idx"):
        return "tokens"
    if reading.format:
        return reading.format
    if reading.is_first_edition:
        return _FIRST_FORMATS.get((file.with_suffix("") if compression_of(file, reading) else file).suffix.lower())
    suffix, compression = _suffixes(file)
    if suffix in _UNREADABLE:
        raise InputError(f"{file} {_UNREADABLE[suffix]}")
    if (found := _FORMATS.get(suffix)) == "tokens":
        cure = "unpack it" if compression else "join or rename it, so that the pair ends in .bin and .idx"
        raise InputError(f"{file} looks like half of a .bin/.idx pair; {cure}")
    return found if reading.kind == "text" or found == "parquet" else "jsonl"


def file_format(file: Place, reading: Reading) -> Format:
    return named_format(file, reading) or "text"


def is_pointer(file: File) -> bool:
    return file.size in _POINTER_SIZES and file.place.read_range(0, len(_POINTER))[0] == _POINTER


def side_files(found: Sequence[Place], reading: Reading) -> dict[Place, str]:
    """Among what a folder or a glob has brought, each with what it is."""
    names = {file: file.name.lower() for file in found}
    side = {}
    for what, pattern in _SIDE_FILES.items():
        side.update({file: what for file, name in names.items() if re.fullmatch(pattern, name)})
    side.update({file: "metadata" for file in found if "__MACOSX" in file.parts})
    cards = {file for file, name in names.items() if _CARD.fullmatch(name)}
    data = [file for file in found if file not in side and file not in cards]
    are_records = reading.format in ("jsonl", "parquet") or reading.kind != "text"
    if are_records or any(_FORMATS.get(_suffixes(file)[0], "text") != "text" for file in data):
        side.update({file: "not data" for file in data if _BESIDE_RECORDS.fullmatch(names[file])})
    elif any(names[file].endswith(".md") for file in data):  # among other pages, a README is one more
        cards = {file for file in cards if not names[file].endswith(".md")}
    return side | dict.fromkeys(cards, "a card or a licence")
