"""Lists the files of a source, which is a file, a folder, a glob or a .bin/.idx prefix."""

import glob
import os
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tiercel.errors import InputError, is_transient
from tiercel.migrations import data_edition_2
from tiercel.resolving import folders
from tiercel.resolving.formats import file_format
from tiercel.spec.data import Reading
from tiercel.storage import File, OnDisk, Place, locate

_WHAT_TO_NAME = "name a text, JSONL, Parquet or Arrow file, a folder, a glob or a .bin/.idx prefix"


class Roots(NamedTuple):
    """The folders inside which a posted spec's paths must lie. Their symbolic links are resolved."""

    folders: Sequence[str]  # paths and URLs
    secrets: Sequence[str] = ()  # files that may lie inside them; their companions, such as `.db-wal`, count too
    refuses_hidden: bool = False  # names below a root that begin with a dot, such as `.env` and `.git/config`

    @property
    def is_for_a_request(self) -> bool:
        """Tell whether the spec comes with a user's request, as opposed to from the service's database."""
        return self.refuses_hidden


class Missing(InputError):
    """A source has no files, or none yet."""


class Listing(NamedTuple):
    """A source's data files, and the side files that it leaves out."""

    files: list[File]  # in reading order; a .bin/.idx pair is listed by its .idx
    left_out: dict[Place, str]  # each with what it is


Lister = Callable[[str, Reading], Listing]


def _below_roots(address: str, roots: Roots) -> list[str]:
    """Give an address relative to each root that holds it, with a leading slash."""
    folders = (folder.removesuffix("/") for folder in roots.folders)
    return [address.removeprefix(folder) for folder in folders if f"{address}/".startswith(f"{folder}/")]


def require_inside(place: Place | Path, roots: Roots | None) -> None:
    """Refuse a path that leads outside the data roots, or to a secret or hidden file. Without roots, allow any."""
    if roots is None:
        return
    if not roots.folders:
        raise InputError(
            "the service has no data roots, so only its own token may name files; ask its admin to list the data's "
            "folders in TIERCEL_DATA_ROOTS"
        )
    is_remote = locate(place).is_remote
    real = str(place) if is_remote else os.path.realpath(str(place))
    real_paths = _below_roots(real, roots)
    if not real_paths:
        raise InputError(
            f"{place} leads outside the data roots ({', '.join(roots.folders)}); "
            "move the data, or start the service with its folder in TIERCEL_DATA_ROOTS"
        )
    if any(real == secret or real.startswith(f"{secret}-") for secret in roots.secrets):
        raise InputError(f"{place} is the service's own; name only the data")
    # The name counts, and not a link's target: git-annex and DVC link visible names to hidden folders.
    named_paths = real_paths if is_remote else _below_roots(os.path.normpath(str(place)), roots) or real_paths
    if roots.refuses_hidden and all("/." in path for path in named_paths):
        raise InputError(
            f"{place} is hidden, and the service reads no hidden file; rename it, or add a hidden folder that holds "
            "data to TIERCEL_DATA_ROOTS"
        )


def _visible_files(folder: Path, roots: Roots | None) -> list[Path]:
    """List the files below a folder that are not hidden, following symbolic links."""
    files = []
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        require_inside(Path(parent), roots)  # before a link leads the walk over the whole disk
        real = os.path.realpath(parent)
        if real in visited:  # a link has led back up
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def _on_disk(path: Path, roots: Roots | None) -> list[Path]:
    """List the files that a local path, glob or .bin/.idx prefix names."""
    # Folders that exist are taken literally, whatever characters their names hold.
    fixed = list(takewhile(os.path.exists, [*reversed(path.parents), path]))[-1]
    require_inside(fixed, roots)
    if fixed == path:
        return _visible_files(path, roots) if path.is_dir() else [path]
    if any(os.path.exists(f"{path}{suffix}") for suffix in (".idx", ".bin")):  # noqa: PTH110 - long names would raise
        return [Path(f"{path}.idx")]
    pattern = path.relative_to(fixed)
    if not glob.has_magic(str(pattern)):
        raise Missing(f"{path} does not exist; {_WHAT_TO_NAME}")
    if ".." in pattern.parts:
        raise InputError(f"{path}: '..' cannot follow a wildcard; name the folder directly")
    # The wider pattern also finds the unfinished downloads of the files that are meant.
    wider = str(pattern) if pattern.name.endswith("*") else f"{pattern}*"
    names = glob.iglob(wider, root_dir=fixed, recursive=True)  # noqa: PTH207
    found = (fixed / name for name in names if _matches_once_finished(name.split("/"), list(pattern.parts)))
    return [file for file in found if not file.is_dir()]


