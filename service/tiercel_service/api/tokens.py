"""Routes with which an admin manages tokens."""

from fastapi import APIRouter, Depends, status

from tiercel.spec.errors import SpecError, problem
from tiercel_service.api.context import Document, ServiceDep, described_body, require_admin
from tiercel_service.api.schemas import ADMINISTRATOR, IssuedToken, NewToken, Role, Token, Tokens
from tiercel_service.store.tokens import all_tokens, create_token, revoke_token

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
def revoke(service: ServiceDep, token_id: str) -> Token:
    with service.database.writing() as session:
        return Token.model_validate(revoke_token(session, token_id))
