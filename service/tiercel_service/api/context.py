"""What routes depend on: the running service, and who is asking."""

import secrets
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from fastapi import Depends, HTTPException, Request, status
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from tiercel_service.jobs.scheduler import Scheduler
from tiercel_service.settings import Settings
from tiercel_service.store.database import Database


@dataclass(frozen=True)
class Service:
    settings: Settings
    database: Database
    scheduler: Scheduler
    data_roots: list[Path]
    token: str = field(repr=False)
    closing: threading.Event = field(default_factory=threading.Event)  # ends the open event streams

    @classmethod
    def open(cls, settings: Settings) -> "Service":
        roots, database = settings.resolve_data_roots(), Database(settings.resolve_database_url())
        return cls(settings, database, Scheduler(settings, database), roots, settings.find_or_create_token())


async def _service(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service)]
_Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


async def authenticate(service: ServiceDep, credentials: _Credentials) -> str:
    """The caller's name."""
    if not credentials or not secrets.compare_digest(credentials.credentials.encode(), service.token.encode()):
        raise HTTPException(
            status.HTTP_401_UNAUTHORIZED,
            "send `Authorization: Bearer TOKEN` with the service's token; the tiercel command takes it from "
            "TIERCEL_TOKEN, or from the file `token` under TIERCEL_HOME",
            headers={"WWW-Authenticate": "Bearer"},
        )
    return "admin"


Caller = Annotated[str, Depends(authenticate)]
