"""The token cache. An entry holds the tokens of one text file, or of a few small ones, and its name follows from
their content and encoding.

    digests/STAMP       the digest of files with these names, sizes and versions
    documents/DIGEST    the hashes of a token file's documents
    entries/KEY.json    written last, by whoever is first
    packings/KEY.json   the same, for records that are packed into samples
    held-out/KEY.json   the same, for a held-out set
    tokens/RANDOM.bin   and .idx
    runs/KEY            the address of a run folder that uses the cache
    starting/RANDOM     the same, while its driver prepares the data
"""

import hashlib
import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, Self

from tiercel.data import fingerprints
from tiercel.data.encoding import Encoding
from tiercel.data.token_files import Probes, TokenFile
from tiercel.data.tokenizing import Encoder, Tokenized, default_processes, encoder, require_text, tokenize
from tiercel.errors import InputError, is_transient
from tiercel.migrations import data_edition_1, token_cache_1
from tiercel.resolving.formats import compression_of, named_format
from tiercel.runs.manifest import PreparedSource
from tiercel.storage import File, OnDisk, Place, locate
from tiercel.storage.home import make_private
from tiercel.storage.parallel import in_order

CACHE_FORMAT = 2
_QUICK_BYTES = 2**25
_SMALLEST_ENTRY, _MOST_SMALL_ENTRIES = 2**20, 4096  # bytes of text; entries into which small files are gathered
SETTLED_AFTER_S = 2  # a file that changes twice within a clock tick would keep its times

# Given a title and a number of bytes, surrounds some work with a function that reports more bytes as done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def no_progress(_title: str, _total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda _: None)


def cache_folder() -> Place:
    name = os.environ.get("TIERCEL_STORE") or os.environ.get("TIERCEL_HOME") or "~/.tiercel"
    store = locate(os.path.expanduser(name))  # noqa: PTH111 - it may be a URL
    if isinstance(store, OnDisk) and not os.environ.get("TIERCEL_STORE"):
        make_private(store.path)
    return store / "cache"


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


class Draft(NamedTuple):
    """A pair that is being written."""

    idx: Path
    target: Place

    def publish(self, entry: Place, facts: Sequence[object]) -> None:
        """Unless another job was first. The entry is the pair's name, and then the facts."""
        halves = {suffix: self.target.with_suffix(suffix) for suffix in (".bin", ".idx")}
        for suffix, half in halves.items():
            half.take(self.idx.with_suffix(suffix))
        if not entry.create(json.dumps([self.target.name.removesuffix(".idx"), *facts]).encode()):
            for half in halves.values():
                half.delete()


@contextmanager
def new_pair(cache: Place) -> Iterator[Draft]:
    target = cache / "tokens" / f"{secrets.token_hex(16)}.idx"
    with target.scratch() as folder:
        yield Draft(folder / "tokens.idx", target)


