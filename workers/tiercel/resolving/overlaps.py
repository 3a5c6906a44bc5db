"""Finds held-out files among the training files, by names, sizes and ends. `data.overlap` compares their text."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from tiercel.resolving.sources import relative_parts
from tiercel.storage import File, locate

_COMPARED_BYTES = 2**16  # at each end of a file
_MAX_COMPARED_FILES = 512
_HELD_OUT_SPLIT = re.compile(r"(^|[-_.])(test|testing|valid|validation|val|dev|eval)([-_.]|$)")
_TRAINING_SPLIT = re.compile(r"(^|[-_.])train(ing)?([-_.]|$)")


def real_name(file: File) -> str:
    """Give a file's URL, or its path with symbolic links resolved."""
    return str(file.place) if file.place.is_remote else os.path.realpath(str(file.place))


def _identities(sources: Sequence[Sequence[File]]) -> list[list[object]]:
    """Give each non-empty file of each source a value that it shares with its links and its copies.

    A copy is looked for only in other sources, and is known by its size and its two ends.
    """
    holders: dict[int, set[int]] = defaultdict(set)  # by size
    by_name: dict[int, dict[str, File]] = defaultdict(dict)
    for number, files in enumerate(sources):
        for file in files:
            holders[file.size].add(number)
            by_name[file.size][real_name(file)] = file
    identities: dict[str, object] = {}
    for size in sorted(holders, reverse=True):
        alike = by_name[size]
        if size and len(holders[size]) > 1 and 1 < len(alike) <= _MAX_COMPARED_FILES - len(identities):
            for name, file in alike.items():
                starts = 0, max(0, size - _COMPARED_BYTES)
                identities[name] = size, *(file.place.read_range(at, at + _COMPARED_BYTES)[0] for at in starts)
    names = [[real_name(file) for file in files if file.size] for files in sources]
    return [[identities.get(name, name) for name in own] for own in names]


def shared_file(trained: Sequence[File], validated: Sequence[File]) -> tuple[File, File] | None:
    """Find a validation file that is a training file, a link to one or a copy of one. Give both."""
    trained = [file for file in trained if file.size]
    validated = [file for file in validated if file.size]
    trained_identities, validated_identities = _identities([trained, validated])
    by_identity = dict(zip(trained_identities, trained, strict=True))
    for identity, file in zip(validated_identities, validated, strict=True):
        if identity in by_identity:
            return by_identity[identity], file
    return None


def held_out_split(source: str, files: Sequence[File]) -> tuple[str, str] | None:
    """Find a file or folder that is named as a test or validation split, beside one that is named for training.

    Gives the relative path of each, up to the name that says so.
    """
    named = locate(source)
    paths = [relative_parts(file.place, named) for file in files]

    def split_of(parts: list[str], words: re.Pattern[str]) -> str | None:
        return next(("/".join(parts[: at + 1]) for at, name in enumerate(parts) if words.search(name.lower())), None)

    training = next(filter(None, (split_of(parts, _TRAINING_SPLIT) for parts in paths)), None)
    if not training:
        return None
    for parts in paths:
        # A name with both words, as train_test_split has, says nothing.
        unambiguous = ["_" if _TRAINING_SPLIT.search(name.lower()) else name for name in parts]
        if found := split_of(unambiguous, _HELD_OUT_SPLIT):
            return training, "/".join(parts[: found.count("/") + 1])
    return None
