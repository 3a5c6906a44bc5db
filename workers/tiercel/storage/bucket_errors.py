"""Sorts an object store's errors by HTTP status and error code, into the errno that a folder would give."""

import errno
import re

# `errors.is_transient` says which of them are retried: EIO, EAGAIN and EKEYEXPIRED.
# A code counts before its status.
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
# one to a line. Strings are escaped there, so no key or URL can pass for a field.
DEBUG_SOURCE = "\n\nDebug source:\n"
_STATUS = re.compile(r"^ +status: (\d{3}),$", re.MULTILINE)
_CODE = re.compile(r'^ +(?:code: "(\w+)",$|body: (?:Some\(\n +)?".*?<Code>(\w+)</Code>)', re.MULTILINE)
_BROKEN_CONNECTION = re.compile(r"^ *(?:\w+: )?HttpError \{$", re.MULTILINE)


def errno_of(error: Exception) -> int:
    """Give the errno of an error that obstore has raised. One that is not known to pass is final."""
    from obstore.exceptions import AlreadyExistsError, UnauthenticatedError

    fields = str(error).rpartition(DEBUG_SOURCE)[2]
    if (code := _CODE.search(fields)) and (name := code[1] or code[2]) in _ERRNO:
        return _ERRNO[name]
    if isinstance(error, AlreadyExistsError):
        return errno.EEXIST
    if isinstance(error, FileNotFoundError):
        return errno.ENOENT
    if status := _STATUS.search(fields):
        return _ERRNO.get(number := int(status[1]), errno.EIO if number >= 500 else errno.EINVAL)
    if isinstance(error, UnauthenticatedError):  # no request was sent, because the provider could not renew the keys
        return errno.EKEYEXPIRED
    return errno.EIO if _BROKEN_CONNECTION.search(fields) else errno.EINVAL
