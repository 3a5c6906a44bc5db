"""A source as samples: text that is cut from one stream of tokens, or records that have been packed."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercel.data.packing import PackedSample
from tiercel.data.records import unmarked
from tiercel.data.token_files import TokenFile
from tiercel.runs.manifest import Packing
from tiercel.stores import locate

Sample = dict[str, NDArray[Any]]  # input_ids, labels, position_ids and perhaps loss_mask, each [time]


@cache
def _readers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(64, "samples")


class Dataset:
    """A job's own samples, which any thread may read."""

    @property
    def is_remote(self) -> bool:
        return False

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, position: int) -> Sample:
        raise NotImplementedError

    def take(self, positions: Sequence[int]) -> list[Sample]:
        return list((_readers().map if self.is_remote else map)(self.__getitem__, positions))


def _sample(tokens: NDArray[Any], starts: Sequence[int] | NDArray[Any]) -> Sample:
    """tokens: [time + 1]. Positions count from the last of `starts`."""
    opened_at = np.zeros(len(tokens), np.int64)
    opened_at[starts] = starts
    positions = np.arange(len(tokens)) - np.maximum.accumulate(opened_at)
    return {"input_ids": tokens[:-1], "labels": tokens[1:], "position_ids": positions[:-1]}


def sample_of_records(marked: NDArray[Any], lengths: Sequence[int] | NDArray[Any], seq_length: int) -> Sample:
    """The padding is token 0, and a text of its own."""
    padded = np.pad(marked.astype(np.int64), (0, seq_length + 1 - len(marked)), constant_values=~0)
    ends = np.cumsum(lengths)
    return _sample(unmarked(padded), ends[ends <= seq_length]) | {"loss_mask": padded[1:] >= 0}


class TokenStream:
    def __init__(self, files: Sequence[TokenFile], vocabulary: int) -> None:
        self.files, self._vocabulary = [file for file in files if file.size], vocabulary
        self._tokens_before = [0, *accumulate(file.size for file in self.files)]
        self.documents_before = [0, *accumulate(file.documents for file in self.files)]
        self.size = self._tokens_before[-1]

    def count_samples(self, seq_length: int, *, with_rest: bool = False) -> int:
        """The rest is a last sample that is too short."""
        return (max(0, self.size - 1) + with_rest * (seq_length - 1)) // seq_length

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

    def sample(self, index: int, seq_length: int, *, resets: bool, with_mask: bool) -> Sample:
        start = index * seq_length
        tokens = self.read(start, stop := min(self.size, start + seq_length + 1))
        starts = [begins for _, begins in self.documents(start, stop - 1)] if resets else []
        sample = _sample(np.pad(tokens, (0, seq_length + 1 - len(tokens))), starts)
        return sample | {"loss_mask": np.arange(seq_length) < len(tokens) - 1} if with_mask else sample


class PackedStream:
    """Of one length. Its samples always have resets and a mask."""

    def __init__(self, packing: Packing) -> None:
        self.files = [TokenFile.open(locate(packing.pair))]

    def count_samples(self, seq_length: int, *, with_rest: bool = False) -> int:
        return self.files[0].documents

    def records(self, index: int) -> PackedSample:
        return PackedSample.read(self.files[0], index)

    def sample(self, index: int, seq_length: int, *, resets: bool, with_mask: bool) -> Sample:
        _, lengths, tokens = self.records(index)
        return sample_of_records(tokens, lengths, seq_length)


Stream = TokenStream | PackedStream
