"""A job's model as a download. `tiercel export` makes it, because the server itself imports no torch."""

import subprocess
import sys
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from tiercel.runs.branches import require_checkpoint
from tiercel.spec.errors import InputError
from tiercel_service.api.context import ServiceDep
from tiercel_service.api.progress import started_run
from tiercel_service.api.schemas import ExportQuery

router = APIRouter(prefix="/jobs/{job_id}", tags=["progress"])

_one_at_a_time = threading.Lock()  # each takes gigabytes of memory


def _tar(scratch: "tempfile.TemporaryDirectory[str]", name: str) -> Iterator[bytes]:
    with scratch:
        for file in sorted(Path(scratch.name, name).iterdir()):
            entry = tarfile.TarInfo(f"{name}/{file.name}")
            entry.size, entry.mtime = file.stat().st_size, int(file.stat().st_mtime)
            yield entry.tobuf()
            with file.open("rb") as content:
                while chunk := content.read(2**20):
                    yield chunk
            yield bytes(-entry.size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)


@router.get("/export", response_class=StreamingResponse, responses={200: {"content": {"application/x-tar": {}}}})
def download_export(service: ServiceDep, job_id: str, query: Annotated[ExportQuery, Query()]) -> StreamingResponse:
    """A tar of the folder that `tiercel export` writes, for `step` or the newest checkpoint."""
    with started_run(service, job_id) as folder, _one_at_a_time:
        step = require_checkpoint(folder, query.step)
        scratch, name = tempfile.TemporaryDirectory(prefix=".export-", dir=folder.path), f"{job_id}-step-{step}"
        arguments = map(str, (folder.path, Path(scratch.name, name), "--step", step, "--no-check"))
        command = [sys.executable, "-P", "-m", "tiercel_service", "export", *arguments]
        run = subprocess.run(command, capture_output=True, text=True)
        if run.returncode:
            scratch.cleanup()
            raise InputError(run.stderr.strip().rpartition("\n")[2].removeprefix("error: ") or "the export was killed")
    headers = {"Content-Disposition": f'attachment; filename="{name}.tar"'}
    return StreamingResponse(_tar(scratch, name), media_type="application/x-tar", headers=headers)
