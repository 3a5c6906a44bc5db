"""The files behind a source: a file, a folder or a glob."""

import glob
import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from tiercel.spec.errors import InputError

# Training on the bytes of one of these would silently learn its container format.
_UNSUPPORTED_SUFFIXES = {
    *(".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".bin", ".idx"),
    *(".gz", ".zst", ".bz2", ".xz", ".zip"),
}


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def _require_inside(path: Path, roots: Sequence[Path] | None) -> None:
    if roots is not None and not any(Path(os.path.realpath(path)).is_relative_to(root) for root in roots):
        raise InputError(
            f"{path} leads outside the data roots ({', '.join(map(str, roots))}); "
            "move the data, or start the service with its folder in TIERCEL_DATA_ROOTS"
        )


def _matches(path: Path, roots: Sequence[Path] | None) -> list[Path]:
    # Folders that exist are taken literally, whatever characters their names hold.
    fixed = list(takewhile(os.path.exists, [*reversed(path.parents), path]))[-1]
    _require_inside(fixed, roots)
    if fixed == path:
        return _visible_files(path) if path.is_dir() else [path]
    pattern = path.relative_to(fixed)
    if not glob.has_magic(str(pattern)):
        if os.path.exists(f"{path}.idx"):  # noqa: PTH110 - Path.exists raises on names that are too long
            return [Path(f"{path}.idx")]
        raise InputError(f"{path} does not exist; name a text file, a folder or a glob")
    if ".." in pattern.parts:
        raise InputError(f"{path}: '..' cannot follow a wildcard; name the folder directly")
    found = (fixed / name for name in glob.iglob(str(pattern), root_dir=fixed, recursive=True))  # noqa: PTH207
    return [file for file in found if not file.is_dir()]


def source_files(source: str, roots: Sequence[Path] | None = None) -> list[Path]:
    """The source's text files in stream order. With `roots`, all must resolve inside one of them."""
    files = sorted(_matches(Path(source).absolute(), roots))
    if not files:
        raise InputError(f"{source} holds no files; name a text file, a folder or a glob")
    for file in files:
        _require_inside(file, roots)
        if file.suffix.lower() in _UNSUPPORTED_SUFFIXES:
            raise InputError(f"{file}: this release reads only plain text; convert it, or leave it out")
        if not (os.access(file, os.R_OK) and file.is_file()):
            raise InputError(f"{file} is not a readable file; check its permissions, or leave it out")
    return files
