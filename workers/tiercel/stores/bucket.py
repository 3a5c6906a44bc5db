"""S3, Google Cloud Storage and Azure, through obstore. It finds addresses and keys in the environment."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from tiercel.stores.bucket_errors import DEBUG_SOURCE, errno_of
from tiercel.stores.patience import patient
from tiercel.stores.place import Content, File, Place, Version
from tiercel.stores.scratch import scratch_folder

_PART_BYTES, _MOST_PARTS = 2**24, 9000
_LONGEST_COPY = 2**32  # bytes that S3 copies in one request
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS|CONNECTION).*")


@cache
def _client(bucket: str) -> Any:
    from obstore.store import from_url

    # Plain HTTP is only ever used where the environment names such an endpoint. `patient` does the long waiting.
    options: Any = {"allow_http": True, "timeout": timedelta(seconds=60)}
    backoff = {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1), "base": 2}
    retries: Any = {"max_retries": 10, "retry_timeout": timedelta(seconds=3), "backoff": backoff}
    return from_url(bucket, client_options=options, retry_config=retries)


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
    def _asking(self) -> Iterator[Any]:
        from obstore import exceptions

        try:
            yield _client(self._bucket)
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            own_words = {errno.ENXIO: f"there is no bucket {self._bucket}; create it", errno.ENOENT: "No such object"}
            said = " ".join(_without_secrets(str(error).partition(DEBUG_SOURCE)[0]).split())
            number = errno_of(error)
            raise OSError(number, own_words.get(number, said), self.address) from None

    @patient
    def read_bytes(self) -> bytes:
        with self._asking() as store:
            return bytes(store.get(self._key).bytes())

    @patient
    def read_range(self, start: int, stop: int) -> tuple[bytes, Version]:
        try:
            if start < stop:
                with self._asking() as store:
                    answer = store.get(self._key, options={"range": (start, stop)})
                    version = _version(answer.meta)
                    return bytes(answer.bytes()), version
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
        return b"", self.stat().version

    @patient
    def stat(self) -> File:
        if not self._key:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.address)
        with self._asking() as store:
            return _file(self, store.head(self._key))

    @patient
    def files(self, after: str = "") -> list[File]:
        offset = (self / after)._key if after else ""
        with self._asking() as store:
            listed = store.list(self._key or None, offset=offset or None).collect()
        listed = [meta for meta in listed if meta["path"] > offset]  # Azurite gives all
        # Consoles and file system drivers mark a folder with an empty object.
        folders = {self._key, *(meta["path"].rpartition("/")[0] for meta in listed)}
        files = (meta for meta in listed if meta["size"] or meta["path"] not in folders)
        return [_file(InBucket(f"{self._bucket}/{meta['path']}"), meta) for meta in files]

    @patient
    def write(self, content: Content) -> None:
        pieces = [content] if isinstance(content, bytes) else content
        with self._asking() as store:
            is_small = sum(map(len, pieces)) <= _PART_BYTES
            store.put(self._key, b"".join(pieces) if is_small else iter(pieces), chunk_size=_PART_BYTES)

    @patient
    def _put_if_absent(self, content: bytes) -> bool:
        with suppress(FileExistsError), self._asking() as store:
            return bool(store.put(self._key, content, mode="create"))
        return False

    def extend(self, content: bytes, written: int) -> None:
        self.write(content)

    @patient
    def delete(self) -> None:
        with suppress(FileNotFoundError), self._asking() as store:
            store.delete(self._key)

    def delete_all(self) -> None:
        list(self.each(lambda file: file.place.delete(), self.files()))

    def remove_if_empty(self) -> None:
        """A bucket has no folders."""

    @patient
    def copy_to(self, target: Place) -> None:
        if isinstance(target, InBucket) and target._bucket == self._bucket and self.stat().size <= _LONGEST_COPY:
            with self._asking() as store:
                store.copy(self._key, target._key)
        else:
            super().copy_to(target)

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder()

    @patient
    def take(self, local: Path) -> None:
        with self._asking() as store:
            store.put(self._key, local, chunk_size=max(_PART_BYTES, local.stat().st_size // _MOST_PARTS))
        local.unlink()
