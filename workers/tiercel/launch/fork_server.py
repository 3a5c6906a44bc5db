"""A node's fork server, which has imported the worker, so that no later start waits for that.

A Ray Train worker hands its work to a child of the server, with its environment and its output. The child dies with
that worker. Servers are found by an abstract socket, whose name says what they have imported: whoever can bind it
starts one, and requests wait in its backlog meanwhile.
"""

import ctypes
import hashlib
import os
import pickle
import select
import signal
import socket
import struct
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from tiercel.launch import janitor

_IDLE_S = 900  # after which a server on a shared cluster gives its memory back
_POLL_MS = 100
_ANSWERS_WITHIN_S = 180  # its imports included; after that a worker imports for itself
_READ_ON_IMPORT = ("TORCH", "PYTORCH", "MKL_", "NUMBA_", "TRITON_", "NVTE_", "LD_")  # prefixes of variables
_SET_PARENT_DEATH_SIGNAL, _CUDA_NOT_INITIALIZED = 1, 3


class Unavailable(Exception):
    """The work has not begun, and may be done in place."""


def _name(node: str) -> str:
    package = Path(__file__).parents[1]
    folders = [
        Path(found.origin).parents[1] for name in ("torch", "numba") if (found := find_spec(name)) and found.origin
    ]
    versions = [(str(path), path.stat().st_mtime_ns) for path in (*folders, *sorted(package.rglob("*.py")))]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_READ_ON_IMPORT))
    facts = os.environ.get(janitor.MARK, node), os.getuid(), sys.executable, versions, variables
    return f"\0tiercel-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


def _is_ours(peer: socket.socket) -> bool:
    """An abstract socket has no permissions."""
    return struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] == os.getuid()


def start(node: str, owner: int, *, stays: bool = False, environment: Mapping[str, str] | None = None) -> str:
    """Unless one runs. It ends with the process `owner`; unless it `stays`, also when idle. Gives its address."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(name := _name(node))
        except OSError:
            return name
        listener.listen(1024)
        command = [sys.executable, "-uP", "-m", __name__, str(listener.fileno()), str(owner), str(int(stays))]
        # Threads that libraries start on import would be missing in the children. NVML counts GPUs without CUDA.
        own = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        environment = {**os.environ, **(environment or {}), **own}
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        subprocess.run(command, pass_fds=[listener.fileno()], env=environment, start_new_session=True, **streams)
    return name


def start_on_this_node() -> str:
    """From a Ray worker, whose parent is the node's raylet."""
    import ray

    return start(ray.get_runtime_context().get_node_id(), os.getppid())


def run(address: str, work: Callable[[list[int]], object], files: Sequence[int] = ()) -> Any:
    """What `work` gives in a child, which gets copies of those file descriptors. EOFError: the child has died."""
    with socket.socket(socket.AF_UNIX) as line:
        try:
            line.settimeout(_ANSWERS_WITHIN_S)
            line.connect(address)
            if not _is_ours(line):
                raise Unavailable
            socket.send_fds(line, [b"."], [1, 2, *files])
            if not line.recv(1):
                raise Unavailable
        except OSError:
            raise Unavailable from None
        line.setblocking(True)
        with Connection(line.detach()) as child:
            try:
                child.send((dict(os.environ), sys.path, str(Path.cwd()), pickle.dumps(work)))
                return child.recv()
            except OSError:
                raise EOFError from None


def _work(line: socket.socket) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        _, (output, errors, *files), _, _ = socket.recv_fds(line, 1, 16)
        os.dup2(output, 1)
        os.dup2(errors, 2)
        line.send(b".")
        caller = Connection(line.detach())
        environment, sys.path[:], folder, work = caller.recv()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        caller.send(pickle.loads(work)(files))
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # tearing a process group down waits for peers that may be gone


def _import_the_worker() -> bool:
    """Gives whether a child could still use a GPU, which it cannot once its parent has started CUDA."""
    import_module("tiercel.launch.preload")
    import_module("tiercel.launch.ray_rank")
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        import_module("tiercel.launch.preload_cpu")
        return True
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_NOT_INITIALIZED


def _answer(listener: socket.socket, lines: dict[int, socket.socket], *, may_fork: bool) -> None:
    with listener.accept()[0] as line:
        if not (may_fork and _is_ours(line)):
            return
        if child := os.fork():
            lines[child] = socket.socket(fileno=line.detach())
            return
        for other in (listener, *lines.values()):
            other.close()
        _work(line)


def _serve(listener: socket.socket, owner: int, *, stays: bool) -> None:
    import psutil

    keeper, may_fork, used_at = psutil.Process(owner), _import_the_worker(), time.monotonic()
    lines: dict[int, socket.socket] = {}  # by the child's id
    while keeper.is_running() and (stays or time.monotonic() - used_at < _IDLE_S):
        (events := select.poll()).register(listener, select.POLLIN)
        for line in lines.values():
            events.register(line, select.POLLRDHUP)
        ready = dict(events.poll(_POLL_MS))
        for child, line in list(lines.items()):
            used_at = time.monotonic()
            if line.fileno() in ready:
                os.kill(child, signal.SIGKILL)
            if os.waitpid(child, os.WNOHANG)[0]:
                lines.pop(child).close()
        if listener.fileno() in ready:
            # The other jobs' children would die with the server. A caller that is hung up on works in place.
            with suppress(OSError):
                _answer(listener, lines, may_fork=may_fork)


if __name__ == "__main__":
    if not os.fork():  # Ray kills the children of a worker that ends
        with suppress(KeyboardInterrupt):
            _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), stays=sys.argv[3] == "1")
    os._exit(0)
