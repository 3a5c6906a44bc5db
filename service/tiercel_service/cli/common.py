"""Arguments, exit statuses and output that several commands share."""

import unicodedata
from collections.abc import Sequence
from datetime import datetime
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
JobOrRun = Annotated[str, typer.Argument(metavar="JOB_OR_RUN_DIR", help="A job's id, or a run folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class CommandFailed(Exception):
    def __init__(self, message: str, status: int = FAILED) -> None:
        super().__init__(message)
        self.status = status


def is_run_folder(job_or_run: str) -> bool:
    return "/" in job_or_run or not job_or_run.startswith("job-") or Path(job_or_run).is_dir()


def print_rows(rows: Sequence[Sequence[object]]) -> None:
    cells = [["" if cell is None else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def local_time(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else ""


def printable(text: object) -> str:
    """Names and reasons are users' text, and must not reach a terminal as control codes."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in str(text))
