"""The FastAPI application."""

from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse

from tiercel.spec.errors import InputError, Problem, SpecError
from tiercel.spec.job import JobSpec
from tiercel_service.api import jobs, progress
from tiercel_service.api.context import Service, authenticate
from tiercel_service.jobs.lifecycle import Conflict
from tiercel_service.store.queries import NoSuchJob


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        spec = JobSpec.model_json_schema(ref_template="#/components/schemas/{model}")
        description["components"]["schemas"].update(spec.pop("$defs"), JobSpec=spec)
        return description


def _bad_input(_: Request, error: Exception) -> JSONResponse:
    problems = error.problems if isinstance(error, SpecError) else [Problem((), str(error))]
    detail = [{"type": found.kind, "loc": ["body", *found.path], "msg": found.message} for found in problems]
    return JSONResponse({"detail": detail}, 422)


def create_app(service: Service) -> FastAPI:
    app = _Api(title="Tiercel", version=version("tiercel"), summary="Pre-train Griffin language models.")
    app.state.service = service
    for router in (jobs.router, progress.router):
        app.include_router(router, dependencies=[Depends(authenticate)])
    app.add_exception_handler(InputError, _bad_input)
    app.add_exception_handler(NoSuchJob, lambda _, error: JSONResponse({"detail": str(error)}, 404))
    app.add_exception_handler(Conflict, lambda _, error: JSONResponse({"detail": str(error)}, 409))

    @app.get("/healthz", tags=["probes"])
    async def is_alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", tags=["probes"])
    async def is_ready() -> dict[str, str]:
        """503 until Ray is up. Jobs are accepted and queued before that."""
        if not service.scheduler.is_ready:
            raise HTTPException(503, "Ray is starting")
        return {"status": "ok"}

    return app
