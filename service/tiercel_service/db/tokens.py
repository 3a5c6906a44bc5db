"""Users' tokens. A secret has 256 random bits, so a plain hash of it is safe to store."""

import hashlib
import secrets
import time
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from tiercel_service.db.queries import NotFound
from tiercel_service.db.tables import TokenRow


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def create_token(session: Session, user: str, role: str) -> tuple[TokenRow, str]:
    """Store a new token, and return its row and its secret."""
    secret = f"tiercel_{secrets.token_urlsafe(32)}"
    row = TokenRow(
        id=f"token-{secrets.token_hex(6)}", digest=_digest(secret), user=user, role=role, created_at=time.time()
    )
    session.add(row)
    return row, secret


def find_token(session: Session, secret: str) -> TokenRow | None:
    """Find the token with that secret, unless it has been revoked."""
    return session.scalar(select(TokenRow).filter_by(digest=_digest(secret), revoked_at=None))


def all_tokens(session: Session) -> Sequence[TokenRow]:
    """List all tokens, oldest first."""
    return session.scalars(select(TokenRow).order_by(TokenRow.created_at)).all()


def revoke_token(session: Session, token_id: str) -> TokenRow:
    """Revoke a token, or raise NotFound. Idempotent."""
    row = session.get(TokenRow, token_id) if token_id.isprintable() else None
    if row is None:
        raise NotFound("there is no token with that id; `tiercel token list` shows them")
    row.revoked_at = row.revoked_at or time.time()
    return row
