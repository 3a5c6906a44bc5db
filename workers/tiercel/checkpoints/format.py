"""A checkpoint's files. Each rank writes its own, and the checkpoint exists once its index does."""

import hashlib
import json
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tiercel.errors import Damaged, InputError
from tiercel.storage import File, Place
from tiercel.storage.parallel import in_order

CHECKPOINT_FORMAT = 2
Record = dict[str, Any]

_STEP_FOLDER = re.compile(r"step-(\d{8,})")
_OF_AN_ATTEMPT = re.compile(r"\.?attempt-(\d{6,})[.-].*")
_MARK = re.compile(r"(?:attempt-\d+\.)?(\w+)\.mark")
_INDEX_SUFFIX = ".index.json"
_OLD_CHECKSUMS, _OLD_TENSORS, _OLD_STATE = "checksums.json", ".metadata", "common.pt"  # in format 1

# Each is an empty file beside the index.
Mark = Literal["pinned", "keep_every", "timed", "run_end", "phase_end", "before_decay", "earlier_setting"]
_LONGEST_USE_S = 86_400  # after which the mark of a reader that was killed counts no more


class Chunk(NamedTuple):
    """A block of a whole tensor, as row-major bytes in a file."""

    file: str
    start: int
    stop: int
    checksum: str
    offset: Sequence[int]
    shape: Sequence[int]


def step_folder_name(step: int) -> str:
    """Name the folder of a run's checkpoint."""
    return f"step-{step:08}"


def _index_name(attempt: int) -> str:
    return f"attempt-{attempt:06}{_INDEX_SUFFIX}"


def _mark_name(attempt: int | None, mark: str) -> str:
    return f"{mark}.mark" if attempt is None else f"attempt-{attempt:06}.{mark}.mark"


