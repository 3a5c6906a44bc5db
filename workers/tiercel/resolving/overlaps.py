"""Held-out files among the training files, as far as their names and sizes tell. `data.overlap` reads the text."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from tiercel.resolving.sources import relative_parts
from tiercel.storage import File, locate

_COMPARED_BYTES, _MOST_COMPARED = 2**16, 512  # at each end of a file; files
_HELD_OUT_SPLIT = re.compile(r"(^|[-_.])(test|testing|valid|validation|val|dev|eval)([-_.]|$)")
_TRAINING_SPLIT = re.compile(r"(^|[-_.])train(ing)?([-_.]|$)")


def real_name(file: File) -> str:
    return str(file.place) if file.place.is_remote else os.path.realpath(str(file.place))


def _identities(sources: Sequence[Sequence[File]]) -> list[list[object]]:
    """One for a file and its links; and for its copies in other sources, known by their size and their ends."""
    holders: dict[int, set[int]] = defaultdict(set)  # by size
    by_name: dict[int, dict[str, File]] = defaultdict(dict)
    for number, files in enumerate(sources):
        for file in files:
            holders[file.size].add(number)
            by_name[file.size][real_name(file)] = file
    identities: dict[str, object] = {}
    for size in sorted(holders, reverse=True):
        alike = by_name[size]
        if size and len(holders[size]) > 1 and 1 < len(alike) <= _MOST_COMPARED - len(identities):
            for name, file in alike.items():
                starts = 0, max(0, size - _COMPARED_BYTES)
                identities[name] = size, *(file.place.read_range(at, at + _COMPARED_BYTES)[0] for at in starts)
    return [[identities.get(name := real_name(file), name) for file in files if file.size] for files in sources]


def shared_file(trained: Sequence[File], validated: Sequence[File]) -> tuple[File, File] | None:
    """Find a validation file that is a training file, a link to one or a copy of one. Give both."""
    sides = [[file for file in files if file.size] for files in (trained, validated)]
    trained_identities, validated_identities = _identities(sides)
    by_identity = dict(zip(trained_identities, sides[0], strict=True))
    for identity, file in zip(validated_identities, sides[1], strict=True):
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
    # A name with both words, as train_test_split has, says nothing.
    others = ([name if not _TRAINING_SPLIT.search(name.lower()) else "_" for name in parts] for parts in paths)
    for parts, unambiguous in zip(paths, others, strict=True):
        if found := split_of(unambiguous, _HELD_OUT_SPLIT):
            return training, "/".join(parts[: found.count("/") + 1])
    return None
