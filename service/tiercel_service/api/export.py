"""A job's model as a download. `tiercel export` makes it, because the server itself imports no torch."""

import logging
import socket
import subprocess
import sys
import tarfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from tiercel.errors import InputError
from tiercel.storage import Place
from tiercel.storage.scratch import scratch_folder
from tiercel_service.api.admission import EXPORTS
from tiercel_service.api.context import ServiceDep
from tiercel_service.api.progress import started_run
from tiercel_service.api.schemas import ExportQuery
from tiercel_service.shapes import EXPORT_FAILED

router = APIRouter(prefix="/jobs/{job_id}", tags=["progress"])

_one_at_a_time = ThreadPoolExecutor(1, "export")  # each takes gigabytes of memory
_QUIET_S = 15  # proxies cut a reply that sends nothing for a minute, and some for half of one
_COMMENT_BYTES, _REASON_BYTES = 8192, 1024  # a byte for each quiet spell lasts more than a day
_CHUNK_BYTES = 2**20


class _Scratch(NamedTuple):
    model: Path
    cleanup: ExitStack


def _export(run: Place, step: int, name: str, home: Path) -> _Scratch:
    with ExitStack() as cleanup:
        model = cleanup.enter_context(scratch_folder(home)) / name
        arguments = map(str, (run, model, "--step", step, "--no-check"))
        command = [sys.executable, "-P", "-m", "tiercel_service", "export", *arguments]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise InputError(done.stderr.strip().rpartition("\n")[2].removeprefix("error: ") or "the export was killed")
        return _Scratch(model, cleanup.pop_all())


def _tar_when_ready(exporting: Future[_Scratch], name: str) -> Iterator[bytes]:
    """Meanwhile it sends a comment byte by byte, which tar skips. A failure ends the archive inside that comment."""
    comment = tarfile.TarInfo.create_pax_global_header({"comment": " " * _COMMENT_BYTES})
    sent = comment.index(b"comment=") + len(b"comment=")
    try:
        yield comment[:sent]
        while not wait([exporting], _QUIET_S).done:
            if sent < _COMMENT_BYTES - _REASON_BYTES:
                yield comment[sent : (sent := sent + 1)]
        if error := exporting.exception():
            logging.getLogger("tiercel").warning("the export %s has failed: %a", name, str(error))
            yield EXPORT_FAILED + str(error).encode()[:_REASON_BYTES]
            return
        yield comment[sent:]
        yield from _tar(exporting.result(), name)
    finally:
        if not exporting.cancel():  # its client may have gone
            exporting.add_done_callback(_discard)


def _discard(exported: Future[_Scratch]) -> None:
    if not exported.exception():
        exported.result().cleanup.close()


def _write_tar(model: Path, name: str, sink: socket.socket, written: Future[None]) -> None:
    """Write a folder's files to `sink` as a tar, close it, and report the result in `written`."""
    buffers: dict[str, Any] = {"bufsize": _CHUNK_BYTES, "copybufsize": _CHUNK_BYTES}
    try:
        with sink, sink.makefile("wb") as stream, tarfile.open(fileobj=stream, mode="w|", **buffers) as tar:
            for file in sorted(model.iterdir()):
                entry = tarfile.TarInfo(f"{name}/{file.name}")  # `tar.add` would disclose the service's own user
                entry.size = file.stat().st_size
                entry.mtime = int(file.stat().st_mtime)
                with file.open("rb") as content:
                    tar.addfile(entry, content)
    except Exception as error:
        written.set_exception(error)
    else:
        written.set_result(None)


def _tar(scratch: _Scratch, name: str) -> Iterator[bytes]:
    """Stream an exported model as a tar, and then remove it.

    tarfile pushes its output and a response pulls, so a thread writes into a socket pair. That holds the writer to
    the client's pace, and ends it when the download is abandoned.
    """
    source, sink = socket.socketpair()
    written = Future[None]()
    with scratch.cleanup, source:
        threading.Thread(target=_write_tar, args=(scratch.model, name, sink, written), name="tar", daemon=True).start()
        while chunk := source.recv(_CHUNK_BYTES, socket.MSG_WAITALL):
            yield chunk
        written.result()


@router.get(
    "/export",
    dependencies=EXPORTS,
    response_class=StreamingResponse,
    responses={200: {"content": {"application/x-tar": {}}}},
)
def download_export(service: ServiceDep, job_id: str, query: Annotated[ExportQuery, Query()]) -> StreamingResponse:
    """A tar of the folder that `tiercel export` writes, for `step` or the newest checkpoint."""
    with started_run(service, job_id) as folder:
        step = (in_use := ExitStack()).enter_context(folder.reading_checkpoint(query.step)).step
        name = f"{job_id}-step-{step}"
        exporting = _one_at_a_time.submit(_export, folder.place, step, name, service.settings.home)
        # On the exports' thread, since a download that is given up ends on the event loop.
        _one_at_a_time.submit(in_use.close)
        is_ready = wait([exporting], _QUIET_S).done
        tar = _tar(exporting.result(), name) if is_ready else _tar_when_ready(exporting, name)
    headers = {"Content-Disposition": f'attachment; filename="{name}.tar"', "X-Accel-Buffering": "no"}
    return StreamingResponse(tar, media_type="application/x-tar", headers=headers)
