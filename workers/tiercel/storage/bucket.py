"""S3, Google Cloud Storage and Azure, through obstore."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from tiercel.storage.bucket_clients import client_for, why_keys_will_fail
from tiercel.storage.bucket_errors import DEBUG_SOURCE, errno_of
from tiercel.storage.place import Content, File, Place, Version
from tiercel.storage.retry import with_retries
from tiercel.storage.scratch import scratch_folder

_PART_BYTES, _MOST_PARTS, _PARTS_AT_ONCE = 2**24, 9000, 12
_LONGEST_COPY = 2**32  # bytes that S3 copies in one request
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS|CONNECTION).*")


def _without_secrets(text: str) -> str:
    """Stores quote keys and signed URLs in their refusals."""
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(value) > 3:
            text = text.replace(value, f"${name}")
    return re.sub(r"(://)[^/\s]*@|\?\S*=\S*|<(Error>.*?<Code>)|</Code>.*", r"\1", text, flags=re.DOTALL)


def _version(meta: Any) -> Version:
    return Version(meta["size"], (meta["e_tag"] or "").strip('"'))


def _file(place: Place, meta: Any) -> File:
    return File(place, _version(meta), meta["last_modified"].timestamp())


class InBucket(Place):
    is_remote = True
    READ_AHEAD = 2**22

    @property
    def _bucket(self) -> str:
        return "/".join(self.parts[:3])

    @property
    def _key(self) -> str:
        return self.address[len(self._bucket) + 1 :]

    @contextmanager
    def _asking(self, bytes_in_flight: int = 0) -> Iterator[Any]:
        from obstore import exceptions

        try:
            yield client_for(self._bucket, bytes_in_flight)
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            own_words = {errno.ENXIO: f"there is no bucket {self._bucket}; create it", errno.ENOENT: "No such object"}
            said = " ".join(_without_secrets(str(error).partition(DEBUG_SOURCE)[0]).split())
            number = errno_of(error)
            raise OSError(number, own_words.get(number, said), self.address) from None

    @with_retries
    def read_bytes(self) -> bytes:
        with self._asking() as store:
            return bytes(store.get(self._key).bytes())

    @with_retries
    def read_range(self, start: int, stop: int) -> tuple[bytes, Version]:
        if start >= stop:
            return b"", self.stat().version
        try:
            with self._asking() as store:
                answer = store.get(self._key, options={"range": (start, stop)})
                version = _version(answer.meta)
                return bytes(answer.bytes()), version
        except OSError as error:
            # For a range past the end, S3 answers 416, and Azurite with a reply that obstore refuses.
            if error.errno in (errno.ERANGE, errno.EINVAL) and (file := self.stat()).size <= start:
                return b"", file.version
            raise

    @with_retries
    def stat(self) -> File:
        if self._key:
            with self._asking() as store:
                meta = store.head(self._key)
                is_folder_marker = not meta["size"] and next(store.list(self._key, chunk_size=1), None)
            if not is_folder_marker:
                return _file(self, meta)
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.address)

    @with_retries
    def files(self, after: str = "") -> list[File]:
        offset = (self / after)._key if after else ""
        with self._asking() as store:
            listed = store.list(self._key or None, offset=offset or None).collect()
        listed = [meta for meta in listed if meta["path"] > offset]  # Azurite gives all
        # Consoles and file system drivers mark a folder with an empty object.
        parents = {meta["path"].rpartition("/")[0] for meta in listed}
        folders = {self._key, *parents, *(str(above) for parent in parents for above in PurePosixPath(parent).parents)}
        files = (meta for meta in listed if meta["size"] or meta["path"] not in folders)
        return [_file(InBucket(f"{self._bucket}/{meta['path']}"), meta) for meta in files]

    def _upload(self, content: bytes | Iterator[bytes | memoryview] | Path, size: int) -> None:
        part_bytes = max(_PART_BYTES, size // _MOST_PARTS)
        with self._asking(min(size, _PARTS_AT_ONCE * part_bytes)) as store:
            store.put(self._key, content, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    @with_retries
    def write(self, content: Content) -> None:
        pieces = [content] if isinstance(content, bytes) else content
        size = sum(map(len, pieces))
        self._upload(b"".join(pieces) if size <= _PART_BYTES else iter(pieces), size)

    @with_retries
    def _put_if_absent(self, content: bytes) -> bool:
        with suppress(FileExistsError), self._asking(len(content)) as store:
            return bool(store.put(self._key, content, mode="create"))
        return False

    def extend(self, content: bytes, written: int) -> None:
        self.write(content)

    @with_retries
    def delete(self) -> None:
        with suppress(FileNotFoundError), self._asking() as store:
            store.delete(self._key)

    def delete_all(self) -> None:
        list(self.each(lambda file: file.place.delete(), self.files()))

    def remove_if_empty(self) -> None:
        """A bucket has no folders."""

    @with_retries
    def copy_to(self, target: Place) -> None:
        size = self.stat().size
        if isinstance(target, InBucket) and target._bucket == self._bucket and size <= _LONGEST_COPY:
            with self._asking(min(size, _PARTS_AT_ONCE * _PART_BYTES)) as store:  # the reply comes when it is done
                store.copy(self._key, target._key)
        else:
            super().copy_to(target)

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder()

    @with_retries
    def take(self, local: Path) -> None:
        self._upload(local, local.stat().st_size)
        local.unlink()

    def why_access_will_end(self) -> str | None:
        return why_keys_will_fail(self._bucket)
