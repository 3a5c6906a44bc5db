"""A source as one stream of tokens."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tiercel.spec.sources import source_files
from tiercel.spec.text import read_text

Sample = dict[str, NDArray[np.int64]]  # input_ids, labels and position_ids, each [time]


@dataclass(frozen=True)
class TokenStream:
    tokens: NDArray[np.uint16]
    document_starts: NDArray[np.int64]  # ascending token offsets

    @classmethod
    def from_text(cls, source: str, end_of_document: int) -> "TokenStream":
        """Each file is a document of its UTF-8 bytes. Empty files are not documents."""
        texts = (read_text(file).encode() for file in source_files(source))
        end = np.array([end_of_document], np.uint16)
        documents = [np.concatenate([np.frombuffer(text, np.uint8), end]) for text in texts if text]
        starts = np.cumsum([0, *map(len, documents)])[:-1]
        return cls(np.concatenate([end[:0], *documents]), starts)

    def fingerprint(self) -> str:
        """Depends on the tokens and documents alone: not on file names, nor on how tokens are stored."""
        digest = hashlib.sha256(self.document_starts.astype("<u8").tobytes())
        for start in range(0, len(self.tokens), 2**22):
            digest.update(self.tokens[start : start + 2**22].astype("<u4").tobytes())
        return digest.hexdigest()

    def count_samples(self, seq_length: int) -> int:
        return max(0, len(self.tokens) - 1) // seq_length

    def sample(self, index: int, seq_length: int, *, reset_at_documents: bool) -> Sample:
        start = index * seq_length
        tokens = self.tokens[start : start + seq_length + 1].astype(np.int64)
        positions = np.arange(seq_length)
        if reset_at_documents:
            documents = np.searchsorted(self.document_starts, start + positions, side="right") - 1
            positions -= np.maximum(self.document_starts[documents] - start, 0)
        return {"input_ids": tokens[:-1], "labels": tokens[1:], "position_ids": positions}
