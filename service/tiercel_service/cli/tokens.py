"""`tiercel token`."""

import json
import sys
from typing import Annotated, Literal

import typer

from tiercel_service.cli.common import AsJson, local_time, one_line, print_rows
from tiercel_service.cli.jobs import connected

app = typer.Typer(help="Make, list and revoke users' tokens. For admins.", no_args_is_help=True)


@app.command()
def create(
    user: Annotated[str, typer.Argument(help="Who will own the jobs that it submits.")],
    role: Annotated[
        Literal["admin", "user", "viewer"], typer.Option(help="A user changes only their own jobs.")
    ] = "user",
    as_json: AsJson = False,
) -> None:
    """Print a new token. It cannot be shown again."""
    with connected() as client:
        token = client.create_token(user, role)
    print(f"made {token['id']} for {one_line(user)} as {role}", file=sys.stderr)
    print(json.dumps(token) if as_json else token["token"])


@app.command("list")
def list_tokens(as_json: AsJson = False) -> None:
    """List all tokens, without their secrets."""
    with connected() as client:
        tokens = client.tokens()
    if as_json:
        print(json.dumps(tokens))
        return
    rows = [[t["id"], t["user"], t["role"], local_time(t["created_at"]), local_time(t["revoked_at"])] for t in tokens]
    print_rows([["ID", "USER", "ROLE", "CREATED", "REVOKED"], *rows])


@app.command()
def revoke(
    token_id: Annotated[str, typer.Argument(metavar="ID", help="As listed; never the secret.")], as_json: AsJson = False
) -> None:
    """End a token's use. Its user's jobs run on."""
    with connected() as client:
        token = client.revoke_token(token_id)
    print(json.dumps(token) if as_json else f"revoked {token['id']} of {one_line(token['user'])}")
