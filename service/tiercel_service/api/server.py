"""`tiercel serve`: the API on uvicorn, beside the scheduler."""

import logging
import socket
from types import FrameType

import uvicorn

from tiercel.runs.files import exclusive_use
from tiercel.spec.errors import InputError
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
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port} ({error}); choose another --host or --port") from None


def serve(settings: Settings, host: str, port: int) -> None:
    if settings.ray_address:
        raise InputError("TIERCEL_RAY_ADDRESS: in this release the service has only its embedded Ray; unset it")
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    log.setLevel(logging.INFO)
    busy = f"another service is using {settings.home}; stop it, or set another TIERCEL_HOME"
    with exclusive_use(settings.home, busy), _listen(host, port) as listener:
        service = Service.open(settings)
        log.info("serving at http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
        log.info("token: %s", "TIERCEL_TOKEN" if settings.token else f"in {settings.token_file}")
        log.info("data roots: %s", ", ".join(map(str, service.data_roots)))
        service.scheduler.start()
        try:
            _Server(service).run([listener])
        finally:
            service.scheduler.stop()
