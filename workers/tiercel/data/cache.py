"""The token cache under TIERCEL_HOME. An entry's name follows from the text's content and its encoding."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from tiercel.data.tokenizing import Encoding, tokenize
from tiercel.runs.files import hidden_sibling, sync, write_atomically
from tiercel.spec.errors import InputError
from tiercel.spec.sources import file_format

CACHE_FORMAT = 1
_QUICK_BYTES = 2**25
_SETTLED_AFTER_S = 2  # a file that changes twice within a clock tick would keep its times

# Given a title and a number of bytes, surrounds some work with a function that reports more bytes as done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]


def no_progress(_title: str, _total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda _: None)


class Entry(NamedTuple):
    index_file: Path
    fingerprint: str
    documents: list[int]  # in each of the source's files

    @classmethod
    def beside(cls, index: Path) -> "Entry":
        return cls(index, **json.loads(index.with_name("entry.json").read_bytes()))


def cache_folder() -> Path:
    return Path(os.environ.get("TIERCEL_HOME") or "~/.tiercel").expanduser().absolute() / "cache"


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]


def _stamp(files: Sequence[Path]) -> tuple[str, float]:
    """What changes whenever a file does, and when that last happened."""
    stats = [file.stat() for file in files]
    marks = [(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in zip(files, stats, strict=True)]
    return _digest(marks), max(stat.st_ctime for stat in stats)


def _content_digest(source: str, files: Sequence[Path], progress: Progress) -> str:
    """Remembered for as long as the files keep their stamp, so that a start does not read the corpus again."""
    stamp, changed_at = _stamp(files)
    memo = cache_folder() / "digests" / stamp
    if memo.exists():
        return memo.read_text()
    is_settled, digest = time.time() - changed_at > _SETTLED_AFTER_S, hashlib.sha256()
    with progress(f"reading {source}", sum(file.stat().st_size for file in files)) as advance:
        for file in files:
            digest.update(f"{file_format(file)} {file.stat().st_size}\n".encode())
            with file.open("rb") as content:
                while block := content.read(2**22):
                    digest.update(block)
                    advance(len(block))
    if is_settled:
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(memo, digest.hexdigest())
    return digest.hexdigest()


@contextmanager
def _turn(entry: Path) -> Iterator[None]:
    """Wait for any other job that is making this entry."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with hidden_sibling(entry, "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _entry_folder(content_digest: str, encoding: Encoding) -> Path:
    settings = (CACHE_FORMAT, encoding.tokenizer.fingerprint, encoding.end_of_document, encoding.text_key)
    return cache_folder() / _digest(settings, content_digest)


def find_cached(files: Sequence[Path], encoding: Encoding) -> Entry | None:
    """Only where that takes no time."""
    is_known = (cache_folder() / "digests" / _stamp(files)[0]).exists()
    if not is_known and sum(file.stat().st_size for file in files) > _QUICK_BYTES:
        return None
    with suppress(OSError):
        return Entry.beside(_entry_folder(_content_digest("", files, no_progress), encoding) / "tokens.idx")
    return None


def cached_tokens(
    source: str, files: Sequence[Path], encoding: Encoding, progress: Progress, processes: int | None = None
) -> Entry:
    """Tokenize the files, unless that has been done. An entry appears only when it is whole."""
    try:
        stamp, _ = _stamp(files)
        entry = _entry_folder(_content_digest(source, files, progress), encoding)
        with nullcontext() if entry.exists() else _turn(entry):
            if not entry.exists():
                with (
                    _drafted(entry) as draft,
                    progress(f"tokenizing {source}", sum(f.stat().st_size for f in files)) as advance,
                ):
                    result = tokenize(files, draft / "tokens.idx", encoding, advance, processes)
                    (draft / "entry.json").write_text(json.dumps(result._asdict()))
                    if _stamp(files)[0] != stamp:
                        raise InputError(f"{source} changed while it was read; wait until it is complete")
        return Entry.beside(entry / "tokens.idx")
    except OSError as error:
        raise InputError(
            f"cannot cache {source} in {cache_folder()} ({error}); make room, or set TIERCEL_HOME"
        ) from None


@contextmanager
def _drafted(entry: Path) -> Iterator[Path]:
    draft = hidden_sibling(entry, "partial")
    shutil.rmtree(draft, ignore_errors=True)  # what a killed job left
    draft.mkdir()
    try:
        yield draft
        for file in draft.iterdir():
            sync(file)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
