"""Where text that is meant to be held out would be trained on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

from tiercel.stores import File

_COMPARED_BYTES, _MOST_COMPARED = 2**16, 512  # at each end of a file; files
_HELD_OUT_SPLIT = re.compile(r"(^|[-_.])(test|valid|validation|val|dev)([-_.]|$)")
_TRAINING_SPLIT = re.compile(r"(^|[-_.])train([-_.]|$)")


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


def leaks(
    trained: Sequence[tuple[str, list[File]]], validated: Sequence[tuple[str, list[File]]], *, holds_out: bool
) -> Iterator[str]:
    """Each source is a name and its files. With `holds_out`, the end of each trained one is for validation."""
    sources = [*trained, *validated]
    identities = _identities([files for _, files in sources])
    contents, holders = list(map(set, identities)), defaultdict(list)
    for number, content in enumerate(contents):
        for identity in content:
            holders[identity].append(number)
    pairs = {pair for group in set(map(tuple, holders.values())) for pair in combinations(group, 2)}
    for first, second in sorted(pair for pair in pairs if pair[0] < len(trained)):
        shared = contents[first] & contents[second]
        filled = (file for file in sources[first][1] if file.size)
        example = next(file.place for file, known in zip(filled, identities[first], strict=True) if known in shared)
        both = f"{sources[first][0]} and {sources[second][0]} both hold {example.name}"
        if second >= len(trained):
            yield f"{both}, so validation is on text that is trained on."
        elif holds_out and identities[first] != identities[second]:
            yield f"{both}, so one may train on text that the other holds out for validation."
    for name, files in trained:
        names = [file.place.name for file in files]
        others = [each for each in names if not _TRAINING_SPLIT.search(each)]
        if len(others) < len(names) and (split := next(filter(_HELD_OUT_SPLIT.search, others), None)):
            yield f"{name} also trains on {split}, which is named as held out; a glob would leave it out."
