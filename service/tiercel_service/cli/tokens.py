"""`tiercel token`."""

import json
import sys
from typing import Annotated, Literal

import typer

from tiercel_service.cli.common import AsJson, connected, local_time, one_line, print_rows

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
    token_id: Annotated[str, typer.Argument(metavar="ID", help="As listed; never the secret.")],
    jobs: Annotated[Literal["pause", "cancel"] | None, typer.Option(help="Also stop its user's jobs.")] = None,
    as_json: AsJson = False,
) -> None:
    """End a token's use, and show its user's jobs that have not ended."""
    with connected() as client:
        token = client.revoke_token(token_id, jobs=jobs)
    print(json.dumps(token) if as_json else f"revoked {token['id']} of {one_line(token['user'])}")
    if token["jobs"] and not as_json:
        print_rows([["ID", "STATE", "NAME"], *([job["id"], job["state"], job["name"]] for job in token["jobs"])])
        if not jobs:
            print("these jobs go on; to stop them, repeat this with --jobs pause or --jobs cancel", file=sys.stderr)