def _once_finished(parts: list[str]) -> list[str]:
    """Give the path that a download will have when it is complete."""
    is_unfinished = parts[-1].lower().endswith(folders.UNFINISHED_SUFFIXES)
    return [*parts[:-1], parts[-1].rpartition(".")[0]] if is_unfinished else parts


def _matches_once_finished(parts: list[str], pattern: list[str]) -> bool:
    """Tell whether a path matches a glob, or will when its download is complete."""
    return _matches_glob(parts, pattern) or _matches_glob(_once_finished(parts), pattern)


def _matches_glob(parts: list[str], pattern: list[str]) -> bool:
    """Match a path's parts as `glob` does: `**` spans folders, and wildcards skip hidden names."""
    if not (parts and pattern):
        return not (parts or pattern)
    if pattern[0] == "**":
        if _matches_glob(parts, pattern[1:]):
            return True
        if parts[0].startswith("."):
            return False
        return len(parts) == len(pattern) == 1 or _matches_glob(parts[1:], pattern)
    is_shown = pattern[0].startswith(".") or not parts[0].startswith(".")
    return is_shown and fnmatchcase(parts[0], pattern[0]) and _matches_glob(parts[1:], pattern[1:])


def _in_bucket(url: Place, roots: Roots | None) -> list[File]:
    """List the objects that a URL names as a file, a folder, a glob or a .bin/.idx prefix."""
    require_inside(url, roots)
    if not glob.has_magic(url.name) and url.exists():
        return [url.stat()]
    if found := [file for file in url.files() if _matches_glob(file.place.parts[len(url.parts) :], ["**"])]:
        return found
    if glob.has_magic(url.address):
        fixed = list(takewhile(lambda part: not glob.has_magic(part), url.parts))
        listed = locate("/".join(fixed)).files()
        pattern = url.parts[len(fixed) :]
        return [file for file in listed if _matches_once_finished(file.place.parts[len(fixed) :], pattern)]
    has_key = len(url.parts) > 3  # "s3://bucket" has three parts
    halves = [locate(f"{url}.idx"), locate(f"{url}.bin")] if has_key else []
    found = [half.stat() for half in halves if half.exists()]
    if not found:
        raise Missing(f"{url} does not exist; {_WHAT_TO_NAME}")
    return found


def list_source(source: str, reading: Reading, roots: Roots | None = None) -> Listing:
    """List and check a source's files. With `roots`, each must resolve inside one."""
    try:
        named = locate(source)
        known: dict[Place, File] = {}  # a bucket's listing comes with sizes and versions
        if isinstance(named, OnDisk):
            found = [locate(path) for path in _on_disk(named.path, roots)]
        else:
            known = {file.place: file for file in _in_bucket(named, roots)}
            found = list(known)
        data, left_out = _data_among(named, found, reading)
        files = _checked(source, data, known, reading, roots)
        if not reading.is_first_edition and (pointers := folders.lfs_pointers(files)):
            if reading.edition > 2:
                raise InputError(f"{source} is incomplete: {pointers[0].name} is {folders.LFS_POINTER}")
            files = data_edition_2.without_pointers(files, pointers)
            left_out |= dict.fromkeys(pointers, folders.LFS_POINTER)
    except OSError as error:
        if is_transient(error):
            raise
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    if not files and left_out:
        example, what = left_out.popitem()
        raise InputError(f"{source} holds no data; {example.name} is {what}; {_WHAT_TO_NAME}")
    if not files:
        raise Missing(f"{source} holds no files; {_WHAT_TO_NAME}")
    return Listing([file for file in files if file.place.suffix.lower() != ".bin"], left_out)


def relative_parts(file: Place, source: Place) -> list[str]:
    """Give a file's path below its source's folder, or below the part of a glob that has no wildcard."""
    shared = len(os.path.commonprefix([file.parts[:-1], source.parts]))  # noqa: RUF071 - of lists, so whole names
    return file.parts[shared:]