def checksum(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _canonical(index: Record) -> bytes:
    return json.dumps(index, separators=(",", ":")).encode()


def shard_file(folder: Place, attempt: int, rank: int, number: int) -> Place:
    return folder / f"attempt-{attempt:06}-rank-{rank:05}-{number}.bin"


def mark_file(folder: Place, attempt: int | None, mark: Mark) -> Place:
    return folder / _mark_name(attempt, mark)


def new_reader_mark(folder: Place, attempt: int | None) -> Place:
    """Name an `in_use` mark. Each reader has its own."""
    return folder / _mark_name(attempt, f"in_use_{secrets.token_hex(4)}")


def commit(folder: Place, attempt: int, parts: Iterable[Record]) -> None:
    """Each rank's part has `files` (sizes) and `tensors` (dtype, shape and boxes), and one has the `state`."""
    index: Record = {"files": {}, "tensors": {}}
    for part in parts:
        index["files"].update(part["files"])
        index.update({"state": part["state"]} if "state" in part else {})
        for name, tensor in part["tensors"].items():
            index["tensors"].setdefault(name, {**tensor, "boxes": []})["boxes"] += tensor["boxes"]
    head = f'{{"format":{CHECKPOINT_FORMAT},"checksum":"{checksum(body := _canonical(index))}","index":'
    (folder / _index_name(attempt)).write([head.encode(), body, b"}"])


@dataclass(frozen=True)
class Checkpoint:
    """What one attempt wrote into a checkpoint's folder, as it was listed."""

    folder: Place
    attempt: int | None  # None in format 1
    files: tuple[File, ...]

    @property
    def step(self) -> int:
        return int(name[1]) if (name := _STEP_FOLDER.fullmatch(self.folder.name)) else 0

    @property
    def index_file(self) -> Place:
        return self.folder / (_OLD_CHECKSUMS if self.attempt is None else _index_name(self.attempt))

    @property
    def is_committed(self) -> bool:
        return self.attempt is None or any(file.place == self.index_file for file in self.files)

    @property
    def marks(self) -> set[str]:
        named = ((name[1], file) for file in self.files if (name := _MARK.fullmatch(file.place.name)))
        found = set()
        for mark, file in named:
            if not mark.startswith("in_use"):
                found.add(mark)
            elif time.time() - file.time < _LONGEST_USE_S:
                found.add("in_use")
        return found

    @property
    def is_protected(self) -> bool:
        """Tell whether someone has pinned it, or is reading it."""
        return self.is_committed and bool(self.marks & {"pinned", "in_use"})

    @property
    def without_marks(self) -> list[File]:
        return [file for file in self.files if not _MARK.fullmatch(file.place.name)]

    @property
    def old_pickles(self) -> tuple[Place, Place]:
        """In format 1: torch's list of the tensors, and the rest of the state."""
        return self.folder / _OLD_TENSORS, self.folder / _OLD_STATE

    @classmethod
    def all_among(cls, files: Iterable[File]) -> list["Checkpoint"]:
        """By step, and then by attempt. Some may never have been committed."""
        groups: dict[tuple[Place, int | None], list[File]] = defaultdict(list)
        for file in files:
            name = _OF_AN_ATTEMPT.fullmatch(file.place.name)
            groups[file.place.parent, int(name[1]) if name else None].append(file)
        found = [cls(folder, attempt, tuple(own)) for (folder, attempt), own in groups.items()]
        # Any other file without an attempt, such as a person's note, is none of ours.
        old = (_OLD_CHECKSUMS, _OLD_TENSORS, _OLD_STATE)
        found = [c for c in found if c.attempt is not None or any(file.place.name in old for file in c.files)]
        return sorted(found, key=lambda c: (c.step, -1 if c.attempt is None else c.attempt))

    @classmethod
    def at(cls, place: Place) -> "Checkpoint":
        """By its index, or the newest in a folder."""
        folder = place.parent if place.name.endswith((_INDEX_SUFFIX, _OLD_CHECKSUMS)) else place
        found = cls.all_among(file for file in folder.files() if file.place.parent == folder)
        if not (found := [c for c in found if c.is_committed and place in (folder, c.index_file)]):
            raise InputError(f"{place} is not a checkpoint folder")
        return found[-1]

    def damaged(self, reason: str) -> Damaged:
        return Damaged(str(self.folder), reason)

    def read_index(self) -> Record:
        """Raises Damaged, also if a file is missing or has another size. Only in format 1 are there `checksums`."""
        listed, name = {file.place.name: file.size for file in self.files}, self.index_file.name
        if name not in listed:
            raise self.damaged(f"{name} is missing")
        try:
            stored = json.loads(self.index_file.read_bytes())
            if self.attempt is None:
                index = {"files": {file: size for file, (size, _) in stored.items()}, "checksums": stored}
            elif checksum(_canonical(index := stored["index"])) != stored["checksum"]:
                raise self.damaged(f"{name} does not match its checksum")
            version = 1 if self.attempt is None else int(stored["format"])
        except Damaged:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self.damaged(f"{name} is not valid") from None
        if version > CHECKPOINT_FORMAT:
            raise InputError(
                f"{self.folder} has format {version}, and this release reads up to {CHECKPOINT_FORMAT}; upgrade Tiercel"
            )
        for file, size in index["files"].items():
            if file not in listed:
                raise self.damaged(f"{file} is missing")
            if listed[file] != size:
                raise self.damaged(f"{file} has {listed[file]} bytes instead of {size}")
        return index

    def read_chunks(self, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, memoryview]]:
        """In the order of their files, each checked."""

        def read(run: list[Chunk]) -> list[tuple[Chunk, memoryview]]:
            file, first = run[0].file, run[0].start
            content = memoryview((self.folder / file).read_range(first, run[-1].stop)[0])
            found = [(chunk, content[chunk.start - first : chunk.stop - first]) for chunk in run]
            if any(chunk.checksum and checksum(own) != chunk.checksum for chunk, own in found):
                raise self.damaged(f"{file} does not match its checksum")
            return found

        return (pair for pairs in in_order(read, _neighbours(chunks), 8) for pair in pairs)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Read all of it, or one rank's share."""
        index = self.read_index()
        if self.attempt is not None:
            chunks = [Chunk(*chunk) for tensor in index["tensors"].values() for chunk in tensor["boxes"]]
            for _ in self.read_chunks(chunks[rank::ranks]):
                pass
            return
        own = {*sorted(index["files"])[rank::ranks], *(place.name for place in self.old_pickles)}
        for name in sorted(own & index["files"].keys()):
            with (self.folder / name).stat().open() as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != index["checksums"][name][1]:
                    raise self.damaged(f"{name} does not match its checksum")

    def remove(self) -> None:
        self.index_file.delete()
        list(self.folder.each(lambda file: file.place.delete(), self.files))
        self.folder.remove_if_empty()


def _neighbours(chunks: Iterable[Chunk], longest: int = 2**24, widest_gap: int = 2**16) -> Iterator[list[Chunk]]:
    """Runs that are worth one request."""
    run: list[Chunk] = []
    for chunk in sorted(chunks):
        if run and (
            chunk.file != run[0].file or chunk.start - run[-1].stop > widest_gap or chunk.stop - run[0].start > longest
        ):
            yield run
            run = []
        run.append(chunk)
    if run:
        yield run
