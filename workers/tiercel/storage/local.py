"""A folder as a store. obstore's local store neither calls fsync nor tells a full disk from any other error."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from tiercel.storage.place import Content, File, Place, Version
from tiercel.storage.retry import with_retries
from tiercel.storage.scratch import scratch_folder


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _make_folder(folder: Path) -> None:
    """Create a folder and any missing parents, and fsync each new entry."""
    try:
        with suppress(FileExistsError):
            folder.mkdir()
            _sync(folder.parent)
    except FileNotFoundError:
        _make_folder(folder.parent)
        _make_folder(folder)


def _version(status: os.stat_result) -> Version:
    return Version(status.st_size, str(status.st_mtime_ns), str(status.st_ctime_ns))


def _file(place: Place, status: os.stat_result) -> File:
    return File(place, _version(status), status.st_mtime)


class OnDisk(Place):
    """A file or a folder in a local or network file system."""

    is_remote = False
    READ_AHEAD = 2**16

    @cached_property
    def path(self) -> Path:
        """Give the address as a `Path`."""
        return Path(self.address)

    @with_retries
    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    @with_retries
    def read_range(self, start: int, stop: int) -> tuple[bytes, Version]:
        descriptor = os.open(self.address, os.O_RDONLY)  # none stays open, so a source may have any number of files
        try:
            return os.pread(descriptor, stop - start, start), _version(os.fstat(descriptor))
        finally:
            os.close(descriptor)

    @with_retries
    def stat(self) -> File:
        status = self.path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.address)
        return _file(self, status)

    @with_retries
    def has_appeared(self) -> bool:
        """Look for the name in its folder's listing.

        NFS remembers for up to a minute that a name was not found, but reads a changed folder anew.
        """
        try:
            return self.name in os.listdir(self.parent.address)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return False

    def files(self, after: str = "") -> list[File]:
        return self._files(after) if self.has_appeared() else []

    @with_retries
    def _files(self, after: str = "") -> list[File]:
        found: list[File] = []
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.address) as entries:
            for entry in entries:
                if entry.name <= after:
                    continue
                with suppress(FileNotFoundError):  # it has just been deleted
                    place = self / entry.name
                    found += place._files() if entry.is_dir() else [_file(place, entry.stat())]
        return found

    @contextmanager
    def _draft(self, content: Content) -> Iterator[Path]:
        """Write and fsync a temporary file beside this one, for the caller to rename or link into place."""
        draft = self.path.with_name(f".{self.name}.{secrets.token_hex(4)}.partial")
        try:
            file = draft.open("xb")
        except FileNotFoundError:
            _make_folder(draft.parent)
            file = draft.open("xb")
        try:
            with file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
            yield draft
            _sync(draft.parent)
        finally:
            draft.unlink(missing_ok=True)

    @with_retries
    def write(self, content: Content) -> None:
        with self._draft(content) as draft:
            draft.replace(self.path)

    @with_retries
    def _put_if_absent(self, content: bytes) -> bool:
        with self._draft(content) as draft:
            try:
                self.path.hardlink_to(draft)
            except FileExistsError:
                return False
            except PermissionError:  # how Linux says that there are no hard links
                raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP), self.address) from None
        return True

    @with_retries
    def extend(self, content: bytes, written: int) -> None:
        if not written:
            _make_folder(self.path.parent)
        with self.path.open("r+b" if written else "wb") as file:
            file.seek(written)
            file.write(content[written:])

    @with_retries
    def delete(self) -> None:
        self.path.unlink(missing_ok=True)

    def delete_all(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def copy_to(self, target: Place) -> None:
        if isinstance(target, OnDisk):
            with suppress(OSError):  # another file system, or a retry
                _make_folder(target.path.parent)
                target.path.hardlink_to(self.path)
                return
        super().copy_to(target)

    def scratch(self) -> AbstractContextManager[Path]:
        _make_folder(self.path.parent)
        return scratch_folder(self.path.parent)

    def take(self, local: Path) -> None:
        _make_folder(self.path.parent)
        _sync(local)
        local.replace(self.path)
        _sync(self.path.parent)
