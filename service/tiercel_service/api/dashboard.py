"""The dashboard's files. They need no token; everything that they show does."""

from importlib.metadata import distribution
from pathlib import Path

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

_FILES = Path(__file__).with_name("static")
# No script but these files runs, and nothing is fetched from anywhere else. Plotly writes styles inline.
_POLICY = "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"


def add_dashboard(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(
            _FILES / "index.html", headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
        )

    @app.get("/static/plotly.min.js", include_in_schema=False)
    def charts() -> FileResponse:
        bundle = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
        return FileResponse(str(bundle), headers={"Cache-Control": "max-age=86400"})

    app.mount("/static", StaticFiles(directory=_FILES))