@contextmanager
def explaining_failure(source: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_transient(error):
            raise
        cure = "make room, or set TIERCEL_STORE"
        raise InputError(f"cannot cache {source} in {cache_folder()} ({error}); {cure}") from None


class Entry(NamedTuple):
    pair: str  # its name under tokens/
    tokens: int
    probes: Probes
    files: list[Tokenized]

    @classmethod
    def read(cls, place: Place) -> Self | None:
        try:
            pair, tokens, probes, files = json.loads(place.read_bytes())
            return cls(pair, tokens, Probes(*probes), [Tokenized(*file) for file in files])
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise InputError(f"its cached tokens are damaged; delete {place}") from None


class Task(NamedTuple):
    """The making of one entry. Any machine that sees the files and the cache can do it."""

    files: Sequence[File]
    encoding: Encoding
    cache: Place

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def _memo(self) -> Place:
        marks = [
            (str(place), size, *(int(mark) if mark.isdecimal() else mark for mark in (written, touched)))
            for place, (size, written, touched), _ in self.files
        ]
        return self.cache / "digests" / digest_of(marks)

    def _known_digest(self) -> str | None:
        try:
            return self._memo.read_bytes().decode()
        except FileNotFoundError:
            return None

    def _read_digest(self) -> str:
        """Remembered for as long as the files keep their versions, so that a start does not read the corpus again."""
        changed_at = max(int(file.version.touched or 0) for file in self.files) / 1e9
        is_settled, digest = time.time() - changed_at > SETTLED_AFTER_S, hashlib.sha256()
        for file in self.files:
            # Every edition shares this digest, and `_key` adds how the later ones read the names.
            digest.update(f"{data_edition_1.named_format(file.place) or 'text'} {file.size}\n".encode())
            with file.open() as content:
                while block := content.read(2**22):
                    digest.update(block)
        if is_settled:
            self._memo.write(digest.hexdigest().encode())
        return digest.hexdigest()

    def _key(self, content_digest: str, version: int = CACHE_FORMAT) -> str:
        reading, places = self.encoding.reading, [file.place for file in self.files]
        names = [(named_format(place, reading), compression_of(place, reading)) for place in places]
        return digest_of((version, *self.encoding.identity), content_digest, *[names] * (not reading.is_first_edition))

    def _entry_file(self, content_digest: str) -> Place:
        return self.cache / "entries" / f"{self._key(content_digest)}.json"

    def find(self, *, may_read: bool = False) -> Entry | None:
        digest = self._known_digest() or (may_read and self._read_digest())
        return Entry.read(self._entry_file(digest)) if digest else None

    def find_in_format_1(self) -> Place | None:
        """The .idx. That format had one pair for a whole source."""
        digest = self._known_digest()
        return token_cache_1.find_index(self.cache, self._key(digest, token_cache_1.FORMAT)) if digest else None

    def make(self, encode: Encoder, advance: Callable[[int], None]) -> Entry:
        place = self._entry_file(self._known_digest() or self._read_digest())
        if entry := Entry.read(place):
            advance(self.size)
            return entry
        with new_pair(self.cache) as draft:
            files = tokenize(self.files, draft.idx, self.encoding, encode, advance)
            (made,) = _probed(locate(draft.idx))
            draft.publish(place, [made.size, made.probes or Probes(0, 0), files])
        return self.make(encode, lambda _: None)

    def open(self, entry: Entry) -> TokenFile:
        try:
            return replace(TokenFile.open(self.cache / "tokens" / f"{entry.pair}.idx"), probes=entry.probes)
        except InputError as error:
            place = self._entry_file(self._known_digest() or self._read_digest())
            if not place.has_appeared():
                cure = "set TIERCEL_STORE to a bucket, or to a volume that every node mounts there"
                raise InputError(f"the nodes do not share the token cache {self.cache}; {cure}") from None
            raise InputError(f"its cached tokens are damaged ({error}); delete {place}") from None


def _probed(index: Place) -> list[TokenFile]:
    return fingerprints.probe([TokenFile.open(index)], vocabulary=None)[1]


# Does tasks of one encoding, tells its second argument how many more bytes are done, and gives the entries in order.
Tokenizing = Callable[[Sequence[Task], Callable[[int], None]], list[Entry]]


def on_this_machine(tasks: Sequence[Task], advance: Callable[[int], None], processes: int | None = None) -> list[Entry]:
    processes = processes or default_processes(sum(task.size for task in tasks))
    with encoder(tasks[0].encoding, processes, threads := min(processes, len(tasks))) as encode:
        if threads == 1:
            return [task.make(encode, advance) for task in tasks]
        return list(in_order(lambda task: task.make(encode, advance), tasks, threads))


def _split(whole: Task) -> Iterator[Task]:
    # A power of two, so that the same files are gathered when a few more are added.
    least, files, size = max(_SMALLEST_ENTRY, 2 ** (whole.size // _MOST_SMALL_ENTRIES).bit_length()), [], 0
    for file in whole.files:
        files.append(file)
        if (size := size + file.size) >= least:
            yield whole._replace(files=files)
            files, size = [], 0
    if files:
        yield whole._replace(files=files)


def _fingerprint(entries: Sequence[Entry]) -> str:
    return fingerprints.of_text(text.digest for entry in entries for text in entry.files if text.documents)


def count_cached(files: Sequence[File], encoding: Encoding, *, may_read: bool = True) -> tuple[int, str] | None:
    """The tokens and their fingerprint, where they are cached and that takes no time to learn."""
    whole = Task(files, encoding, cache_folder())
    with suppress(OSError):
        if index := whole.find_in_format_1():
            return TokenFile.open(index).size, ""
        tasks, is_quick = list(_split(whole)), may_read and whole.size <= _QUICK_BYTES
        answers = whole.cache.each(lambda task: task.find(may_read=is_quick), tasks)
        if len(found := list(filter(None, takewhile(bool, answers)))) == len(tasks):
            return sum(entry.tokens for entry in found), _fingerprint(found)
    return None


def cached_tokens(
    source: str, files: Sequence[File], encoding: Encoding, progress: Progress, tokenizing: Tokenizing = on_this_machine
) -> PreparedSource:
    """Tokenize those of the files for which that has not been done."""
    whole = Task(files, encoding, cache := cache_folder())
    with explaining_failure(source):
        if index := whole.find_in_format_1():
            old, (pair,) = token_cache_1.read_entry(index), _probed(index)
            return PreparedSource([str(index)], old.fingerprint, pair.size, True, old.documents, opened=[pair])
        found = list(cache.each(Task.find, tasks := list(_split(whole))))
        made = []
        if missing := [task for task, entry in zip(tasks, found, strict=True) if not entry]:
            cache.require_put_if_absent()  # which also makes the folder, before NFS remembers that it is not there
            with progress(f"tokenizing {source}", sum(task.size for task in missing)) as advance:
                made = tokenizing(missing, advance)[::-1]
        entries = [entry or made.pop() for entry in found]
        opened = list(cache.each(lambda pair: Task.open(*pair), zip(tasks, entries, strict=True)))
    require_text(texts := [file for entry in entries for file in entry.files], files)
    return PreparedSource(
        indexes=[str(file.index.place) for file in opened],
        fingerprint=_fingerprint(entries),
        tokens=sum(file.size for file in opened),
        cached=True,
        documents=[text.documents for text in texts],
        opened=opened,
    )
