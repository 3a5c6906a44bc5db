"""The files of a checkpoint of format 1, and their checksums. Unlike `checkpoint_1`, this needs no torch."""

import hashlib
from collections.abc import Iterable
from typing import Any

from tiercel.errors import Damaged
from tiercel.storage import File, Place

CHECKSUMS = "checksums.json"  # each file's size and SHA-256
TENSORS = ".metadata"  # torch's list of the tensors
STATE = "common.pt"


def is_checkpoint(files: Iterable[File]) -> bool:
    """Tell whether files that name no attempt are a checkpoint, as opposed to, say, a person's notes."""
    return any(file.place.name in (CHECKSUMS, TENSORS, STATE) for file in files)


def as_index(stored: dict[str, Any]) -> dict[str, Any]:
    """Turn the content of checksums.json into an index, with each file's size in `files` and hash in `checksums`."""
    return {
        "files": {name: size for name, (size, _) in stored.items()},
        "checksums": {name: sha256 for name, (_, sha256) in stored.items()},
    }


def verify(folder: Place, index: dict[str, Any], rank: int, ranks: int) -> None:
    """Hash one rank's share of the files, and the two pickles that every rank reads. Raise Damaged at a mismatch."""
    own = {*sorted(index["files"])[rank::ranks], TENSORS, STATE}
    for name in sorted(own & index["files"].keys()):
        with (folder / name).stat().open() as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != index["checksums"][name]:
                raise Damaged(str(folder), f"{name} does not match its checksum")
