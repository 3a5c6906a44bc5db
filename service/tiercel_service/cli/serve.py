"""`tiercel serve`."""

from typing import Annotated

import typer


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
) -> None:
    """Run the API and the dashboard, on TIERCEL_RAY_ADDRESS or a Ray of its own."""
    from tiercel_service.api import server
    from tiercel_service.settings import Settings

    server.serve(Settings(), host, port)
