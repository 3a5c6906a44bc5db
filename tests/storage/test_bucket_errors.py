"""The real client's errors, from a loopback server that gives the replies which the providers document."""

import errno
import secrets
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.stores import s3_env
from tiercel.errors import is_transient
from tiercel.storage import locate, retry

# Keys that hold what an error's text might be searched for.
MISLEADING = "NoSuchBucket <Code>SlowDown 403 Forbidden status: 404, part-416"
CUT_SHORT = "a reply that ends before its length"


def error(status, code):
    return status, f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>It failed.</Message></Error>'


@pytest.fixture
def s3(use_env):
    """A bucket whose server gives its `replies` in turn, and the last one from then on."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = server.replies.pop(0) if server.replies[1:] else server.replies[0]
            if reply is None:  # the connection closes with no reply
                return
            status, body = reply
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + (body == CUT_SHORT)))
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("ETag", '"1"')
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body.encode())

        do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        use_env(s3_env(f"http://127.0.0.1:{server.server_port}"))
        server.bucket = locate(f"s3://test-{secrets.token_hex(4)}")
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        (error(400, "RequestTimeout"), errno.EIO),
        (error(400, "InvalidArgument"), errno.EINVAL),
        (error(400, "ExpiredToken"), errno.EKEYEXPIRED),
        (error(301, "PermanentRedirect"), errno.EINVAL),
        (error(403, "SignatureDoesNotMatch"), errno.EACCES),
        (error(404, "NoSuchKey"), errno.ENOENT),
        (error(404, "NoSuchBucket"), errno.ENXIO),
        (error(409, "OperationAborted"), errno.EAGAIN),
        pytest.param(error(503, "ServiceUnavailable"), errno.EIO, marks=pytest.mark.slow),
        pytest.param(error(507, "XMinioStorageFull"), errno.ENOSPC, marks=pytest.mark.slow),
    ],
)
def test_an_error_is_sorted_by_status_and_code_whatever_the_key(s3, monkeypatch, reply, number):
    monkeypatch.setattr(retry, "_retry_for_s", 0)
    s3.replies = [reply]
    with pytest.raises(OSError, match="part-416") as caught:
        (s3.bucket / MISLEADING).read_range(0, 10)
    assert caught.value.errno == number


@pytest.mark.parametrize(
    "reply", [error(400, "RequestTimeout"), error(409, "ConditionalRequestConflict"), error(500, "InternalError"), None]
)
def test_a_lone_writer_wins_its_claim_after_a_transient_error(s3, reply):
    s3.replies = [reply, (200, "")]
    assert (s3.bucket / "lease").create(b"mine")


@pytest.mark.parametrize("reply", [error(412, "PreconditionFailed"), error(409, "BlobAlreadyExists")])
def test_a_name_that_is_taken_loses_the_claim(s3, reply):
    s3.replies = [reply, (200, "theirs")]
    assert not (s3.bucket / "lease").create(b"mine")


@pytest.mark.slow
@pytest.mark.parametrize("reply", [None, (200, CUT_SHORT)])
def test_a_broken_connection_is_transient(s3, monkeypatch, reply):
    monkeypatch.setattr(retry, "_retry_for_s", 0)
    s3.replies = [reply, None]
    with pytest.raises(OSError, match="key") as caught:
        (s3.bucket / "key").read_bytes()
    assert is_transient(caught.value)


def test_an_upload_whose_completion_is_not_found_is_made_again(s3):
    begun = 200, "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
    completed = 200, "<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>"
    gone = error(404, "NoSuchUpload")  # to the completion, and to the abort that follows
    upload = [begun, (200, ""), (200, "")]
    s3.replies = [*upload, gone, gone, *upload, completed, error(400, "Unexpected")]
    (s3.bucket / "large").write([bytes(2**24), b"1"])
    assert s3.replies == [error(400, "Unexpected")]


def test_a_missing_right_to_delete_and_a_key_that_cannot_be_listed_are_final(s3):
    s3.replies = [(200, "<DeleteResult><Error><Key>a</Key><Code>AccessDenied</Code><Message/></Error></DeleteResult>")]
    with pytest.raises(PermissionError):
        (s3.bucket / "a").delete()
    entry = "<Key>a//b</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
    s3.replies = [(200, f"<ListBucketResult><Contents>{entry}</Contents></ListBucketResult>")]
    with pytest.raises(OSError, match="a//b") as caught:
        (s3.bucket / "a").files()
    assert not is_transient(caught.value)


def test_the_providers_proxy_and_timeout_are_honoured(s3, use_env, monkeypatch):
    monkeypatch.setattr(retry, "_retry_for_s", 0)
    s3.replies = [(200, "through the proxy")]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_env(s3_env(f"http://127.0.0.1:{silent.getsockname()[1]}") | {"AWS_TIMEOUT": "5ms"})
        # The default timeout leaves no time for a retry. How many fit after a short one depends on the random backoff.
        with pytest.raises(OSError, match=r"after [1-9]\d* retries"):
            locate("s3://direct/key").read_bytes()
        use_env({"AWS_PROXY_URL": f"http://127.0.0.1:{s3.server_port}", "AWS_TIMEOUT": "1m"})
        assert (s3.bucket / "key").read_bytes() == b"through the proxy"


@pytest.mark.parametrize(("seconds_per_try", "tries"), [(0, 8), (5, 2), (600, 2)])
def test_a_request_is_tried_for_ten_seconds_and_a_long_transfer_again(monkeypatch, seconds_per_try, tries):
    clock, failures = [0], []
    monkeypatch.setattr(retry, "_retry_for_s", 10)
    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=lambda _: None))

    @retry.with_retries
    def fail():
        clock[0] += seconds_per_try
        failures.append(OSError(errno.EIO, "no reply"))
        raise failures[-1]

    with pytest.raises(OSError, match="no reply"):
        fail()
    assert len(failures) == tries
