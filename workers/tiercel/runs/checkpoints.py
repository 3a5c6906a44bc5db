"""A checkpoint folder's checksums, and the choice of the one to resume."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tiercel.runs.attempt import RunFailed
from tiercel.runs.files import sync
from tiercel.runs.folder import RunFolder

_CHECKSUMS = "checksums.json"

Checksums = dict[str, tuple[int, str]]  # by file name: bytes, SHA-256


class Damage(NamedTuple):
    step: int
    reason: str


def checksum(file: Path) -> tuple[int, str]:
    with file.open("rb") as content:
        return file.stat().st_size, hashlib.file_digest(content, "sha256").hexdigest()


def seal(draft: Path, known: Checksums) -> None:
    """List every file. Each rank has already summed what it wrote."""
    for file in draft.iterdir():
        if file.name not in known:
            sync(file)
            known[file.name] = checksum(file)
    (draft / _CHECKSUMS).write_text(json.dumps(known, separators=(",", ":"), sort_keys=True))
    sync(draft / _CHECKSUMS)
    sync(draft)


def find_damage(checkpoint: Path) -> str | None:
    """Reads all of it. A disk that merely fails to answer raises instead."""

    def fault(name: str) -> str | None:
        (size, digest), file = expected[name], checkpoint / name
        if not file.is_file():
            return f"{name} is missing"
        if file.stat().st_size != size:
            return f"{name} has {file.stat().st_size} bytes instead of {size}"
        return None if checksum(file)[1] == digest else f"{name} does not match its checksum"

    try:
        expected: Checksums = json.loads((checkpoint / _CHECKSUMS).read_bytes())
        with ThreadPoolExecutor(16) as readers:
            return next(filter(None, readers.map(fault, expected)), None)
    except FileNotFoundError:
        return f"{_CHECKSUMS} is missing"
    except (ValueError, TypeError):
        return f"{_CHECKSUMS} is not valid"


def newest_whole(folder: RunFolder, *, has_saved: bool) -> tuple[int, list[Damage]]:
    """The step to resume, and the newer checkpoints that are damaged. Never 0 for a run that `has_saved`."""
    damaged: list[Damage] = []
    for step in reversed(folder.checkpoint_steps()):
        if not (reason := find_damage(folder.checkpoint(step))):
            return step, damaged
        damaged.append(Damage(step, reason))
    if damaged or has_saved:
        faults = "; ".join(f"step {step}: {reason}" for step, reason in damaged) or "none is left"
        raise RunFailed(
            f"every checkpoint in {folder.path} is damaged ({faults}); restore one, or use a new run folder"
        )
    return 0, []
