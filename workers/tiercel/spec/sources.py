"""The files behind a source (a file, a folder, a glob or a .bin/.idx prefix), and their formats."""

import glob
import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from tiercel.spec.errors import InputError

Format = Literal["text", "jsonl", "parquet", "tokens"]

COMPRESSIONS = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    **dict.fromkeys((".bin", ".idx"), "tokens"),
}
# Training on the bytes of one of these would silently learn its container format.
_CONTAINERS = (".arrow", ".zip", ".tar", ".tgz", ".npy", ".pt", ".pkl")
_CURE = "name a text, JSONL or Parquet file, a folder, a glob or a .bin/.idx prefix"


class Roots(NamedTuple):
    """Where a posted spec's paths may lead. All are resolved."""

    folders: Sequence[Path]
    secrets: Sequence[Path] = ()  # files that may lie inside them; their companions, such as `.db-wal`, count too


def file_format(file: Path) -> Format:
    is_compressed = file.suffix.lower() in COMPRESSIONS
    suffix = (file.with_suffix("") if is_compressed else file).suffix.lower()
    found = _FORMATS.get(suffix, "text")
    if suffix in _CONTAINERS or (is_compressed and found in ("parquet", "tokens")):
        raise InputError(f"{file}: Tiercel cannot read this format; unpack or convert it, or leave it out")
    return found


def require_inside(path: Path, roots: Roots | None) -> None:
    if roots is None:
        return
    real = Path(os.path.realpath(path))
    if not any(real.is_relative_to(folder) for folder in roots.folders):
        raise InputError(
            f"{path} leads outside the data roots ({', '.join(map(str, roots.folders))}); "
            "move the data, or start the service with its folder in TIERCEL_DATA_ROOTS"
        )
    if any(real == secret or str(real).startswith(f"{secret}-") for secret in roots.secrets):
        raise InputError(f"{path} is the service's own; name only the data")


def _visible_files(folder: Path, roots: Roots | None) -> list[Path]:
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        require_inside(Path(parent), roots)  # before a link leads the walk over the whole disk
        is_new = os.path.realpath(parent) not in visited  # a link may lead back up
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if is_new and not name.startswith("."))
        files += [Path(parent, name) for name in names if is_new and not name.startswith(".")]
    return files


def _matches(path: Path, roots: Roots | None) -> list[Path]:
    # Folders that exist are taken literally, whatever characters their names hold.
    fixed = list(takewhile(os.path.exists, [*reversed(path.parents), path]))[-1]
    require_inside(fixed, roots)
    if fixed == path:
        return _visible_files(path, roots) if path.is_dir() else [path]
    if any(os.path.exists(f"{path}{suffix}") for suffix in (".idx", ".bin")):  # noqa: PTH110 - long names would raise
        return [Path(f"{path}.idx")]
    pattern = path.relative_to(fixed)
    if not glob.has_magic(str(pattern)):
        raise InputError(f"{path} does not exist; {_CURE}")
    if ".." in pattern.parts:
        raise InputError(f"{path}: '..' cannot follow a wildcard; name the folder directly")
    found = (fixed / name for name in glob.iglob(str(pattern), root_dir=fixed, recursive=True))  # noqa: PTH207
    return [file for file in found if not file.is_dir()]


def source_files(source: str, roots: Roots | None = None) -> list[Path]:
    """The source's files in stream order, a token pair by its .idx. With `roots`, all must resolve inside one."""
    found = _matches(Path(source).absolute(), roots)
    if not found:
        raise InputError(f"{source} holds no files; {_CURE}")
    for file in found:
        require_inside(file, roots)
    pairs = {file.with_suffix(".idx") for file in found if file_format(file) == "tokens"}
    if pairs and (other := next((file for file in found if file_format(file) != "tokens"), None)):
        raise InputError(f"{source} has .bin/.idx files and others, such as {other.name}; name one kind with a glob")
    for file in [*pairs, *(index.with_suffix(".bin") for index in pairs)] or found:
        require_inside(file, roots)
        if not (os.access(file, os.R_OK) and file.is_file()):
            cure = "a token file needs its .bin and its .idx" if pairs else "check its permissions, or leave it out"
            raise InputError(f"{file} is not a readable file; {cure}")
    return sorted(pairs or found)


def is_tokenized(files: Sequence[Path]) -> bool:
    return file_format(files[0]) == "tokens"


def tokenizer_file(path: str, roots: Roots | None = None) -> Path:
    """`path` is a tokenizer.json, or its folder."""
    file = Path(path, "tokenizer.json") if os.path.isdir(path) else Path(path)  # noqa: PTH112
    require_inside(file, roots)
    if not os.path.isfile(file):  # noqa: PTH113
        raise InputError(f"{file} does not exist; name a tokenizer.json, a Hugging Face model, or bytes")
    return file
