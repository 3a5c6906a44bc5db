"""Routes with which an admin manages tokens."""

from contextlib import suppress
from typing import Annotated, cast

from fastapi import APIRouter, Depends, Query, status
from sqlalchemy import select

from tiercel.errors import SpecError, problem
from tiercel_service.api.context import Document, Reader, ServiceDep, described_body, require_admin
from tiercel_service.api.schemas import ADMINISTRATOR, NewToken, RevokeQuery, Role, Tokens, job_answer
from tiercel_service.db.tables import JobRow, TokenRow
from tiercel_service.db.tokens import all_tokens, create_token, revoke_token
from tiercel_service.jobs import requests
from tiercel_service.jobs.lifecycle import FINISHED, Conflict
from tiercel_service.shapes import IssuedToken, RevokedToken, RoleName, Token

router = APIRouter(prefix="/tokens", tags=["tokens"], dependencies=[Depends(require_admin)])


def _token_answer(row: TokenRow) -> Token:
    role = cast(RoleName, row.role)
    return Token(id=row.id, user=row.user, role=role, created_at=row.created_at, revoked_at=row.revoked_at)


@router.post(
    "", status_code=status.HTTP_201_CREATED, openapi_extra=described_body("NewToken", {"user": "ci", "role": "user"})
)
def issue_token(service: ServiceDep, document: Document) -> IssuedToken:
    """Make a token for a user. The answer is the only place where the secret ever appears."""
    request = NewToken.parse(document)
    if request.user == ADMINISTRATOR and request.role is not Role.ADMIN:
        raise SpecError([problem("user", "that name owns the administrator's jobs; choose another")])
    with service.database.writing() as session:
        row, secret = create_token(session, request.user, request.role)
    return IssuedToken(**_token_answer(row), token=secret)


@router.get("")
def list_tokens(service: ServiceDep) -> Tokens:
    """List all tokens, oldest first, without their secrets."""
    with service.database.reading() as session:
        return Tokens(tokens=[_token_answer(row) for row in all_tokens(session)])


@router.delete("/{token_id}")
def revoke(service: ServiceDep, caller: Reader, token_id: str, query: Annotated[RevokeQuery, Query()]) -> RevokedToken:
    """Revoke a token, and list its user's jobs that have not ended. `jobs` pauses or cancels them. Idempotent."""
    with service.database.writing() as session:
        token = revoke_token(session, token_id)
        own = select(JobRow).filter_by(owner=token.user).order_by(JobRow.number)
        live = session.scalars(own.where(JobRow.state.not_in(FINISHED))).all()
        if query.jobs:
            stop = requests.pause if query.jobs == "pause" else requests.cancel
            for job in live:
                with suppress(Conflict):
                    stop(session, caller, job)
    return RevokedToken(**_token_answer(token), jobs=[job_answer(job) for job in live])
