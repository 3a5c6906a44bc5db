"""Routes with which an admin manages tokens."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, status
from sqlalchemy import select

from tiercel.errors import SpecError, problem
from tiercel_service.api.context import Document, Reader, ServiceDep, described_body, require_admin
from tiercel_service.api.schemas import (
    ADMINISTRATOR,
    IssuedToken,
    Job,
    NewToken,
    RevokedToken,
    RevokeQuery,
    Role,
    Token,
    Tokens,
)
from tiercel_service.db.tables import JobRow
from tiercel_service.db.tokens import all_tokens, create_token, revoke_token
from tiercel_service.jobs import requests
from tiercel_service.jobs.lifecycle import FINISHED, Conflict

router = APIRouter(prefix="/tokens", tags=["tokens"], dependencies=[Depends(require_admin)])


@router.post(
    "", status_code=status.HTTP_201_CREATED, openapi_extra=described_body("NewToken", {"user": "ci", "role": "user"})
)
def issue_token(service: ServiceDep, document: Document) -> IssuedToken:
    """The answer is the only place where the secret ever appears."""
    request = NewToken.parse(document)
    if request.user == ADMINISTRATOR and request.role is not Role.ADMIN:
        raise SpecError([problem("user", "that name owns the administrator's jobs; choose another")])
    with service.database.writing() as session:
        row, secret = create_token(session, request.user, request.role)
    return IssuedToken(**Token.model_validate(row).model_dump(), token=secret)


@router.get("")
def list_tokens(service: ServiceDep) -> Tokens:
    with service.database.reading() as session:
        return Tokens(tokens=[Token.model_validate(row) for row in all_tokens(session)])


@router.delete("/{token_id}")
def revoke(service: ServiceDep, caller: Reader, token_id: str, query: Annotated[RevokeQuery, Query()]) -> RevokedToken:
    """Gives its user's jobs that have not ended. `jobs` pauses or cancels them; the request may be repeated."""
    with service.database.writing() as session:
        token = Token.model_validate(revoke_token(session, token_id))
        own = select(JobRow).filter_by(owner=token.user).order_by(JobRow.number)
        live = session.scalars(own.where(JobRow.state.not_in(FINISHED))).all()
        for job in live if query.jobs else ():
            with suppress(Conflict):
                (requests.pause if query.jobs == "pause" else requests.cancel)(session, caller, job)
    return RevokedToken(**token.model_dump(), jobs=[Job.model_validate(job) for job in live])
