"""The tar in which an export is downloaded."""

import io
import tarfile
import threading
import tracemalloc
from concurrent.futures import Future
from contextlib import ExitStack

import pytest

from tests.support import wait_for
from tiercel.storage.scratch import scratch_folder
from tiercel_service.api import export


@pytest.fixture
def scratch(tmp_path):
    with ExitStack() as cleanup:
        model = cleanup.enter_context(scratch_folder(tmp_path))
        (model / "config.json").write_text("{}")
        with (model / "model.safetensors").open("wb") as weights:
            weights.truncate(2**25 + 1)
        yield export._Scratch(model, cleanup)


def test_a_late_export_keeps_the_connection_alive_and_arrives_whole(scratch, monkeypatch):
    monkeypatch.setattr(export, "_KEEPALIVE_S", 0)
    exporting = Future()
    chunks = export._tar_when_ready(exporting, "job")
    early = [next(chunks) for _ in range(4)]
    assert early[1:] == [b" "] * 3
    exporting.set_result(scratch)
    with tarfile.open(fileobj=io.BytesIO(b"".join([*early, *chunks]))) as tar:
        assert {entry.name: entry.size for entry in tar} == {"job/config.json": 2, "job/model.safetensors": 2**25 + 1}
        assert tar.extractfile("job/config.json").read() == b"{}"
    assert not scratch.model.exists()


def test_memory_does_not_grow_with_the_model(scratch):
    tracemalloc.start()
    try:
        size = sum(map(len, export._tar(scratch, "job")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 3


def test_an_abandoned_download_leaves_no_thread_and_no_folder(scratch):
    chunks = export._tar(scratch, "job")
    next(chunks)
    chunks.close()
    wait_for(lambda: all(thread.name != "tar" for thread in threading.enumerate()), "the writer to end")
    assert not scratch.model.exists()


def test_a_file_that_cannot_be_read_fails_the_download(scratch):
    (scratch.model / "tokenizer.json").symlink_to("absent")
    with pytest.raises(FileNotFoundError):
        list(export._tar(scratch, "job"))
