"""Decodes users' text files: UTF-8, or UTF-16 or UTF-32 with a byte-order mark."""

import io
import json
from typing import Protocol

from tiercel.errors import InputError


def encoding_of(beginning: bytes, name: str) -> str:
    """Give the codec for a file that begins so: UTF-8, or what its byte-order mark says. The codec drops the mark."""
    encoding = json.detect_encoding(beginning)
    if encoding.endswith(("-le", "-be")):  # a guess from NULs, which binary files have too
        raise InputError(f"{name}: looks like UTF-16 without a byte-order mark; save it as UTF-8")
    return encoding


def decode_text(content: bytes, name: str) -> str:
    """Decode a file's content, with every line ending in LF. `name` is for the error."""
    encoding = encoding_of(content, name)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: not valid {encoding.upper()}; save it as UTF-8, or if it is not text, check the path"
        ) from None


class Readable(Protocol):
    """A local path, or a file in a store."""

    def read_bytes(self) -> bytes: ...


def read_text(path: Readable) -> str:
    """Read and decode a text file. Any failure is an InputError."""
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
