"""A bucket as a store: S3, Google Cloud Storage and Azure, through obstore."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from tiercel.storage.bucket_clients import client_for, why_keys_will_fail
from tiercel.storage.place import Content, File, Place, Version
from tiercel.storage.retry import with_retries
from tiercel.storage.scratch import scratch_folder

# Of a multipart upload.
_PART_BYTES = 2**24
_MAX_PARTS = 9000
_PARTS_AT_ONCE = 12

_MAX_COPY_BYTES = 2**32  # that S3 copies in one request


def _version(meta: Any) -> Version:
    return Version(meta["size"], (meta["e_tag"] or "").strip('"'))


def _file(place: Place, meta: Any) -> File:
    return File(place, _version(meta), meta["last_modified"].timestamp())


class InBucket(Place):
    """An object or a prefix in a bucket."""

    is_remote = True
    READ_AHEAD = 2**22

    @property
    def _bucket(self) -> str:
        return "/".join(self.parts[:3])

    @property
    def _key(self) -> str:
        return self.address[len(self._bucket) + 1 :]

    @contextmanager
    def _client(self, bytes_in_flight: int = 0) -> Iterator[Any]:
        """Give the bucket's client, and turn obstore's errors into OSErrors that quote no secret."""
        from obstore import exceptions

        try:
            yield client_for(self._bucket, bytes_in_flight)
        except (exceptions.BaseError, FileNotFoundError, ValueError) as error:
            messages = {errno.ENXIO: f"there is no bucket {self._bucket}; create it", errno.ENOENT: "No such object"}
            message = " ".join(_without_secrets(str(error).partition(_DEBUG_SOURCE)[0]).split())
            number = _errno_of(error)
            raise OSError(number, messages.get(number, message), self.address) from None

    @with_retries
    def read_bytes(self) -> bytes:
        with self._client() as store:
            return bytes(store.get(self._key).bytes())

    @with_retries
    def read_range(self, start: int, stop: int) -> tuple[bytes, Version]:
        if start >= stop:
            return b"", self.stat().version
        try:
            with self._client() as store:
                reply = store.get(self._key, options={"range": (start, stop)})
                version = _version(reply.meta)
                return bytes(reply.bytes()), version
        except OSError as error:
            # For a range past the end, S3 answers 416, and Azurite with a reply that obstore refuses.
            if error.errno in (errno.ERANGE, errno.EINVAL):
                file = self.stat()
                if file.size <= start:
                    return b"", file.version
            raise

    @with_retries
    def stat(self) -> File:
        if self._key:
            with self._client() as store:
                meta = store.head(self._key)
                is_folder_marker = not meta["size"] and next(store.list(self._key, chunk_size=1), None)
            if not is_folder_marker:
                return _file(self, meta)
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.address)

    @with_retries
    def files(self, after: str = "") -> list[File]:
        offset = (self / after)._key if after else ""
        with self._client() as store:
            listed = store.list(self._key or None, offset=offset or None).collect()
        listed = [meta for meta in listed if meta["path"] > offset]  # Azurite ignores the offset
        # Consoles and file system drivers mark a folder with an empty object.
        parents = {meta["path"].rpartition("/")[0] for meta in listed}
        folders = {self._key, *parents, *(str(above) for parent in parents for above in PurePosixPath(parent).parents)}
        files = (meta for meta in listed if meta["size"] or meta["path"] not in folders)
        return [_file(InBucket(f"{self._bucket}/{meta['path']}"), meta) for meta in files]

    def _upload(self, content: bytes | Iterator[bytes | memoryview] | Path, size: int) -> None:
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS)
        with self._client(min(size, _PARTS_AT_ONCE * part_bytes)) as store:
            store.put(self._key, content, chunk_size=part_bytes, max_concurrency=_PARTS_AT_ONCE)

    @with_retries
    def write(self, content: Content) -> None:
        pieces = [content] if isinstance(content, bytes) else content
        size = sum(map(len, pieces))
        self._upload(b"".join(pieces) if size <= _PART_BYTES else iter(pieces), size)

    @with_retries
    def _put_if_absent(self, content: bytes) -> bool:
        with suppress(FileExistsError), self._client(len(content)) as store:
            return bool(store.put(self._key, content, mode="create"))
        return False

    def extend(self, content: bytes, written: int) -> None:
        self.write(content)

    @with_retries
    def delete(self) -> None:
        with suppress(FileNotFoundError), self._client() as store:
            store.delete(self._key)

    def delete_all(self) -> None:
        list(self.each(lambda file: file.place.delete(), self.files()))

    def remove_if_empty(self) -> None:
        """Do nothing: a bucket has no folders."""

    @with_retries
    def copy_to(self, target: Place) -> None:
        size = self.stat().size
        if isinstance(target, InBucket) and target._bucket == self._bucket and size <= _MAX_COPY_BYTES:
            with self._client(min(size, _PARTS_AT_ONCE * _PART_BYTES)) as store:  # the reply comes when it is done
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


# ----- Errors

# The errno that a file system would give, by a store's error code or else by its HTTP status.
# `errors.is_transient` says which of them are retried: EIO, EAGAIN and EKEYEXPIRED.
# S3: https://docs.aws.amazon.com/AmazonS3/latest/API/ErrorResponses.html
# GCS: https://cloud.google.com/storage/docs/xml-api/reference-status
# Azure: https://learn.microsoft.com/rest/api/storageservices/blob-service-error-codes
_ERRNO: dict[str | int, int] = {
    "RequestTimeout": errno.EIO,  # S3, 400: the connection was idle for too long
    "IncompleteBody": errno.EIO,  # S3, 400: the connection broke during an upload
    "InternalError": errno.EIO,  # S3 may send it with 200, when it copies or completes an upload
    "SlowDown": errno.EIO,  # likewise
    "NoSuchUpload": errno.EIO,  # S3, 404: a completion was repeated after a lost reply, so upload again
    "ConditionalRequestConflict": errno.EAGAIN,  # S3, 409: two writes overlapped, and this one may still win
    "OperationAborted": errno.EAGAIN,  # S3, 409
    "NoSuchBucket": errno.ENXIO,  # S3 and GCS, 404
    "ContainerNotFound": errno.ENXIO,  # Azure, 404
    "AccessDenied": errno.EACCES,  # S3 sends it with 200 for a key in a bulk delete
    "ExpiredToken": errno.EKEYEXPIRED,  # S3, 400: the next try has the renewed keys
    "QuotaExceeded": errno.ENOSPC,  # Ceph, 403
    "XMinioAdminBucketQuotaExceeded": errno.ENOSPC,  # MinIO, 400
    401: errno.EACCES,
    403: errno.EACCES,
    404: errno.ENOENT,
    408: errno.EIO,
    409: errno.EAGAIN,
    416: errno.ERANGE,
    429: errno.EIO,
    501: errno.ENOTSUP,
    507: errno.ENOSPC,
}

# obstore has one class for most errors, and no attributes. But it ends each message with the fields of the Rust error,
# one to a line. Strings are escaped there, so no key or URL can be mistaken for a field.
_DEBUG_SOURCE = "\n\nDebug source:\n"
_STATUS = re.compile(r"^ +status: (\d{3}),$", re.MULTILINE)
_CODE = re.compile(r'^ +(?:code: "(\w+)",$|body: (?:Some\(\n +)?".*?<Code>(\w+)</Code>)', re.MULTILINE)
_SECRET_NAME = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS|CONNECTION).*")
_BROKEN_CONNECTION = re.compile(r"^ *(?:\w+: )?HttpError \{$", re.MULTILINE)


def _errno_of(error: Exception) -> int:
    """Give the errno of an error that obstore has raised. An unknown error is not transient."""
    from obstore.exceptions import AlreadyExistsError, UnauthenticatedError

    fields = str(error).rpartition(_DEBUG_SOURCE)[2]
    if code := _CODE.search(fields):
        name = code[1] or code[2]  # from a field, or from the XML body
        if name in _ERRNO:
            return _ERRNO[name]
    if isinstance(error, AlreadyExistsError):
        return errno.EEXIST
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if status := _STATUS.search(fields):
        number = int(status[1])
        return _ERRNO.get(number, errno.EIO if number >= 500 else errno.EINVAL)
    if isinstance(error, UnauthenticatedError):  # no request was sent, because the provider could not renew the keys
        return errno.EKEYEXPIRED
    return errno.EIO if _BROKEN_CONNECTION.search(fields) else errno.EINVAL


def _without_secrets(text: str) -> str:
    """Remove from an error's text the keys and signed URLs that stores quote, and an XML body apart from its code."""
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name) and len(value) > 3:
            text = text.replace(value, f"${name}")
    return re.sub(r"(://)[^/\s]*@|\?\S*=\S*|<(Error>.*?<Code>)|</Code>.*", r"\1", text, flags=re.DOTALL)
