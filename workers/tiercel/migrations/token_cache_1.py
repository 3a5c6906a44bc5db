"""Token cache entries of format 1, each a folder with one .bin/.idx pair for a whole source.

KEY/tokens.bin   and tokens.idx
KEY/entry.json   the tokens' fingerprint, and how many documents each text file had
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

from tiercel.storage import File, Place

FORMAT = 1
INDEX_NAME = "tokens.idx"


class Entry(NamedTuple):
    """What an entry records beside its tokens."""

    fingerprint: str
    documents: list[int]  # in each text file


def find_index(cache: Place, key: str) -> Place | None:
    """Give the .idx of the entry with this key, if the cache has one."""
    index = cache / key / INDEX_NAME
    return index if index.exists() else None


def read_entry(index: Place) -> Entry:
    """Read the description that lies beside an entry's .idx."""
    stored = json.loads((index.parent / "entry.json").read_bytes())
    return Entry(stored["fingerprint"], stored["documents"])


def in_removal_order(files: Iterable[File]) -> list[File]:
    """Put an entry's .idx first, so that a half-removed entry is not found."""
    return sorted(files, key=lambda file: file.place.name != INDEX_NAME)
