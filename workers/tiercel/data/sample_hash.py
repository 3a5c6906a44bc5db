"""A step's `data_hash`. It is a sum over the samples, so each rank hashes its own, and no layout changes it."""

import hashlib
from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray


def hash_samples(samples: Iterable[NDArray[Any]], first_index: int = 0) -> int:
    """Sum the hashes of consecutive samples, each [seq_length + 1], which begin at that index of their global batch."""
    total = 0
    for index, tokens in enumerate(samples, first_index):
        digest = hashlib.sha256(index.to_bytes(4, "little") + tokens.astype("<u4").tobytes()).digest()
        total += int.from_bytes(digest[:8], "big")
    return total


def data_hash(sums: Iterable[int]) -> str:
    """Combine the results of `hash_samples` that cover a global batch, as 16 hex digits."""
    return f"{sum(sums) % 2**64:016x}"
