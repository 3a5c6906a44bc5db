"""One contract, held against a folder, MinIO and Azurite."""

import errno
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.stores import ACCESS_KEY, BadLink, Garage, s3_env
from tests.support import wait_for
from tiercel.errors import InputError, is_transient
from tiercel.storage import locate, retry
from tiercel.storage.scratch import scratch_folder

every_store = pytest.mark.parametrize(
    "store", ["folder", "s3", pytest.param("az", marks=pytest.mark.thorough)], indirect=True
)


@every_store
def test_put_get_list_copy_and_delete(store, tmp_path):
    names = ["a/1", "a/2 naïve#1%20+[x]", "a/deep/3", "ab"]
    for name in names:
        (store / name).write([name.encode(), memoryview(b"!")])
    assert sorted(str(file.place) for file in (store / "a").files()) == [f"{store}/{name}" for name in names[:3]]
    assert sorted(file.place.name for file in (store / "a").files(after="2")) == ["2 naïve#1%20+[x]", "3"]
    for file in store.files():
        assert (file.version, file.open().read()) == (
            file.place.stat().version,
            f"{file.place}!".removeprefix(f"{store}/").encode(),
        )
    assert [(store / "ab").read_range(*span)[0] for span in ((1, 2), (1, 9), (3, 9), (1, 1))] == [b"b", b"b!", b"", b""]
    assert [(store / name).exists() for name in ("ab", "a", "ab/c", "none")] == [True, False, False, False]

    for target in (store / "copy", locate(tmp_path / "elsewhere")):
        (store / "ab").copy_to(target)
        target.copy_to(store / "back")
        assert (store / "back").read_bytes() == b"ab!"
    (store / "a").delete_all()
    for _ in range(2):
        (store / "ab").delete()
    assert sorted(file.place.name for file in store.files()) == ["back", "copy"]
    with pytest.raises(FileNotFoundError):
        (store / "ab").read_bytes()


@every_store
def test_a_large_file_goes_in_parts_and_a_replaced_one_is_noticed(store):
    pieces = [os.urandom(2**20)] * 20
    (store / "large").write(pieces)
    assert (store / "large").read_bytes() == b"".join(pieces)
    file = (store / "large").stat()
    (store / "large").write(b"other")
    with pytest.raises(InputError, match="changed while it was read"):
        file.open().read(1)


@pytest.mark.parametrize("store", [pytest.param("az", marks=pytest.mark.thorough)], indirect=True)
def test_an_empty_object_that_marks_a_folder_is_no_file(store):
    """MinIO hides the keys that lie under an object's name, so this needs Azurite."""
    for name, content in {"text": b"", "text/a": b"", "text/a/b/1.txt": b"1", "text/empty.txt": b""}.items():
        (store / name).write(content)
    assert [(store / name).exists() for name in ("text", "text/a", "text/empty.txt")] == [False, False, True]
    assert sorted(file.place.name for file in store.files()) == ["1.txt", "empty.txt"]


@every_store
def test_put_if_absent_has_one_winner(store):
    store.require_put_if_absent()
    with ThreadPoolExecutor(8) as racers:
        for race in range(20):
            won = list(racers.map((store / str(race)).create, [bytes([racer]) for racer in range(8)]))
            assert (sum(won), (store / str(race)).read_bytes()) == (1, bytes([won.index(True)]))
    assert len(store.files()) == 20


@pytest.mark.slow
def test_a_store_that_ignores_the_condition_is_refused(use_env, minio):
    with Garage() as server:
        use_env(server.env)
        with pytest.raises(InputError, match="ignores or lacks put-if-absent"):
            locate(server.bucket).require_put_if_absent()
        assert not locate(server.bucket).files()


@pytest.mark.slow
def test_a_lost_answer_does_not_lose_a_claim(minio, use_env):
    with BadLink(minio, failing=0.3) as link:
        use_env(link.env)
        store = locate(minio.new_bucket())
        assert all((store / str(number)).create(b"mine") for number in range(30))
        assert not any((store / str(number)).create(b"theirs") for number in range(30))
    assert link.refusals.total() > 20


def test_errors_say_whether_they_are_transient_and_quote_no_secret(minio, use_env, monkeypatch):
    monkeypatch.setattr(retry, "_retry_for_s", 0)

    def error_with(env, bucket):
        use_env(env)
        with pytest.raises(OSError, match=bucket) as caught:
            locate(f"{bucket}/key").write(b"")
        assert not any(secret in str(caught.value) for secret in (ACCESS_KEY, "wrong-secret", "password"))
        return caught.value

    assert error_with(s3_env(minio.url, secret="wrong-secret"), minio.new_bucket()).errno == errno.EACCES
    assert "there is no bucket s3://absent; create it" in str(error_with(minio.env, "s3://absent"))
    assert is_transient(error_with(s3_env("http://user:password@127.0.0.1:1"), "s3://unreachable"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://key:secret@bucket/x", "cannot hold credentials"),
        ("s3://key:secret/with-slash@bucket/x", "cannot hold credentials"),
        ("az://container/x?sv=1&sig=secret", "cannot hold credentials"),
        ("https://secret@host/x", "must begin with s3://"),
        ("s3://host:9000/x", "belong in AWS_ENDPOINT_URL"),
        ("s3://bucket/a/../b", "write the key plainly"),
        ("gs://bucket//b", "write the key plainly"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(url, message):
    with pytest.raises(InputError, match=message) as caught:
        locate(url)
    assert "secret" not in str(caught.value)


def test_scratch_goes_with_a_process_that_is_killed_with_its_group_and_children():
    script = (
        "from tiercel.storage.scratch import *\nwith scratch_folder() as folder: print(folder, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes, text=True, start_new_session=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        assert folder.is_dir()
        (shell,) = psutil.Process(owner.pid).children()
        wait_for(shell.children, "its subshell", 10)
        for descendant in (shell, *shell.children()):  # as Ray stops a job
            descendant.terminate()
        shell.kill()
        os.killpg(owner.pid, signal.SIGKILL)
    wait_for(lambda: not folder.exists(), "the folder to go", 10)


def test_a_forked_child_leaves_its_parents_scratch_folder_alone():
    with scratch_folder() as outer:
        folder = (inner := scratch_folder(outer)).__enter__()
        if not (child := os.fork()):
            inner.__exit__(None, None, None)
            os._exit(0)
        os.waitpid(child, 0)
        time.sleep(0.2)
        assert folder.exists()
        inner.__exit__(None, None, None)
        assert not folder.exists()
