"""A running part, seen from outside: what it has written, and everything that it has started."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gpu_check.child import SHOW_STACKS
from gpu_check.entries import Entry, from_line
from gpu_check.parts import Part

_STACKS_S, _MOST_STACKS = 0.15, 3
_EXIT_S = 5  # for killed processes to give the GPU's memory back


class _Tail:
    def __init__(self, path: Path) -> None:
        path.touch()
        self.path, self._cursor = path, 0

    def new_lines(self) -> list[str]:
        """Whole ones only."""
        with self.path.open("rb") as file:
            file.seek(self._cursor)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._cursor += len(whole + newline)
        return whole.decode(errors="replace").splitlines()


def _build_caches() -> dict[str, str]:
    """torch's would follow TMPDIR and take Triton's along, so no other part or later run could reuse them."""
    folder = Path(tempfile.gettempdir(), f"gpu-check-builds-{os.getuid()}")
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}


class PartProcess:
    """Its temporary files and its token cache are in a folder that `close` removes, however it has ended."""

    def __init__(self, part: Part, out: Path) -> None:
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="gpu-check-"))
        self._entries, self._output = _Tail(scratch / "entries"), _Tail(scratch / "output")
        own = {"TMPDIR": str(scratch), "TIERCEL_HOME": str(scratch), "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        with self._output.path.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gpu_check.child", part.function, self._entries.path, out],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**_build_caches(), **os.environ, **own},
                process_group=0,
            )
        self._leader = psutil.Process(self._process.pid)
        self._family = {self._leader}

    @property
    def pid(self) -> int:
        return self._process.pid

    def new_entries(self) -> list[Entry]:
        return [from_line(line) for line in self._entries.new_lines()]

    def new_output(self) -> list[str]:
        return self._output.new_lines()

    def is_running(self) -> bool:
        """Also notes its descendants: one that has left the group cannot be found once its parent is gone."""
        self._family.update(self._leader.children(recursive=True))
        return self._leader.status() != psutil.STATUS_ZOMBIE

    def kill(self) -> int:
        """End all of its processes, and give the exit code. It is reaped last, so no other group can have its id."""
        if self.is_running():
            self._show_stacks()
        os.killpg(self.pid, signal.SIGKILL)
        for process in self._family:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _EXIT_S
        while any(map(_is_alive, self._family)) and time.monotonic() < deadline:
            time.sleep(0.05)
        code = self._process.poll()
        return -signal.SIGKILL if code is None else code

    def _show_stacks(self) -> None:
        """One process at a time, or their lines would mix."""
        for process in (self._leader, *self._leader.children()[:_MOST_STACKS]):
            with suppress(psutil.Error):
                process.send_signal(SHOW_STACKS)
                time.sleep(_STACKS_S)

    def close(self) -> None:
        self._process.stdin.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _is_alive(process: psutil.Process) -> bool:
    """A zombie whose other threads are still leaving has not yet freed its memory."""
    with suppress(psutil.Error):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
