"""`tiercel limits` and `tiercel usage`."""

import json
import re
from typing import Annotated

import typer

from tiercel.errors import InputError
from tiercel_service.cli.common import AsJson, connected, print_rows, size_in_words


def _number(flag: str, text: str) -> int | None:
    if not re.fullmatch(r"-?\d{1,10}|none", text):
        raise InputError(f"--{flag.replace('_', '-')}: give a whole number, or none")
    return None if text == "none" else int(text)


def limits(
    user: Annotated[str | None, typer.Argument(help="A name, or '*' for everyone else. Without: all limits.")] = None,
    max_workers: Annotated[str | None, typer.Option(metavar="N", help="At one time, or none.")] = None,
    max_priority: Annotated[str | None, typer.Option(metavar="N", help="The highest, or none.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take the user's own limits away.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show users' limits, or as an admin change them."""
    flags = {"max_workers": max_workers, "max_priority": max_priority}
    given = {flag: _number(flag, text) for flag, text in flags.items() if text is not None}
    if (given and remove) or (not user and (given or remove)):
        raise InputError("name a user or '*', and either the limits to set or --remove")
    with connected() as client:
        if not user:
            found = client.limits()
        elif remove:
            found = [client.remove_limit(user)]
        elif given:
            now = client.limit(user)
            found = [client.set_limit(user, **{flag: given.get(flag, now[flag]) for flag in flags})]
        else:
            found = [client.limit(user)]
    if as_json:
        print(json.dumps(found))
        return
    rows = [[each["user"], *("none" if each[flag] is None else each[flag] for flag in flags)] for each in found]
    print_rows([["USER", "MAX_WORKERS", "MAX_PRIORITY"], *rows])


def usage(
    days: Annotated[int | None, typer.Option(min=1, help="Only the last so many, in UTC.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show each user's workers and stored bytes now, and their worker-hours and tokens so far."""
    with connected() as client:
        found = client.usage(days=days)
    if as_json:
        print(json.dumps(found))
        return
    rows = [
        [
            each["user"],
            each["workers"],
            f"{each['worker_hours']:,.2f}",
            f"{each['tokens']:,}",
            size_in_words(each["bytes"]),
        ]
        for each in found
    ]
    print_rows([["USER", "WORKERS", "WORKER_HOURS", "TOKENS", "STORED"], *rows])
