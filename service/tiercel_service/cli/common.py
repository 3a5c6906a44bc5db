"""Arguments and exit statuses that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

FAILED = 1
BAD_INPUT = 2
STOPPED_BY_SIGNAL = 75

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A job spec in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in optimizer.lr=1e-3."),
]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class CommandFailed(Exception):
    def __init__(self, message: str, status: int = FAILED) -> None:
        super().__init__(message)
        self.status = status
