"""Writes and locks that a crash leaves nothing to mend in."""

import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiercel.spec.errors import InputError


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hidden_sibling(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")


def write_atomically(path: Path, text: str) -> None:
    draft = hidden_sibling(path, f"{secrets.token_hex(4)}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


@contextmanager
def exclusive_use(folder: Path, busy_message: str, wait_s: float = 0) -> Iterator[None]:
    """Be the folder's only writer, creating it if need be. The kernel lets go when the holder dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = (folder / ".lock").open("a")
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; choose another folder") from None
    with handle:
        deadline = time.monotonic() + wait_s
        while True:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise InputError(busy_message) from None
                time.sleep(0.2)
        yield
