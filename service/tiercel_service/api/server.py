"""`tiercel serve`: the API on uvicorn, beside the scheduler."""

import gc
import logging
import socket
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FrameType

import uvicorn
from filelock import FileLock, Timeout

from tiercel.spec.errors import InputError
from tiercel.stores.home import make_private
from tiercel_service.api.app import create_app
from tiercel_service.api.context import Service
from tiercel_service.settings import Settings

log = logging.getLogger("tiercel")


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(create_app(service), log_level="warning", timeout_graceful_shutdown=5)
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, it does not raise the signal again afterwards: the jobs have yet to save."""
        self._service.closing.set()
        self.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None
    # Without this, each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _alone_in(home: Path) -> AbstractContextManager[object]:
    """SQLite needs a local disk with locks anyway. The kernel lets go when the holder dies."""
    try:
        return FileLock(home / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another service is using {home}; stop it, or set another TIERCEL_HOME") from None
    except OSError as error:
        raise InputError(f"cannot write to {home}: {error.strerror}; set another TIERCEL_HOME") from None


def serve(settings: Settings, host: str, port: int) -> None:
    log.setLevel(logging.INFO)
    make_private(settings.home)
    is_alone = settings.resolve_database_url().startswith("sqlite")  # replicas share a PostgreSQL
    with _alone_in(settings.home) if is_alone else nullcontext(), _listen(host, port) as listener:
        service = Service.open(settings)
        log.info("serving at http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        log.info("token: %s", "TIERCEL_TOKEN" if settings.token else f"in {settings.token_file}")
        log.info("store: %s", settings.resolve_store())
        whose = "" if settings.data_roots else ", for the service's own token alone; set TIERCEL_DATA_ROOTS for a team"
        log.info("data roots: %s%s", ", ".join(service.data_roots.folders), whose)
        gc.freeze()  # or each full collection walks every module, and stalls all requests
        service.scheduler.start()
        try:
            _Server(service).run([listener])
        finally:
            service.scheduler.stop()
            service.database.close()
