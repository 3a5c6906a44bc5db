"""`tiercel serve`."""

import logging
from typing import Annotated, Any

import typer

from tiercel_service.cli.common import indented, one_line


class LogLines(logging.Formatter):
    """A record quotes names and reasons, which must not pass for other records."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        return indented(super().formatException(ei))


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
) -> None:
    """Run the API and the dashboard, on TIERCEL_RAY_ADDRESS or a Ray of its own."""
    from tiercel_service.api import server
    from tiercel_service.settings import Settings

    handler = logging.StreamHandler()
    handler.setFormatter(LogLines())
    logging.basicConfig(handlers=[handler])
    server.serve(Settings(), host, port)
