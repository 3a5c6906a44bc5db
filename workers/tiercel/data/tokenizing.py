"""From text files to a .bin/.idx pair: streamed, on all cores, and the same on any number of them."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercel.data.readers import CHUNK_CHARACTERS, Chunk, read_chunks
from tiercel.data.token_files import TokenWriter, type_for
from tiercel.data.tokenizer import Tokenizer
from tiercel.runs.allowance import usable_cpus, usable_memory
from tiercel.runs.files import sync
from tiercel.spec.errors import InputError

_TASK_CHARACTERS = 8 * CHUNK_CHARACTERS
_BYTES_PER_PROCESS = 2**22  # less is done before a process has started
_MEMORY_PER_PROCESS = 2**30  # one takes 433 MiB, and Ray's head or a server has the rest


class _Tokens(NamedTuple):
    file: Path
    tokens: NDArray[Any]
    ends: NDArray[np.int64]  # of documents


@dataclass(frozen=True)
class Encoding:
    """Everything that decides which tokens a text becomes."""

    tokenizer: Tokenizer
    end_of_document: int
    text_key: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return type_for(max(self.tokenizer.vocabulary, self.end_of_document + 1))

    def encode(self, chunk: Chunk) -> _Tokens:
        tokens, lengths = self.tokenizer.encode(chunk.documents(self.text_key))
        # An empty document is left out.
        ends = np.cumsum([n for n in lengths if (n or chunk.continues) and not chunk.is_open], dtype=np.int64)
        closed = np.insert(tokens.astype(self.dtype), ends, self.end_of_document)
        return _Tokens(chunk.file, closed, ends + np.arange(1, len(ends) + 1))


class Tokenized(NamedTuple):
    fingerprint: str
    documents: list[int]  # in each file


def default_processes(text_bytes: int) -> int:
    if (worth_starting := text_bytes // _BYTES_PER_PROCESS) < 2:
        return 1
    return max(1, min(worth_starting, usable_cpus(), usable_memory() // _MEMORY_PER_PROCESS))


def tokenize(
    files: Sequence[Path], index: Path, encoding: Encoding, advance: Callable[[int], None], processes: int | None = None
) -> Tokenized:
    """`advance` is told how many more bytes have been read."""
    if processes is None:
        processes = default_processes(sum(file.stat().st_size for file in files))
    chunks = (chunk for file in files for chunk in read_chunks(file, encoding.text_key, encoding.tokenizer, advance))
    documents = dict.fromkeys(files, 0)
    with TokenWriter(index, encoding.dtype) as writer:
        for part in _in_parallel(chunks, encoding, processes) if processes > 1 else map(encoding.encode, chunks):
            writer.write(part.tokens, part.ends)
            documents[part.file] += len(part.ends)
        return Tokenized(writer.finish(), list(documents.values()))


def tokenize_to(
    prefix: Path, files: Sequence[Path], encoding: Encoding, advance: Callable[[int], None], processes: int | None
) -> Path:
    """Write a new pair, whole or not at all, and give its .idx."""
    index = prefix.with_suffix(".idx") if prefix.suffix in (".bin", ".idx") else Path(f"{prefix}.idx")
    if index.exists():
        raise InputError(f"{index} exists, and a run may be using it; delete it, or choose another prefix")
    try:
        index.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{index.name}.", dir=index.parent) as draft:
            tokenize(files, Path(draft, "tokens.idx"), encoding, advance, processes)
            for suffix in (".bin", ".idx"):
                sync(Path(draft, f"tokens{suffix}"))
                Path(draft, f"tokens{suffix}").rename(index.with_suffix(suffix))
    except OSError as error:
        raise InputError(f"cannot write {index}: {error.strerror}; choose another prefix") from None
    return index


def _tasks(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    task, size = [], 0
    for chunk in chunks:
        task.append(chunk)
        if (size := size + sum(map(len, chunk.texts)) + 64) >= _TASK_CHARACTERS:
            yield task
            task, size = [], 0
    yield task


def _in_parallel(chunks: Iterable[Chunk], encoding: Encoding, processes: int) -> Iterator[_Tokens]:
    """In order, reading only a little ahead."""
    pending: deque[Future[list[_Tokens]]] = deque()
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start, (encoding,)) as pool:
        for task in _tasks(chunks):
            pending.append(pool.submit(_encode, task))
            if len(pending) > 2 * processes:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


_encoding: Encoding  # of a process in the pool


def _start(encoding: Encoding) -> None:
    global _encoding
    _encoding = encoding
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the other cores have processes of their own
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()


def _encode(task: list[Chunk]) -> list[_Tokens]:
    return [_encoding.encode(chunk) for chunk in task]


def die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
