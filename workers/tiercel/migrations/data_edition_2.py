"""Data edition 2, of runs that began with 0.2.0: a folder's doubtful files are left out, where edition 3 refuses it.

Editions 1 and 2 also hold out each source's end. The code that does so asks `DataSpec.spreads_held_out`.
"""

import re
from collections.abc import Sequence

from tiercel.resolving import folders
from tiercel.spec.data import Reading
from tiercel.storage import File, Place

_BESIDE_RECORDS = re.compile(r".*\.(md|rst|py|sh|ipynb|ya?ml|toml|lock|log|png|jpe?g|svg|gif|pdf)")


def left_out_files(found: Sequence[Place], reading: Reading) -> dict[Place, str]:
    """Find the files of a folder or a glob that this edition does not read, and say what each is."""
    left_out = {file: "unfinished" for file in found if folders.is_unfinished(file)}
    left_out |= folders.side_files([file for file in found if file not in left_out], reading)
    data = [file for file in found if file not in left_out]
    if not folders.is_plain_text(data, reading):
        left_out |= {file: "not data" for file in data if _BESIDE_RECORDS.fullmatch(file.name.lower())}
    return left_out


def without_pointers(files: Sequence[File], pointers: Sequence[Place]) -> list[File]:
    """Leave out the Git LFS pointers, and both halves of a .bin/.idx pair of which either is one."""
    left_out = set(pointers)
    for pointer in pointers:
        if pointer.suffix in (".bin", ".idx"):
            left_out |= {pointer.with_suffix(".bin"), pointer.with_suffix(".idx")}
    return [file for file in files if file.place not in left_out]
