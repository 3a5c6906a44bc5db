"""Megatron's .bin/.idx pairs. megatron-core's own classes import torch, and its writer holds the index in memory.

The .bin is the tokens, end to end. The .idx is a header, each sequence's length (int32) and byte offset (int64),
and then the first sequence of each document (int64), closed by the number of sequences.
"""

import hashlib
import mmap
import shutil
import struct
import tempfile
from bisect import bisect_right
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercel.spec.errors import InputError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document entries
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LONGEST_SEQUENCE = 2**31 - 1


class _Arrays(NamedTuple):
    tokens: NDArray[np.integer[Any]]
    offsets: NDArray[np.int64]
    first_sequences: NDArray[np.int64]


@dataclass(frozen=True)
class TokenFile:
    """A checked pair. It is small to pickle, and is mapped into memory on first use."""

    index: Path
    dtype: np.dtype[Any]
    size: int  # tokens
    sequences: int
    documents: int
    has_document_index: bool  # without a whole one, each sequence is a document
    modified: int  # so that a pair that was replaced is mapped anew

    @classmethod
    def open(cls, index: Path) -> "TokenFile":
        tokens = index.with_suffix(".bin")
        try:
            with index.open("rb") as file:
                header = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
                magic, version, code, sequences, entries = _HEADER.unpack(header)
                if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
                    raise InputError(f"{index} is not a Megatron index of integer tokens; write it again")
                _require_size(index, _HEADER.size + 12 * sequences + 8 * entries, "its header", exactly=False)

                def number(at: int, width: int) -> int:
                    file.seek(_HEADER.size + at - width)
                    return int.from_bytes(file.read(width), "little", signed=True) if sequences else 0

                dtype = np.dtype(_TYPES[code])
                end = number(12 * sequences, 8) + number(4 * sequences, 4) * dtype.itemsize
                is_whole = entries > 1 and number(12 * sequences + 8 * entries, 8) == sequences
            _require_size(tokens, end, index.name, exactly=True)
            documents = entries - 1 if is_whole else sequences
            return cls(index, dtype, end // dtype.itemsize, sequences, documents, is_whole, tokens.stat().st_mtime_ns)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None

    @property
    def bin(self) -> Path:
        return self.index.with_suffix(".bin")

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        return _mapped(self).tokens[start:stop].astype(np.int64)

    def document_start(self, document: int) -> int:
        arrays = _mapped(self)
        sequence = arrays.first_sequences[document] if self.has_document_index else document
        return int(arrays.offsets[sequence]) // self.dtype.itemsize if sequence < self.sequences else self.size

    def document_at(self, token: int) -> int:
        # The index's arrays are not aligned, so numpy's own search would first copy all of them.
        return bisect_right(range(self.documents), token, key=self.document_start) - 1

    def check_ids(self, tokens: NDArray[Any], start: int, vocabulary: int) -> None:
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < vocabulary:
            at = int(np.flatnonzero((tokens < 0) | (tokens >= vocabulary))[0])
            raise InputError(
                f"{self.bin}, token {start + at} in document {self.document_at(start + at)}: id {tokens[at]} is "
                f"outside the vocabulary of {vocabulary}; raise model.vocab_size, or name the tokenizer that wrote it"
            )


def _require_size(file: Path, expected: int, witness: str, *, exactly: bool) -> None:
    size = file.stat().st_size
    if size < expected or (exactly and size > expected):
        fault = "is truncated" if size < expected else "does not belong to its index"
        raise InputError(f"{file} {fault}: it ends at byte {size}, and {witness} says {expected}; copy it again")


@lru_cache(maxsize=128)  # each map holds a file descriptor
def _mapped(file: TokenFile) -> _Arrays:
    def memory(path: Path) -> mmap.mmap:
        with path.open("rb") as handle:
            mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        return mapped

    index, entries = memory(file.index), file.documents * file.has_document_index
    return _Arrays(
        np.frombuffer(memory(file.bin), file.dtype, file.size),
        np.frombuffer(index, "<i8", file.sequences, _HEADER.size + 4 * file.sequences),
        np.frombuffer(index, "<i8", entries, _HEADER.size + 12 * file.sequences),
    )


def type_for(vocabulary: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocabulary <= 2**16 else "<i4")


class TokenWriter(ExitStack):
    """Writes a pair in constant memory: the index's three arrays wait in temporary files."""

    def __init__(self, index: Path, dtype: np.dtype[Any]) -> None:
        super().__init__()
        self._index, self._dtype = index, dtype
        self._bin = self.enter_context(index.with_suffix(".bin").open("wb"))
        self._arrays = [self.enter_context(tempfile.TemporaryFile(dir=index.parent)) for _ in range(3)]  # noqa: SIM115
        self._digest = hashlib.sha256()
        self._size = self._indexed = self._sequences = self.documents = 0

    def write(self, tokens: NDArray[Any], ends: NDArray[np.int64]) -> None:
        """`ends` are the offsets in `tokens` at which documents end. A document may span several calls."""
        data = tokens.astype(self._dtype, copy=False).tobytes()
        self._bin.write(data)
        self._digest.update(data)
        self._index_documents(ends + self._size)
        self._size += len(tokens)

    def _index_documents(self, ends: NDArray[np.int64]) -> None:
        if not len(ends):
            return
        # Only the first can be too long for one sequence: the others lie within one call.
        cuts = np.arange(self._indexed, ends[0], _LONGEST_SEQUENCE)
        starts = np.concatenate([cuts, ends[:-1]])
        firsts = self._sequences + np.concatenate([[0], np.arange(len(cuts), len(starts))])
        arrays = (np.diff(starts, append=ends[-1]).astype("<i4"), starts * self._dtype.itemsize, firsts)
        for file, array in zip(self._arrays, arrays, strict=True):
            file.write(array.tobytes())
        self._indexed, self._sequences = int(ends[-1]), self._sequences + len(starts)
        self.documents += len(ends)

    def finish(self) -> str:
        """Write the index, and give the SHA-256 of the tokens followed by it."""
        code = next(code for code, name in _TYPES.items() if np.dtype(name) == self._dtype)
        self._bin.flush()
        with self._index.open("w+b") as index:
            index.write(_HEADER.pack(_MAGIC, 1, code, self._sequences, self.documents + 1))
            for file in self._arrays:
                file.seek(0)
                shutil.copyfileobj(file, index)
            index.write(struct.pack("<q", self._sequences))
            index.seek(0)
            return hashlib.file_digest(index, lambda: self._digest).hexdigest()
