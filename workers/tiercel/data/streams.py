"""A source as one stream of tokens, over one or more token files."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tiercel.data.token_files import TokenFile

Sample = dict[str, NDArray[np.int64]]  # input_ids, labels and position_ids, each [time]


class TokenStream:
    def __init__(self, files: Sequence[TokenFile], vocabulary: int) -> None:
        self.files, self._vocabulary = [file for file in files if file.size], vocabulary
        self._tokens_before = [0, *accumulate(file.size for file in self.files)]
        self.documents_before = [0, *accumulate(file.documents for file in self.files)]
        self.size = self._tokens_before[-1]

    def count_samples(self, seq_length: int) -> int:
        return max(0, self.size - 1) // seq_length

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Each file that holds some of these tokens, with their range in it."""
        for part in range(bisect_right(self._tokens_before, start) - 1, bisect_right(self._tokens_before, stop - 1)):
            before = self._tokens_before[part]
            yield part, max(0, start - before), min(self.files[part].size, stop - before)

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        pieces = []
        for part, first, end in self._parts(start, stop):
            pieces.append(self.files[part].read(first, end))
            self.files[part].check_ids(pieces[-1], first, self._vocabulary)
        return np.concatenate(pieces)

    def documents(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Each document among these tokens: its number in the source, and where it begins, counted from `start`."""
        for part, first, end in self._parts(start, stop):
            file = self.files[part]
            for document in range(file.document_at(first), file.documents):
                if (begins := file.document_start(document)) >= end:
                    break
                yield self.documents_before[part] + document, max(0, self._tokens_before[part] + begins - start)

    def sample(self, index: int, seq_length: int, *, reset_at_documents: bool) -> Sample:
        return self.stretch(index * seq_length, seq_length, reset_at_documents=reset_at_documents)

    def stretch(self, start: int, seq_length: int, *, reset_at_documents: bool) -> Sample:
        tokens, opened_at = self.read(start, start + seq_length + 1), np.zeros(seq_length, np.int64)
        if reset_at_documents:
            begins = [begins for _, begins in self.documents(start, start + seq_length)]
            opened_at[begins] = begins
        positions = np.arange(seq_length) - np.maximum.accumulate(opened_at)
        return {"input_ids": tokens[:-1], "labels": tokens[1:], "position_ids": positions}
