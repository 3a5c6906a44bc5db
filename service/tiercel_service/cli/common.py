"""Arguments, exit statuses and output that several commands share."""

import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tiercel.errors import SpecError

if TYPE_CHECKING:
    from tiercel_service.client import Client

FAILED = 1
BAD_INPUT = 2
STOPPED_BY_SIGNAL = 75
# Controls, changes of writing direction, line separators, and the surrogates that stand for a name's invalid bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A job spec in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in optimizer.lr=1e-3."),
]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id.")]
JobOrSweep = Annotated[str, typer.Argument(metavar="JOB", help="The id of a job or a sweep.")]
JobOrRun = Annotated[str, typer.Argument(metavar="JOB_OR_RUN_DIR", help="A job's id, or a run folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class CommandFailed(Exception):
    """The message is printed on one line, and `log` indented below it."""

    def __init__(self, message: str, status: int = FAILED, *, log: str = "") -> None:
        super().__init__(message)
        self.status, self.log = status, log


@contextmanager
def connected(url: str | None = None, token: str | None = None) -> Iterator["Client"]:
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]  # its own command, half of its import time
    from tiercel_service.client import Client

    try:
        with Client(url, token) as client:
            yield client
    except Client.Error as error:
        raise CommandFailed(str(error), BAD_INPUT if error.status and error.status < 500 else FAILED) from None


def is_sweep(name: str) -> bool:
    return name.startswith("sweep-") and not Path(name).is_dir()


def is_run_folder(job_or_run: str) -> bool:
    return "/" in job_or_run or not job_or_run.startswith("job-") or Path(job_or_run).is_dir()


def run_folder_of(name: str) -> str:
    """Give the run folder of a job whose id this is, which the service knows. Any other name stays as it is."""
    if is_run_folder(name):
        return name
    from tiercel.runs.folder import RunFolder

    with connected() as client:
        checkpoints = client.checkpoints(name)
    if not checkpoints:
        raise CommandFailed(f"{name} has no checkpoint yet", BAD_INPUT)
    if not RunFolder(folder := checkpoints[-1]["path"].rsplit("/", 2)[0]).exists():
        cure = f"run the command where the store is, or download the model from /jobs/{name}/export"
        raise CommandFailed(f"the run folder of {name}, {folder}, cannot be reached from here; {cure}", BAD_INPUT)
    return folder


def print_rows(rows: Sequence[Sequence[object]]) -> None:
    cells = [["" if cell is None else one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def local_time(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else ""


def one_line(text: object) -> str:
    """Names and reasons are users' text, and must not start a line or reach a terminal as control codes."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def printable(text: object) -> str:
    """The same, for text whose lines and tabs are its own."""
    return "".join(part if part in "\n\t" else one_line(part) for part in re.split("([\n\t])", str(text)))


def printable_log(text: str) -> str:
    """Libraries colour their lines, and that would show as codes."""
    return printable(re.sub(r"\x1b\[[0-9;]*m", "", text).replace("\r\n", "\n"))


def indented(log: str) -> str:
    """So that none of its lines passes for one of ours."""
    return textwrap.indent(printable_log(log).rstrip("\n"), "    ")


def warn(text: str) -> None:
    print(one_line(f"warning: {text}"), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    lines = [one_line(line) for line in (error.lines() if isinstance(error, SpecError) else [error])]
    if isinstance(error, CommandFailed) and error.log:
        lines.append(indented(error.log))
    print("error:", "\n".join(lines), file=sys.stderr, flush=True)


def duration_in_words(seconds: float) -> str:
    for unit, length, least in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)):
        if seconds >= least * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"


def size_in_words(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
