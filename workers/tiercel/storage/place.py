"""What Tiercel asks of a store. Every failure is an OSError."""

import errno
import io
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from tiercel.errors import InputError
from tiercel.storage.parallel import in_order

Content = bytes | Sequence[bytes | memoryview]
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class Version(NamedTuple):
    """Differs whenever a file's content does, and sometimes when it does not."""

    size: int
    written: str
    touched: str = ""  # also changes with its permissions and links


class File(NamedTuple):
    place: "Place"
    version: Version
    time: float = 0.0  # when it was written, for people; nothing depends on it

    @property
    def size(self) -> int:
        return self.version.size

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self), self.place.READ_AHEAD)


@dataclass(frozen=True)
class Place(ABC):
    """A file, or all that lies under a name. Writes are atomic and durable, and make the folders that they need."""

    address: str  # an absolute path, or a URL

    is_remote: ClassVar[bool]
    READ_AHEAD: ClassVar[int]  # bytes

    def __str__(self) -> str:
        return self.address

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.address.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.address.rpartition("/")[0] or "/")

    @property
    def parts(self) -> list[str]:
        """To sort by, so that a folder and its copy in a bucket have one order."""
        return self.address.split("/")

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]  # noqa: PTH122 - pathlib takes ten times as long

    def with_suffix(self, suffix: str) -> Self:
        return type(self)(self.address.removesuffix(self.suffix) + suffix)

    def each(self, work: Callable[[ItemT], ResultT], items: Iterable[ItemT]) -> Iterator[ResultT]:
        """`map` for small requests to this store, side by side where each has to wait for a network."""
        return in_order(work, items, 32) if self.is_remote else map(work, items)

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def read_range(self, start: int, stop: int) -> tuple[bytes, Version]:
        """Fewer bytes where the file ends sooner."""

    @abstractmethod
    def stat(self) -> File: ...

    def exists(self) -> bool:
        """As a file."""
        try:
            return bool(self.stat())
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return False

    def has_appeared(self) -> bool:
        """`exists`, for a name that another machine may be about to write."""
        return self.exists()

    @abstractmethod
    def files(self, after: str = "") -> list[File]:
        """All under this name, at any depth and in no order; with `after`, those whose names sort after it."""

    @abstractmethod
    def write(self, content: Content) -> None: ...

    @abstractmethod
    def _put_if_absent(self, content: bytes) -> bool: ...

    def create(self, content: bytes) -> bool:
        """Write, unless the name is taken by other content. The same content is a first try whose answer was lost."""
        if self._put_if_absent(content):
            return True
        try:
            return self.read_bytes() == content
        except FileNotFoundError:
            return False

    def require_put_if_absent(self) -> None:
        """Of the store that holds this folder."""
        probe = self / f".probe-{secrets.token_hex(8)}"
        try:
            is_honoured = probe.create(b"first") and not probe.create(b"second")
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            is_honoured = False
        probe.delete()
        if not is_honoured:
            raise InputError(
                f"{self} is in a store that ignores or lacks put-if-absent, so two drivers could write one run; use "
                "S3, MinIO, Google Cloud Storage, Azure, or a file system with hard links"
            )

    @abstractmethod
    def extend(self, content: bytes, written: int) -> None:
        """Let the file grow to `content`, of which it has the first `written` bytes. Only for what people read."""

    @abstractmethod
    def delete(self) -> None:
        """The file, if there is one."""

    @abstractmethod
    def delete_all(self) -> None: ...

    @abstractmethod
    def remove_if_empty(self) -> None: ...

    def copy_to(self, target: "Place") -> None:
        """Of a file that never changes."""
        with target.scratch() as scratch:
            with self.stat().open() as source, (copy := scratch / "copy").open("wb") as content:
                content.writelines(iter(lambda: source.read(2**24), b""))
            target.take(copy)

    @abstractmethod
    def scratch(self) -> AbstractContextManager[Path]:
        """A passing local folder, from which `take` is cheap."""

    @abstractmethod
    def take(self, local: Path) -> None:
        """Move a file here from `scratch`."""

    def why_access_will_end(self) -> str | None:
        """Give the reason, if this process is about to lose its access to the store."""
        return None


class _Reader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        content, version = self._file.place.read_range(self._position, self._position + len(buffer))
        if version[:2] != self._file.version[:2]:
            raise InputError(f"{self._file.place} changed while it was read; wait until it is complete")
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