def _is_included(parts: list[str], pattern: str) -> bool:
    """Tell whether an `include` pattern matches the relative path, the file's name, or one of its folders."""
    names = (parts[-1], *("/".join(parts[:end]) for end in range(1, len(parts) + 1)))
    return _matches_glob(parts, pattern.split("/")) or any(fnmatchcase(name, pattern.rstrip("/")) for name in names)


def _included(named: Place, found: list[Place], patterns: Sequence[str]) -> list[Place]:
    """Keep the files that match a source's `include`. Refuse a pattern that matches none."""
    chosen = set[Place]()
    for pattern in patterns:
        matches = [file for file in found if _is_included(_once_finished(relative_parts(file, named)), pattern)]
        if found and not matches:
            example = "/".join(relative_parts(min(found, key=str), named))
            raise InputError(f"no file of {named} matches its include {pattern!r}; it has files such as {example}")
        chosen.update(matches)
    return [file for file in found if file in chosen]


def _data_among(named: Place, found: list[Place], reading: Reading) -> tuple[list[Place], dict[Place, str]]:
    """Divide the files found at a source's path into its data and its side files."""
    if reading.include:
        found = _included(named, found, reading.include)
    if reading.is_first_edition or found == [named]:
        return found, {}
    if reading.edition < 3:
        left_out = data_edition_2.left_out_files(found, reading)
        return [file for file in found if file not in left_out], left_out
    left_out = folders.side_files(found, reading)
    data = [file for file in found if file not in left_out]
    folders.require_finished(str(named), data)
    folders.require_one_format(str(named), data, reading)
    if not reading.include and all(file.address.startswith(f"{named}/") for file in data):
        folders.require_every_shard(str(named), data)
    return data, left_out


def source_files(source: str, reading: Reading = Reading()) -> list[File]:  # noqa: B008 - immutable
    """List a source's data files, in reading order."""
    return list_source(source, reading).files


def _checked(
    source: str, found: list[Place], known: dict[Place, File], reading: Reading, roots: Roots | None
) -> list[File]:
    """Check that the files can be read and are of one kind. Give them sorted, with both halves of each pair."""
    for file in found:
        require_inside(file, roots)
    pairs = {file.with_suffix(".idx") for file in found if file_format(file, reading) == "tokens"}
    if pairs and (other := next((file for file in found if file_format(file, reading) != "tokens"), None)):
        raise InputError(f"{source} has .bin/.idx files and others, such as {other.name}; name one kind with a glob")
    if pairs and reading.kind != "text":
        raise InputError(
            f"{source} is a .bin/.idx source, which marks no answers; name the records as JSONL or Parquet"
        )
    if pairs and reading.format:
        raise InputError(f"{source} is a .bin/.idx source, and not {reading.format}; remove its format")

    def stat(file: Place) -> File:
        require_inside(file, roots)
        if _is_readable(file):
            return file.stat()
        if pairs and not file.exists():
            raise InputError(
                f"{file} is missing, and Megatron's tokens are a .bin with its .idx; copy it here, or if another "
                "tool wrote them, name the text that they were made from"
            )
        raise InputError(f"{file} is not a readable file; check its permissions, or leave it out")

    needed = [*pairs, *(index.with_suffix(".bin") for index in pairs)] or found
    unknown = [file for file in needed if file not in known]
    known = known | {file.place: file for file in locate(source).each(stat, unknown)}
    return [known[file] for file in sorted(needed, key=lambda file: file.parts)]


def _is_readable(file: Place) -> bool:
    if isinstance(file, OnDisk):
        return os.access(file.path, os.R_OK) and file.path.is_file()
    return file.exists()


def is_tokenized(files: Sequence[File]) -> bool:
    """Tell whether a source's files are .bin/.idx pairs."""
    return files[0].place.suffix == ".idx"


def tokenizer_file(name: str, roots: Roots | None = None) -> Place:
    """Find the tokenizer.json that a path names, directly or by its folder."""
    named = locate(name)
    require_inside(named, roots)
    try:
        found = next((file for file in (named, named / "tokenizer.json") if file.exists()), None)
    except OSError as error:
        raise InputError(f"cannot read {named}: {error.strerror}") from None
    if not found:
        missing = named if named.suffix == ".json" else named / "tokenizer.json"
        raise InputError(f"{missing} does not exist; name a tokenizer.json, a Hugging Face model, or bytes")
    require_inside(found, roots)
    return found
